"""A stage's `service`: the .proto, the code that is made of it, and its JSON."""

import json
import random
import shutil
from contextlib import suppress

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from hosts import cli
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, STAGES, copy_examples, need

from edgectl._internal.build import bundle, chain
from edgectl._internal.build.proto import compiler
from edgectl._internal.errors import Mistake
from edgectl._internal.proto.service import Failure, Service
from edgectl.testing import Host

PLACES = ["--isolation process", "--board mps2-an386"]
seeded = settings(max_examples=50, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def service():
    return compiler.read(STAGES / "mirror.proto")


@pytest.fixture(scope="module")
def everything(service):
    """The library's own class for the message `All`."""
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(service.descriptor).file:
        pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("tests.mirror.All"))


def mirror_chain(folder):
    stage = {"source": str(STAGES / "mirror.c"), "service": str(STAGES / "mirror.proto")}
    keys = {"name": "mirror", "listen": "udp/7000", "pool": {"warm": 1}}
    (path := folder / "chain.yaml").write_text(
        json.dumps(keys | {"stages": [{"use": "udp"}, stage]})
    )
    return path


@pytest.fixture(scope="module", params=PLACES)
def mirror(request, tmp_path_factory):
    options = request.param.split()
    need("--board" not in options or shutil.which("qemu-system-arm"), "a board needs QEMU")
    with Host(mirror_chain(tmp_path_factory.mktemp("mirror")), options=options) as host:
        client = host.client(7000)
        yield lambda name, body: client.request(f"Mirror.{name}\n".encode() + body)


def signed(bits):
    return st.integers(-(1 << bits - 1), (1 << bits - 1) - 1)


def texts(size):
    letters = st.characters(codec="utf-8", min_codepoint=1)
    return st.text(letters, max_size=size).filter(lambda it: len(it.encode()) <= size)


NUMBERS = {
    **{"i32": signed(32), "i64": signed(64)},
    **{"u32": st.integers(0, 2**32 - 1), "u64": st.integers(0, 2**64 - 1)},
    **{"s32": signed(32), "s64": signed(64)},
    **{"f32": st.integers(0, 2**32 - 1), "f64": st.integers(0, 2**64 - 1)},
    **{"sf32": signed(32), "sf64": signed(64), "flag": st.booleans()},
}
INNER = st.fixed_dictionaries(
    {}, optional={"number": signed(32), "words": st.lists(texts(4), max_size=2)}
)
VALUES = st.fixed_dictionaries(
    {},
    optional={
        **NUMBERS,
        "real": st.floats(width=32, allow_nan=False),
        "double": st.floats(),
        "text": texts(130) | st.just("a" * 130),
        "blob": st.binary(max_size=5),
        "colour": st.integers(-2, 2),
        "maybe": st.integers(0, 1),
        "inner": INNER,
        "inners": st.lists(INNER, max_size=2),
        "counts": st.lists(signed(32), max_size=8),
        "reals": st.lists(st.floats(width=32, allow_nan=False), max_size=3),
        "blobs": st.lists(st.binary(max_size=3), max_size=2),
    },
)


@seeded
@given(values=VALUES)
def test_the_codec_agrees_with_the_library(mirror, everything, values):
    message = everything(**values)
    data = message.SerializeToString()
    assert mirror("Echo", data) == b"\0" + data
    facts = [message.colour == -1, message.HasField("maybe"), len(message.counts)]
    line = " ".join(str(int(it)) for it in [*(getattr(message, name) for name in NUMBERS), *facts])
    assert mirror("Print", data).endswith(line.encode())


