"""Reading chain.yaml: what people type works, and a mistake gives its line, cause and fix."""

import itertools
import json
import re
from pathlib import Path

import jsonschema
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML
from support import ROOT

from edgectl._internal.build import chain
from edgectl._internal.config import model, units
from edgectl._internal.config.document import Quoted
from edgectl._internal.config.fields import c_literal
from edgectl._internal.errors import Mistake

HEAD = "name: a\nlisten: udp/7000\n"
STAGES = "stages:\n  - use: udp\n  - source: a.c\n"
BOX = "name: a\nmatch: all\nstages:\n"
WEB = "name: a\nlisten: tcp/80\nstages:\n- use: tcp\n"
BOTH = "name: a\nlisten: [udp/80, tcp/80]\nstages:\n"
RULES = BOX + "- use: firewall\n  with:\n    rules:\n"
GOOD = HEAD + STAGES  # five lines, to which a case adds a sixth
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("chain"))
        for name in ("a.c", "a.h"):
            Path(name).touch()
        yield


def load(text):
    Path("chain.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return chain.load(Path("chain.yaml"))


def refusal(text):
    with pytest.raises(Mistake) as caught:
        load(text)
    return caught.value.message


def aliases(first, levels):
    rows = [f"      a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(levels)]
    return f"{GOOD}    with:\n      a0: &a0 {first}\n{''.join(rows)}"


MISTAKES = [
    # The file as a whole.
    ("", 1, "is empty", "needs `name`"),
    ("# soon\n", 1, "is empty", "needs `name`"),
    ("null\n", 1, "is empty", "needs `name`"),
    ("- name: a\n", 1, "must be a map", "name: counter"),
    ("name:a\n", 1, "must be a map", "name: counter"),
    (GOOD + "---\n" + GOOD, 7, "second document", "own file"),
    (GOOD.encode() + b"# caf\xe9\n", 6, "not YAML text", "UTF-8"),
    (GOOD + "# " + "é" * 50 + "\n\0\n", 7, "not YAML text", "UTF-8"),
    ("%YAML 1.9\n---\n" + GOOD, 1, "not YAML text", "UTF-8"),
    # Syntax.
    (HEAD + "stages:\n\t- use: udp\n", 4, "a tab", "spaces"),
    (GOOD + "   group: b\n", 6, "expected", "Indent"),
    ("name: a\nlisten:udp/7000\n" + STAGES, 2, "expected ':'", "space after the colon"),
    (GOOD + '  - source: "src\\m.c"\n', 6, "unknown escape", "single quotes"),
    (f"```yaml\n{GOOD}```\n", 1, "backtick", "Markdown"),
    (GOOD + "tenant:\xa0a\nmemory: 1k\n", 6, "no-break space", "plain space"),
    (GOOD + "tenant: a: b\n", 6, "not allowed", "quotes"),
    ('name: "a\nlisten: udp/7000\n' + STAGES, 1, "quoted", "Close"),
    ("name: a\nlisten: [udp/7000\n" + STAGES, 2, "flow sequence", "Close"),
    (HEAD + "stages:\n  - source: *.c\n", 4, "alias", "quotes"),
    (GOOD + "tenant: !!python/name:os.system a\n", 6, "the tag", "quotes"),
    (GOOD + "pool: &a {max: *a}\n", 6, "alias", "quotes"),
    (GOOD + "<<: {tenant: a}\n", 6, "plain word", "Write the keys"),
    (GOOD + '"\\ud800": a\n', 6, "half a character", "Remove"),
    # Keys.
    (GOOD + "name: b\n", 6, "`name` is given twice", "Remove"),
    (GOOD + "Name: b\n", 6, "`name` is given twice", "Remove"),
    (GOOD + "idle_timout: 1s\n", 6, "unknown key", "`idle_timeout`?"),
    (GOOD + "    grup: b\n", 6, "unknown key", "`group`?"),
    (GOOD + "pool:\n  warm: 1\n  size: 2\n", 8, "unknown key", "warm, max"),
    ("name: a\n" + STAGES, 1, "`listen` is missing", "needs"),
    (HEAD, 1, "`stages` is missing", "needs"),
    # Shapes.
    (GOOD + "tenant:\n", 6, "`tenant` has an empty value", "remove the line"),
    (GOOD + "  - ~\n", 6, "empty value", "remove the line"),
    (GOOD + "pool: [1, 2]\n", 6, "must be a map", "warm: 64"),
    (GOOD + "    with: [a]\n", 6, "must be a map", "with: {"),
    (GOOD + "tenant: [a]\n", 6, "not a list", "indentation"),
    (GOOD + "memory: {a: b}\n", 6, "single value", "64KiB"),
    (HEAD + "stages: {use: udp}\n", 3, "must be a list", "- use: udp"),
    (HEAD + "stages: []\n", 3, "must be a list", "- use: udp"),
    (HEAD + "stages:\n  - udp\n", 4, "must be a map", "- use: udp"),
    # Values.
    (GOOD + "tenant: ../a\n", 6, "not a valid name", "letters"),
    (GOOD + "instance: per-clint\n", 6, "not known", "`per-client`?"),
    (GOOD + "cpu_limit: 10\n", 6, "has no unit", "30s"),
    (GOOD + "cpu_limit: 1,500s\n", 6, "cannot be read", "30s"),
    (GOOD + "cpu_limit: 0s\n", 6, "out of range", "1ms to 60s"),
    (GOOD + "memory: -1\n", 6, "cannot be read", "64KiB"),
    (GOOD + "memory: 65.536\n", 6, "whole number", "64KiB"),
    (GOOD + "max_clients: 1.000\n", 6, "whole number", "4096"),
    (GOOD + "pool: {warm: 9, max: 8}\n", 6, "more than `max`", "Lower"),
    (GOOD + "address:\n  - 198.18.0.1\n  - 198.18.0.2/24\n", 8, "not an IP", "prefix"),
    (GOOD + "address: 0.0.0.0\n", 6, "cannot be a service's", "unicast"),
    (GOOD + "address: ['::1', '0::1']\n", 6, "given twice", "Remove"),
    (STAGES + "name: a\nlisten: 53:53\n", 5, "`53:53` cannot be read", "udp/7000"),
    (STAGES + "name: a\nlisten: udp/65536\n", 5, "not a port", "65535"),
    (GOOD + "    define: {a-b: 1}\n", 6, "not a C identifier", "letters"),
    (GOOD + "    define: [A=1, A=2]\n", 6, "given twice", "Remove"),
    (GOOD + "    with: {a.b: 1, a: {b: 2}}\n", 6, "given twice", "Remove"),
    (GOOD + '    with: {a: "\\0"}\n', 6, "zero byte", "Remove"),
    (GOOD + "tenant: |\n \n\n  two\n", 9, "more indented", "Indent"),
    # Stages and their files.
    (GOOD + "  - use: ecko\n", 6, "does not exist", "`echo`?"),
    (GOOD + "  - use: b.c\n", 6, "does not exist", "source: b.c"),
    (GOOD + "    use: echo\n", 5, "exactly one of", "its own"),
    (GOOD + "  - group: b\n", 6, "exactly one of", "its own"),
    (GOOD + "  - use: echo\n    define: A\n", 7, "only for a `source`", "Remove"),
    (GOOD + "  - use: echo\n    with:\n      a: 1\n", 8, "no setting `a`", "Remove"),
    (HEAD + "stages:\n  - use: echo\n", 4, "not packet", "`- use: udp` before"),
    (GOOD + "  - use: ping\n", 6, "not datagram", "order: put `ping` before `udp`"),
    (GOOD + "  - use: tls\n", 6, "not datagram", "only over TCP. Listen on a `tcp/` port"),
    (GOOD + "  - use: static\n    with: {root: .}\n", 6, "not datagram", "only over TCP"),
    (HEAD + "stages:\n  - use: http\n", 4, "not packet", "only over TCP"),
    (WEB + "- use: http\n- use: http\n", 6, "not request", "would not help"),
    (WEB + "- use: http\n- use: tls\n", 6, "not request", "put `tls` before `http`"),
    (
        WEB + "- use: static\n  with: {root: .}\n- use: http\n",
        5,
        "not stream",
        "`http` before `static`",
    ),
    (BOTH + "- use: udp\n- use: tcp\n- use: http\n", 6, "not datagram", "a chain of its own"),
    (BOX + "- use: echo\n", 4, "not packet", "use `listen`"),
    (GOOD + "    gives: request\n  - use: echo\n", 7, "not request", "order"),
    (STAGES + "name: a\nlisten: icmp\n", 5, "drop all `icmp`", "use: ping"),
    (GOOD + "  - source:\n    - a.c\n    - aa.c\n", 8, "no file matches", "`a.c`?"),
    (GOOD + "  - source: src/*.c\n", 6, "no file matches", "relative to"),
    (GOOD + f"  - source: {'a' * 5000}.c\n", 6, "no file matches", "relative to"),
    (GOOD + "  - source: a.h\n", 6, "not a kind of file", "`include`"),
    (GOOD + "    include: inc\n", 6, "no folder `inc`", "relative to"),
    # Features that are not built.
    ("name: a\nmatch: {proto: tcp, port: 80}\n" + STAGES, 4, "passes on packets", "`listen`"),
    (GOOD + "match: all\n", 6, "both `listen` and `match`", "middlebox"),
    ("name: a\nmatch:\n  proto: tcp\n  prot: 80\n" + STAGES, 4, "unknown key", "`proto`?"),
    ("name: a\nmatch:\n- {}\n- port: 90-80\n" + STAGES, 4, "not a port", "range"),
    ("name: a\nmatch:\n  client: 198.18.0.1/24\n" + STAGES, 3, "bits set", "198.18.0.0/24"),
    ("name: a\nmatch: {proto: icmp, port: 1}\n" + STAGES, 2, "have ports", "own"),
    (RULES + "    - {action: drop}\n    - {action: allow}\n", 8, "not known", "accept"),
    (RULES + "    - action: drop\n      dport: 1\n", 8, "no such key", "`port`?"),
    (RULES + "    - {port: 1}\n", 7, "a rule needs it", "action: accept"),
    (RULES + "    - {action: accept, source: []}\n", 7, "it is empty", "remove it"),
    (RULES + "    - {}\n", 7, "no setting", "rules.*.**"),
    (BOX + "- {use: firewall, with: {rulez: []}}\n", 4, "no setting", "`rules`?"),
    (RULES + "    - drop\n", 7, "no setting", "rules.*.**"),
    (
        RULES + "    - {action: drop, source: '::/0', destination: 0.0.0.0/0}\n",
        7,
        "no packet",
        "one",
    ),
    (RULES + "    - {action: drop, port: &p [1,2,3,4,5,6,7,8,9]}\n" * 29, 35, "over 512", "ranges"),
    (BOX + "- {use: ratelimit, with: {rate: 100}}\n", 4, "has no unit", "10Mbit"),
    (BOX + "- {use: ratelimit, with: {rate: 1MBps}}\n", 4, "bits or bytes", "10Mbit"),
    (GOOD + "deadline: 10\n", 6, "has no unit", "10 ms"),
    (HEAD + "stages:\n  - use: udp\n  - use: caplets\n", 5, "group of its own", "group: guard"),
    # Stages that do not fit `listen`.
    (STAGES + "name: a\nlisten: tcp/443\n", 2, "has no udp port", "listen"),
    (HEAD + "stages:\n  - use: tcp\n", 4, "has no tcp port", "listen"),
    # Limits.
    (GOOD + "#" * (128 << 10), 1, "larger than 128 KiB", "chain.yaml"),
    (GOOD + "    with: " + "[" * 100_000, 6, "nested more than 16", "Flatten"),
    (aliases("[" * 12 + "a" + "]" * 12, 1), 8, "nested more than 16", "Flatten"),
    (aliases("a", 11), 12, "more than 20000 values", "source"),
    (aliases("a" * 60_000, 11), 9, "more than 20000 values", "source"),
    (aliases("{" + "a" * 1000 + ": b}", 11), 11, "more than 20000 values", "source"),
    (aliases("a" * 10_000, 1), 6, "larger than 64 KiB", "source"),
    (GOOD + f"  - {{source: a.c, with: {{a: {'a' * 40_000}}}}}\n" * 2, 4, "64 KiB", "source"),
    (GOOD + "  - use: echo\n" * 15, 3, "list of 1 to 16", "use: udp"),
    (GOOD + f"address: [{'::1, ' * 65}]\n", 6, "65 entries", "1 to 64"),
    (GOOD + "memory: 2GiB\n", 6, "out of range", "to 1 GiB"),
    (GOOD + f"memory: {'9' * 9000}\n", 6, "cannot be read", "64KiB"),
    (GOOD + "pool: {max: 1m}\n", 6, "out of range", "16384"),
]


@pytest.mark.parametrize(("text", "line", "cause", "fix"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_a_mistake_gives_its_line_cause_and_fix(text, line, cause, fix):
    first, second = refusal(text).split("\n")
    assert first.startswith(f"chain.yaml:{line}: error: ")
    assert cause in first
    assert fix in second
    assert len(first) < 200


@pytest.mark.parametrize("key", ["", "tenant: ", "instance: ", "memory: ", "    include: "])
def test_no_terminal_escape_is_repeated(key):
    message = refusal(GOOD + key + r'"\e[2J\x9b\u202e\r"' + ("" if key else ": a"))
    assert r"\x1b[2J\x9b\u202e\r" in message
    assert message.replace("\n", "").isprintable()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_saved_on_windows(encoding, newline):
    def saved(text):
        return text.replace("\n", newline).encode(encoding)

    text = GOOD + "    with:\n      a: |\n        é\n        b\n"
    assert load(saved(text)).groups[0][1].settings == {"a": "é\nb\n"}
    assert refusal(saved(text + "nmae: a\n")).startswith("chain.yaml:10:")


def test_keywords_take_any_letter_case_and_names_keep_theirs():
    loaded = load(
        "Name: Ab\nLISTEN: UDP/7000\nInstance: Per_Flow\nisolation: KVM\nPool: {Max: 9}\n"
        "Stages: [{Use: UDP}, {Source: .\\a.c, Gives: Stream, With: {Key: Value}}]"
    )
    file, (udp, own) = loaded.file, loaded.groups[0]
    assert (file.name, file.listen, file.pool.max) == ("Ab", ["udp/7000"], 9)
    assert (file.instance, file.isolation, udp.name) == ("per-flow", "kvm", "udp")
    assert (own.sources, own.gives[0], own.settings) == (["a.c"], "stream", {"Key": "Value"})


@pytest.mark.parametrize("word", ["53:53", "no", "1.10", "010", "1e3", "0x10", "2001-01-01"])
def test_a_value_is_what_the_user_sees(word):
    loaded = load(f"{GOOD}    with:\n      a: {word}\n      {word}: [{word}]\n")
    assert loaded.groups[0][1].settings == {"a": word, f"{word}.0": word}


def test_json_is_yaml():
    stages = [{"source": "a.c", "with": {"face": "\U0001f600"}}]
    loaded = load(json.dumps({"name": "a", "listen": "icmp", "stages": stages}))
    assert loaded.groups[0][0].settings == {"face": "\U0001f600"}


def test_too_many_files_are_refused(tmp_path):
    for number in range(chain.MAX_SOURCES + 1):
        (tmp_path / f"{number}.c").touch()
    assert "over 512 files" in refusal(f"{GOOD}  - source: {tmp_path}/*.c\n")


def test_an_absolute_path_is_found_from_a_linked_folder(tmp_path):
    (tmp_path / "link").symlink_to(Path.cwd())
    load(GOOD.replace("a.c", str(Path.cwd() / "a.c")))
    assert chain.load(tmp_path / "link").groups[0][1].sources == ["a.c"]


def test_a_group_ends_wherever_the_name_changes():
    loaded = load(GOOD + "    group: app\n  - use: echo\n")
    assert [[stage.group for stage in group] for group in loaded.groups] == [
        ["main"],
        ["app"],
        ["main"],
    ]


@pytest.mark.parametrize(
    ("key", "expected", "spellings"),
    [
        ("cpu_limit", 10**7, "10ms|10 ms|10MS|0.01s|.01 sec|10000µs|10\N{NO-BREAK SPACE}ms"),
        ("idle_timeout", 90 * 10**9, "90s|1m30s|1 min 30 s|1.5 Minutes"),
        ("memory", 65536, "64KiB|64k|64 KB|64Ki|65536|65,536|0.0625M|65536 bytes"),
        ("max_clients", 10_000, "10000|10_000|10,000|10 000|10k|010000|'10000'"),
    ],
)
def test_units_as_people_type_them(key, expected, spellings):
    for spelling in spellings.split("|"):
        assert getattr(load(f"{GOOD}{key}: {spelling}\n").file, key) == expected, spelling


@SEEDED
@given(st.integers(1, 7 * units.DAY), st.integers(0, 1023), st.sampled_from([0, 10, 20, 30]))
def test_what_is_shown_can_be_read_back(ns, number, shift):
    assert units.duration_ns(units.show_duration(ns)) == ns
    assert units.size_bytes(units.show_size(number << shift)) == number << shift
    assert units.count(f"{ns:,}") == ns


@SEEDED
@given(st.text("0123456789.,_ -+ekmsibµ٣", max_size=12))
def test_an_amount_is_a_whole_number_or_is_refused_with_a_fix(text):
    def outcome(read):
        try:
            return repr(read(text))
        except ValueError as error:
            return str(error)

    for read in (units.duration_ns, units.size_bytes, units.count):
        assert re.fullmatch(r"[0-9]+|.+\nWrite it like .+", outcome(read))


@pytest.mark.parametrize(
    ("value", "literal"),
    [
        ("0", "0"),
        ("000", "0"),
        ("-0", "(-0)"),
        ("0u", "0u"),
        ("0x1f", "0x1f"),
        ("0.5", "0.5"),
        ("00.50", "0.50"),
        ("0e0", "0e0"),
        ("-007", "(-7)"),
        ("010", "10"),
        ("-1.5e3f", "(-1.5e3f)"),
        ("0xffUL", "0xffUL"),
        ("-0x10", "(-0x10)"),
        (".5", ".5"),
        ("True", "1"),
        ("1f", r'"\061\146"'),
        ("1.5u", r'"\061\056\065\165"'),
        (Quoted("1"), r'"\061"'),
        ('"a"', r'"\141"'),
    ],
)
def test_a_define_is_a_number_where_it_looks_like_one(value, literal):
    assert c_literal(value) == literal


@SEEDED
@given(st.text(st.characters(codec="utf-8", min_codepoint=1)) | st.text('01.-exuf"\\;()\n'))
@example("1\n")
def test_a_define_is_one_number_or_exactly_its_text(value):
    literal = c_literal(value)
    if re.fullmatch(r'"(\\[0-7]{3})*"', literal):
        text = bytes(int(byte, 8) for byte in literal[1:-1].split("\\")[1:]).decode()
        assert value in (text, f'"{text}"')
    else:
        assert re.fullmatch(r"(\(-)?\.?[0-9][0-9A-Za-z.]*([eE][-+][0-9]+[fFlL]?)?\)?", literal)


@pytest.mark.parametrize("listen", ["udp/1", "tcp/1", ["udp/1", "tcp/1"]], ids=str)
def test_following_the_advice_on_a_misfit_mends_it(listen):
    def complaint(names):
        entries = [{"use": name} for name in names]
        try:
            load(json.dumps({"name": "a", "listen": listen, "stages": entries}))
        except Mistake as error:
            return error.message
        return ""

    followed = 0
    for *names, last in itertools.permutations(["udp", "tcp", "http", "echo", "ping", "tls"], 3):
        if complaint(names):
            continue
        said = complaint([*names, last])
        if moved := re.search(r"put `(\w+)` before `(\w+)`", said):
            assert moved[1] == last
            names.insert(names.index(moved[2]), last)
        elif "\nPut " in said:
            names += [*re.findall(r"`- use: (\w+)`", said), last]
        else:
            assert "order" not in said
            continue
        assert not complaint(names), said
        followed += 1
    assert followed


RICH = f"""{GOOD}    include: [.]
    define: {{A: 1, B: text}}
    with: &settings {{rules: [{{port: 53}}], "key": 'value'}}
  - {{source: ["*.c"], group: app, gives: stream, with: *settings}}
address: [198.18.0.10, "2001:db8::10"]
instance: shared
cpu_limit: 10 ms
memory: 65536
pool: {{warm: 1, max: 2k}}
"""
PIECES = [
    *"[]{}:,-?&*!|>'\"%#~\\\n\t \0\x1b\x85\ufeff",
    *["", ": ", "- ", "\n---\n", "*settings", "!!str ", "!<", "%TAG ", "|9", "null", "[]", "{}"],
    *['"\\udc80"', '"\\U99999999"', '"\\0"', '""', "use", "with", "secret", "9" * 300],
]


@settings(SEEDED, max_examples=250)
@given(st.lists(st.tuples(st.integers(0, 10**6), st.sampled_from(PIECES)), min_size=1, max_size=3))
def test_any_edit_gives_a_chain_or_a_mistake(edits):
    words = re.findall(r'"[^"]*"|\w+|\W', RICH)
    for place, piece in edits:
        words[place % len(words)] = piece
    try:
        outcome = load("".join(words)).file.name
    except Mistake as mistake:
        outcome = mistake.message
    assert re.fullmatch(r"[\w.-]+|chain\.yaml:\d+: error: .+\n.+", outcome)


def test_the_published_schema_is_current(edgectl):
    assert edgectl("schema") == (ROOT / "docs/chain.schema.json").read_text()


def test_the_schema_accepts_the_examples_and_refuses_mistakes():
    jsonschema.Draft202012Validator.check_schema(model.json_schema())
    validator, yaml = jsonschema.Draft202012Validator(model.json_schema()), YAML(typ="safe")
    assert len(load(RICH).groups) == 2
    for text in [RICH, *(path.read_text() for path in ROOT.glob("chains/*.yaml"))]:
        validator.validate(yaml.load(text))
    for text in (HEAD, GOOD + "memroy: 1k", GOOD + "    grup: a", GOOD + "instance: each"):
        assert not validator.is_valid(yaml.load(text)), text
