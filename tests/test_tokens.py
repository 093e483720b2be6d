"""The verifier's C, called directly, against the Python that makes tokens."""

import ctypes
import ipaddress
import json
import random
import struct
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT

from edgectl._internal.build.stages import caplets
from edgectl._internal.build.targets import NATIVE
from edgectl._internal.caplets import constraints
from edgectl._internal.caplets.channel import Request, Status, Type
from edgectl._internal.caplets.token import Kind, Part, Token, device_id
from edgectl._internal.errors import Mistake
from edgectl._internal.places import LIBS

KEY = b"a key that is long enough to be taken"
NOW = 1_800_000_000
MALFORMED, OVERSIZE, FORGED = 1, 2, 3
OWNER = Token.mint(KEY, [(Kind.CAPABILITY, b"*")])
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    folder, library = LIBS / "stages/caplets", tmp_path_factory.mktemp("verifier") / "it.so"
    sources = [
        *(folder / f"{it}.c" for it in ("token", "program", "hmac")),
        ROOT / "tests/fuzz/verifier.c",
    ]
    flags = ["-shared", "-fPIC", "-O1", f"-I{LIBS}/include", f"-I{LIBS}/runtime", "-o", library]
    primitives = [job() for job in caplets.primitives(NATIVE)]
    subprocess.run(["cc", *flags, *sources, *primitives], check=True)
    function = ctypes.CDLL(library).check
    function.argtypes = [*[ctypes.c_char_p, ctypes.c_size_t] * 2, ctypes.c_char_p, ctypes.c_uint64]

    def run(request, source="192.0.2.1", key=KEY, shared=None):
        data, address = getattr(request, "datagram", request), ipaddress.ip_address(source)
        peer = struct.pack("16s22xBx", address.packed, address.version)
        copy = ctypes.create_string_buffer(data)
        return function(key, len(key), copy, len(data), peer, NOW * 10**6, shared)

    return run


def expires(second):
    return Kind.EXPIRES, second.to_bytes(8, "little")


def test_no_change_to_any_byte_is_accepted(check):
    ann = Token.mint(KEY, [(Kind.NAME, b"ann")]).derive()
    limits = [expires(NOW + 9), constraints.source("192.0.2.0/24"), constraints.identity("ann")]
    token = OWNER.derive([(Kind.CAPABILITY, b"Door.*")], limits).derive()
    data = Request.make(token, "Door.Open", b"front", 1, identity=ann).datagram
    assert check(data) == 0
    for at, byte in enumerate(data):
        changed = [data[:at] + bytes([byte ^ 1 << bit]) + data[at + 1 :] for bit in range(8)]
        for other in (*changed, data[:at], data[:at] + data[at + 1 :], data[: at + 1] + data[at:]):
            assert check(other) in (MALFORMED, FORGED)


RIGHTS = [(Kind.CAPABILITY, it) for it in (b"*", b"a*", b"a", b"ab", b"ab*", b"b", b"a**")]
# With whether each holds for the request below.
LIMITS = {
    expires(NOW + 1): True,
    expires(NOW): False,
    constraints.source("192.0.2.0/31"): True,
    constraints.source("192.0.2.2/31"): False,
    constraints.source("0.0.0.0/0"): True,
    constraints.source("::/0"): False,
    constraints.identity("ann"): False,
}
limits = st.lists(st.sampled_from([*LIMITS, *[it for it in LIMITS if LIMITS[it]] * 3]), max_size=2)
steps = st.tuples(st.lists(st.sampled_from(RIGHTS), min_size=1, max_size=3), limits, st.booleans())


@seeded
@given(st.lists(steps, min_size=1, max_size=4), st.sampled_from([b"a", b"ab", b"abc", b"b"]))
def test_no_derivation_gains_a_right(check, derivations, procedure):
    token, carried, all_allow, is_honest = Token(device_id(KEY), b"", KEY), [], True, True
    for rights, added, carries in derivations:
        is_honest &= (carries or not carried) and (not token.frames or {*rights} <= {*token.rights})
        carried = [*carried * carries, *added]
        token = token.extended(Part.GRANT, [*rights, *carried])
        names = [name for _, name in rights]
        stems = tuple(name[:-1] for name in names if name.endswith(b"*"))
        all_allow &= (procedure in names or procedure.startswith(stems)) and all(
            map(LIMITS.get, added)
        )
    is_admitted = check(Request.make(token, procedure.decode(), b"", 1)) == 0
    assert is_admitted <= all_allow
    assert is_admitted == all_allow or not is_honest


def test_a_request_cannot_shed_a_constraint_or_be_derived_from(check):
    own = [(Kind.SEQUENCE, bytes(8)), (Kind.CAPABILITY, b"a")]
    request = OWNER.extended(Part.REQUEST, own)
    assert check(Request.sealing([request], b"")) == 0
    expired = OWNER.derive([], [expires(NOW)]).extended(Part.REQUEST, own)
    assert check(Request.sealing([expired], b"")) == Status.DENIED
    further = request.extended(Part.GRANT, own).extended(Part.REQUEST, own)
    assert check(Request.sealing([further], b"")) == FORGED
    for items in (own[:1], own[1:], own * 2, [*own, (99, b"")], [own[0], (2, b"a\nb")]):
        assert check(Request.sealing([OWNER.extended(Part.REQUEST, items)], b"")) == MALFORMED
    assert check(Request.sealing([request], b"").datagram.ljust(1473)) == OVERSIZE