@pytest.mark.parametrize("mirror", PLACES[:1], indirect=True, scope="module")
def test_damaged_arguments_are_refused_or_read_as_the_library_would(mirror, everything):
    rng, inner = random.Random(1), {"number": -5, "words": ["é", "€"]}
    parts = [
        everything(**it).SerializeToString()
        for it in (
            {"i32": -1, "s32": -9, "u32": 2**32 - 1, "s64": 2**40, "flag": True, "maybe": 0},
            {"text": "aé€😀", "blob": b"\0\1", "f64": 7, "real": 1.5},
            {"inner": inner, "inners": [inner], "counts": [1, -1, 300], "reals": [2]},
        )
    ] + [b"\xa0\1\5", b"\x92\1\2\x08\1", b"\xf8\7\1", b"\x72\1z"]  # unpacked, merged, unknown
    taken = 0
    for _ in range(1500):
        data = bytearray(b"".join(rng.sample(parts, rng.randint(1, 3))))
        is_whole = rng.random() < 0.1
        if not is_whole:
            at = rng.randrange(len(data))
            data[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
        reply = mirror("Echo", bytes(data))
        if reply[0] == 0 or is_whole:
            expected, taken = everything.FromString(bytes(data)), taken + 1
            expected.DiscardUnknownFields()
            assert reply == b"\0" + expected.SerializeToString(), data
    assert 300 < taken < 1200
    for text in (
        b"\xc0\x80",
        b"\xe0\x9f\xbf",
        b"\xed\xa0\x80",
        b"\xf4\x90\x80\x80",
        b"\xf0\x8f\xbf\xbf",
    ):
        data = b"\x72" + bytes([len(text)]) + text
        with pytest.raises(DecodeError):
            everything.FromString(data)
        assert mirror("Echo", data).startswith(b"\1the arguments are malformed")


def test_limits_hold_both_ways(mirror, service, everything):
    echo = service.find("Echo")
    for values, cause in [
        ({"text": "é" * 66}, "`text` has 132 bytes, and the most is 130"),
        ({"text": "a\0b"}, "`text` holds a zero byte"),
        ({"counts": [1] * 9}, "`counts` has 9 items, and the most is 8"),
        ({"inners": [{"words": ["12345"]}]}, "`inners.words` has 5 bytes"),
    ]:
        data = everything(**values).SerializeToString()
        assert mirror("Echo", data) == b"\1the arguments are malformed, or over their limits"
        with pytest.raises(ValueError, match=cause):
            service.encode(echo, values)
        with pytest.raises(Failure, match="its reply is no All"):
            service.result(echo, b"\0" + data)
    for number in range(1, 5):
        assert b"\1it ran, but its result is over" in mirror("Spoil", bytes([8, number]))
    assert mirror("Spoil", everything(text="x" * 130).SerializeToString()) == b"\1" + b"x" * 120
    assert mirror("Ech", b"") == mirror("Echoo", b"") == b"\1there is no such procedure"


JSON = st.recursive(
    st.none() | st.integers() | st.floats() | st.text() | st.sampled_from([True, "1", 10**400]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["number", "words"]), inner),
    max_leaves=4,
)
NAMES = "i32 u64 real double flag text blob colour inner inners counts when [x] no"


@seeded
@given(arguments=JSON | st.dictionaries(st.sampled_from(NAMES.split()), JSON, max_size=2))
def test_any_json_is_encoded_or_refused(service, arguments):
    echo = service.find("Echo")
    try:
        data = service.encode(echo, arguments)
    except ValueError as error:
        assert str(error).startswith("wrong arguments for Mirror.Echo")  # noqa: PT017
    else:
        assert service.encode(echo, service.result(echo, b"\0" + data)) == data


def test_a_damaged_descriptor_is_refused_or_works(service):
    rng, own = random.Random(1), service.descriptor.index(b"mirror.proto")
    reply = b"\0" + service.encode(service.find("Echo"), {"when": "2030-01-01T00:00:00Z"})
    usable = 0
    for _ in range(600):
        data = bytearray(service.descriptor)
        data[rng.randrange(own - 300, len(data))] = rng.choice([0, 1, 2, 3, 10, 11, 14, 65, 255])
        try:
            damaged = Service(bytes(data))
        except ValueError:
            continue
        usable += 1
        for procedure in damaged.procedures.values():
            with suppress(ValueError):
                assert damaged.encode(procedure, {}) == b""
            with suppress(Failure):
                json.dumps(damaged.result(procedure, reply))
    assert 10 < usable < 500
    with pytest.raises(ValueError, match="larger than 64 KiB"):
        Service(bytes(65 << 10))


