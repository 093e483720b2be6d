"""The fast reader of large files gives what `Document` gives, or leaves the file to it."""

import random

import pytest

from edgectl._internal.config import bulk_document
from edgectl._internal.config.document import Document, Limits

LIMITS = Limits(1 << 20, 60, "", "")
FILES = [
    "shop: {prefixes: [198.18.0.0/28, 2001:db8::/48], with: {ratelimit: {rate: 1Mbit}}}\n",
    "a:\n  prefixes:\n  - 10.0.0.1 #é\n  - '::1'\n  with: &plan\n    x: no\nB:\n  with: *plan\n",
    '{\n\t"a": {"prefixes": ["10.0.0.1/32"],\n  "with": {"x": {"y": 1.10, "z": "\\u00e9\\n"}}}\n}',
    "---\r\na: 'one\r\n  two'\r\nb: three\r\n  four\r\nc: five\r\n  six\r\n...\r\n",
    "\ufeffa: &a [1, 2, 3]\nb: &b [*a, *a, *a]\nc: [*b, *b, {d: *a}]\n",
]
PIECES = [
    *" \t\n\r:,-?#&*!|>'\"%@`[]{}\\~.0aé\x85\u2028\ufeff\xa0\0",
    *(": ", "- ", "? ", "\n  ", "---\n", "null", "<<", "&a ", "*a", "*b, *b", "!!str ", "[" * 17),
    *("\\ud83d\\ude00", "\\/", "\\x00", "%YAML 1.1\n---\n", "x" * 700),
]


def described(document, value, key=()):
    """Each value, with its type and its place."""
    place = document.where(key) if isinstance(document.value, dict) else None
    if isinstance(value, str):
        return type(value), value, place
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    return [(name, described(document, inner, (*key, name))) for name, inner in pairs], place


def is_read_alike(text, tmp_path):
    """Returns False if the fast reader leaves it."""
    (path := tmp_path / "file.yaml").write_bytes(text.encode())
    if not (fast := bulk_document.read_regular(path, LIMITS, text.encode())):
        return False
    exact = Document(path, LIMITS)
    assert described(fast, fast.value) == described(exact, exact.value), repr(text)
    return True


@pytest.mark.parametrize("text", FILES)
def test_ordinary_files_are_read_by_the_fast_reader(text, tmp_path):
    assert is_read_alike(text, tmp_path)


def test_damaged_files_are_read_alike_or_left(tmp_path):
    rng, read = random.Random(1), 0
    for _ in range(1000):
        text = rng.choice(FILES)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(PIECES) + text[at + rng.choice([0, 0, 1, 4]) :]
        read += is_read_alike(text, tmp_path)
    assert 100 < read < 900