def test_an_identity_needs_its_own_token_and_holds_for_one_request(check):
    token = OWNER.derive([], [constraints.identity("ann")])
    ann, bob = (Token.mint(KEY, [(Kind.NAME, name)]) for name in (b"ann", b"bob"))

    def proving(identity):
        return check(Request.make(token, "a", b"", 1, identity=identity))

    assert proving(ann) == 0
    assert proving(None) == proving(bob) == Status.CONSTRAINED
    assert proving(ann.derive([], [expires(NOW)])) == Status.EXPIRED
    for other in (OWNER, bob):
        assert proving(other.extended(Part.GRANT, [(Kind.NAME, b"ann")])) == Status.DENIED
    assert proving(Token(ann.device, ann.frames, bob.tag)) == FORGED  # as an eavesdropper has it


EXPRESSIONS = [
    "(a + b) * (a - b) > a",
    "a / (b | 1) % 7 == 3 || (uint32_t)a % ((uint32_t)b | 1) < 1000",
    "(a << (b & 63) ^ a >> (b & 31)) & 1",
    "((int64_t)a >> (b & 63)) < (int32_t)b >> 3",
    "(int32_t)a <= (int32_t)b && (uint32_t)-a >= (uint32_t)b << (a & 31)",
    "__builtin_bswap64(a) < b == (__builtin_bswap16(b) > __builtin_bswap32(a) >> 16)",
    "a < 0x7123456789abcdefull != ((int16_t)b > -5)",
    "({ volatile uint16_t on_stack[4] = {a, b, 3, 4}; on_stack[a & 3] > on_stack[b & 3]; })",
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_a_program_decides_as_the_same_c_does_natively(check, tmp_path, expression):
    (source := tmp_path / "it.c").write_text(
        "#include <caplet.h>\nint allow(const struct caplet *it) {"
        f"uint64_t a = ((uint64_t *)it->body)[0], b = ((uint64_t *)it->body)[1];"
        f"return {expression}; }}"
    )
    flags = ["-shared", f"-I{LIBS}/stages/caplets", "-o", tmp_path / "it.so"]
    subprocess.run(["cc", *flags, source], check=True)
    native, token = (
        ctypes.CDLL(tmp_path / "it.so").allow,
        OWNER.derive([], [constraints.program(source)]),
    )
    rng, seen = random.Random(1), set()
    for _ in range(300):
        body = struct.pack("<2q", *(rng.getrandbits(64) - 2**63 >> rng.randrange(64) for _ in "ab"))
        seen.add(expected := bool(native(bytes(96) + body)))
        assert (check(Request.make(token, "a", body, 1)) == 0) == expected
    assert seen == {False, True}


@pytest.mark.parametrize(
    ("body", "passes"),
    [
        (f"return it->time == {NOW} && it->address[3] == 1 && it->procedure[0] == 'a';", True),
        ("return it->body[1] != 7;", True),
        ("return it->body[2] != 7;", False),
        ("((volatile char *)it)[0] = 1; return 1;", False),
        ("for (volatile int i = 0; i < 100; i++); return 1;", True),
        ("for (volatile int i = 0; i < 10000; i++); return 1;", False),
    ],
)
def test_a_program_is_bounded(check, tmp_path, body, passes):
    (source := tmp_path / "it.c").write_text(
        f"#include <caplet.h>\nint allow(const struct caplet *it) {{ {body} }}"
    )
    request = Request.make(OWNER.derive([], [constraints.program(source)]), "a", b"hi", 1)
    assert check(request) == (0 if passes else Status.CONSTRAINED)


def test_a_program_with_a_global_is_refused(tmp_path):
    (tmp_path / "it.c").write_text("int calls; int allow(void) { return calls++; }")
    with pytest.raises(Mistake, match="no globals"):
        constraints.program(tmp_path / "it.c")


@seeded
@given(st.data())
def test_a_token_s_text_survives_wrapping_but_no_damage(data):
    text = OWNER.text()
    at = data.draw(st.integers(5, len(text) - 2))
    assert Token.parse(f" {text[:at]}\r\n {text[at:]}\n") == OWNER
    other = data.draw(st.sampled_from("Aa0_-").filter(lambda it: it != text[at]))
    for damaged in (text[:at], text[:at] + other + text[at + 1 :]):
        with pytest.raises(ValueError, match="token"):
            Token.parse(damaged)


def test_the_published_vectors(check):
    it = json.loads((ROOT / "docs/caplets-vectors.json").read_text())
    key, token = it["key"].encode(), Token.parse(it["token"])
    assert (token.device, token.id.hex()) == (device_id(key), it["id"])
    assert token.frames.hex() == "".join(frame["bytes"] for frame in it["frames"])
    tag = key
    for frame in it["frames"]:
        command = ["openssl", "mac", "-digest", "sha256", "-macopt", f"hexkey:{tag.hex()}", "hmac"]
        tag = bytes.fromhex(
            subprocess.check_output(command, input=bytes.fromhex(frame["bytes"])).decode()
        )
        assert tag.hex() == frame["tag"]
    for each in it["requests"]:
        request = Request(bytes.fromhex(each["datagram"]), bytes.fromhex(each["key"]))
        assert check(request, key=key, shared=bytes.fromhex(each.get("shared", ""))) == 0
        assert request.open(bytes.fromhex(each["reply"])).body == each["reply_body"].encode()
    assert [bytes.fromhex(each["datagram"])[1] for each in it["requests"]][-1] == Type.SECRET_CALL
