"""Reads a key as users type it: `lobby`, `name:a:b`, `account:alice`, or `session:` and digits.

edged/src/keys/key.rs has the same rules. A host pool's agents need them to find a key's owner.
"""

import hashlib
import re
import unicodedata

from edgectl._internal.abi import ABI

_KINDS = {"name": ABI["KEY_NAME"], "session": ABI["KEY_SESSION"], "account": ABI["KEY_ACCOUNT"]}
_SHOWN_DIGITS = 16


def _split(key: str) -> tuple[str, str]:
    """The kind and the text. A key of an unknown kind passes as a name; its owner refuses it."""
    kind, colon, text = key.partition(":")
    return (kind, text) if colon and kind in _KINDS else ("name", key)


def digest(key: str) -> bytes:
    """The SHA-256 of the key's kind and text. A session must have all its digits."""
    kind, text = _split(key)
    return hashlib.sha256(bytes([_KINDS[kind]]) + text.encode()).digest()


def is_whole_session(key: str) -> bool:
    return bool(re.fullmatch("session:[0-9a-f]{64}", key))


def has_cookies(key: str) -> bool:
    """Whether the key is a whole session, or a valid account."""
    kind, text = _split(key)
    is_plain = not any(unicodedata.category(character) == "Cc" for character in text)
    is_valid = is_plain and 1 <= len(text.encode()) <= ABI["MAX_KEY"]
    return is_whole_session(key) or (kind == "account" and is_valid)


def shown(key: str) -> str:
    """The key as lists show it."""
    kind, text = _split(key)
    if kind == "name" and ":" not in text:
        return text
    return f"{kind}:{text[:_SHOWN_DIGITS] if kind == 'session' else text}"