RPC = "service S { rpc Do(M) returns (M); }"
DEEP = "".join(f"message N{n} {{ N{n + 1} n = 1; }}" for n in range(8)) + "message N8 {}"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("message M { int32 a = 1 }", "expected ';'"),
        ('import "../a.proto"; message M {}', "import's path"),
        ('import "absent.proto"; message M {}', "'absent.proto' not found"),
        ("message M { bytes a = 1 [(edgectl.max_length) = 9]; }", "there are `max_size` and"),
        ("message M { map<string, int32> a = 1; }", "`map` is not supported"),
        ("message M { oneof a { int32 b = 1; } }", "`oneof` is not supported"),
        ("message M { M a = 1; }", "`M` holds itself"),
        ("message M { repeated string a = 1 [(edgectl.max_count) = 99]; }", "can take 6,534 bytes"),
        ("message M { int32 a = 1 [(edgectl.max_size) = 9]; }", "cannot have this `max_size`"),
        ("message M { bytes a = 1 [(edgectl.max_size) = 0]; }", "cannot have this `max_size`"),
        ("message M { repeated bool a = 1; bool a_count = 2; }", "named `a_count` in C"),
        ("message M { N0 n = 1; }" + DEEP, "nest over 8 deep"),
        ("message M {} service T { rpc Do(M) returns (M); }", "it has 2 services"),
        ('import "google/protobuf/any.proto"; message M { google.protobuf.Any a = 1; }', "Any` is"),
    ],
)
def test_what_is_outside_the_subset_is_refused_at_its_line(tmp_path, line, cause):
    (path := tmp_path / "a.proto").write_text(
        f'syntax = "proto3";\nimport "edgectl.proto";\n{RPC}\n{line}\n'
    )
    with pytest.raises(Mistake) as refused:
        compiler.read(path)
    assert refused.value.message.startswith(f"{path}:4: error: ")
    assert cause in refused.value.message


def test_streams_and_proto2_are_refused(tmp_path):
    for text, cause in [
        (f'syntax = "proto3";\n{RPC.replace("(M)", "(stream M)")}', "a.proto:2: error: `stream`"),
        (f'\nsyntax = "proto2";\n{RPC}', "a.proto:2: error: `a.proto` is not proto3"),
        (f'edition = "2023";\n{RPC}', "a.proto:1: error: `a.proto` is not proto3"),
    ]:
        (tmp_path / "a.proto").write_text(text + "message M {}")
        with pytest.raises(Mistake, match=cause):
            compiler.read(tmp_path / "a.proto")


def test_fields_may_differ_only_in_their_underscores(tmp_path):
    fields = "string file_name = 1 [(edgectl.max_size) = 4]; repeated int32 filename = 2;"
    (path := tmp_path / "a.proto").write_text(
        f'syntax = "proto3"; import "edgectl.proto"; {RPC} message M {{ {fields} }}'
    )
    service = compiler.read(path)
    do = service.procedures["S.Do"]
    assert service.encode(do, {"file_name": "a", "filename": [1, 2]}) == b"\n\x01a\x12\x02\x01\x02"
    with pytest.raises(ValueError, match="file_name"):
        service.encode(do, {"file_name": "12345"})


