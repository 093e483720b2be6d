"""Makes and reads a device's key for `caplets`.

The key is one line of text. Every capability token's chain of tags starts from it.
"""

import os
import secrets
from pathlib import Path

from edgectl._internal import places
from edgectl._internal.credentials.secrets import read as read_secret
from edgectl._internal.errors import Mistake

MIN_SIZE, MAX_SIZE = 32, 256  # bytes
_RANDOM_BYTES = 32  # in a new key
# How a token's text starts. A key may not, so that a token is never mistaken for a key.
TOKEN_PREFIX = "cap1."
_SPACE = b" \t\r\n"


def of_text(text: str, where: str) -> bytes:
    """Checks a key's text, and returns its bytes. `where` names the source in an error."""
    key = text.encode().strip(_SPACE)
    is_token = key.startswith(TOKEN_PREFIX.encode())
    if not MIN_SIZE <= len(key) <= MAX_SIZE or b"\n" in key or is_token:
        cause = f"a device's key must be one line of {MIN_SIZE} to {MAX_SIZE} random characters"
        raise Mistake(cause, where=where, fix="Make one with `edgectl cap key FILE`.")
    return key


def read(path: Path) -> bytes:
    return of_text(read_secret("key", path), str(path))


def write_private(path: Path, text: str) -> None:
    """Writes a line to a new file that only its owner can read. Fails if the file exists."""
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(text + "\n")
    places.sync(path)


def make(path: Path) -> None:
    write_private(path, secrets.token_urlsafe(_RANDOM_BYTES))