def test_a_file_of_an_edition_may_give_options_but_not_types(tmp_path):
    (tmp_path / "units.proto").write_text("""
        // Units of measure
        edition = "2023";
        import "google/protobuf/descriptor.proto";
        option features.field_presence = IMPLICIT;
        enum Scale { option features.enum_type = CLOSED; LINEAR = 1; }
        message Unit {
            string name = 1 [features.field_presence = EXPLICIT];
            map<string, string> translations = 2;
        }
        extend google.protobuf.FieldOptions { Unit unit = 60000; }
    """)
    start = f'syntax = "proto3"; import "units.proto"; {RPC}'
    (path := tmp_path / "a.proto").write_text(
        start + 'message M { int32 a = 1 [(unit).name="m"]; }'
    )
    service = compiler.read(path)
    assert service.encode(service.procedures["S.Do"], {"a": 3}) == b"\x08\x03"
    path.write_text(start + "message M { Unit a = 1; }")
    with pytest.raises(Mistake, match=r"units.proto:3: error: `units.proto` is not proto3"):
        compiler.read(path)


EDITION, NEXT_EDITION = '/* edition = "none"; */ edition = "2023";', "edition = '2024';"
OPTION_FILES = [
    ('syntax = "proto2";', "message A { extensions 7, 9 [verification = UNVERIFIED]; }"),
    (
        EDITION,
        'message A { int32 a = 1 [default = -5]; string b = 2 [json_name="c", default="]"]; }',
    ),
    (EDITION, "message A { int32 default = 1; reserved a, /* b; */ c; reserved 4, 6 to max; }"),
    (EDITION, "enum E { ZERO = 0; reserved ONE; }"),
    (EDITION, "message A { extensions 9 [verification = UNVERIFIED]; } extend A { bool a = 9; }"),
    (EDITION, "message A { int32 a = 1 [features.field_presence = LEGACY_REQUIRED]; }"),
    (
        EDITION,
        'import "google/protobuf/cpp_features.proto"; option features.(pb.cpp).string_type=VIEW;',
    ),
    (NEXT_EDITION, 'import option "google/protobuf/java_features.proto";'),
    (NEXT_EDITION, "export message A { local enum E { ZERO = 0; } E local = 1; }"),
    (NEXT_EDITION, "enum E { zero = 0 [features.enforce_naming_style = STYLE_LEGACY]; }"),
    (NEXT_EDITION, "service t { option features.enforce_naming_style = STYLE_LEGACY; }"),
]


@pytest.mark.parametrize(("start", "line"), OPTION_FILES)
def test_what_protoc_takes_in_a_file_that_gives_options(tmp_path, start, line):
    (tmp_path / "units.proto").write_text(f"""
        {start}
        import "google/protobuf/descriptor.proto";
        {line}
        extend google.protobuf.FieldOptions {{ repeated string unit = 60000; }}
    """)
    (path := tmp_path / "a.proto").write_text(
        f'syntax = "proto3"; import "units.proto"; {RPC} message M {{ int32 a = 1 [(unit)="m"]; }}'
    )
    service = compiler.read(path)
    assert service.encode(service.procedures["S.Do"], {"a": 3}) == b"\x08\x03"


def test_a_chain_with_a_service_builds_the_same_anywhere(tmp_path):
    folder = copy_examples(tmp_path / "-a é")
    path, proto = folder / "sensor.yaml", folder / "sensor.proto"
    proto.write_bytes(b"\xef\xbb\xbf" + proto.read_bytes().replace(b"\n", b"\r\n") + b"// \xe9")
    original = bundle.seal(chain.load(ROOT / "chains/sensor.yaml")).content
    assert bundle.seal(chain.load(path)).content == original
    assert b"/objects/" not in original
    assert "capabilities: Sensor.Read Sensor.Configure Sensor.Water" in cli("check", path)
    assert "const char *Sensor_Water(const struct Dose *" in cli("check", path, "--header")

    proto.write_bytes(proto.read_bytes().replace(b"rpc Water", b"rpc Pour"))
    assert "undefined symbol: Sensor_Pour" in cli("build", path, status=1).replace("hidden ", "")
    proto.unlink()
    assert "error: no file `sensor.proto`" in cli("check", path, status=1)
