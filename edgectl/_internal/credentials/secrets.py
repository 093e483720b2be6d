"""Reads a secret from a file. A bundle can name a secret, but never a file."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from edgectl._internal import inputs
from edgectl._internal.errors import Mistake, shown

# The secrets that `tls` names when its chain gives no certificate. The host self-signs those.
LOCAL_CERTIFICATE = "local.cert"
LOCAL_KEY = "local.key"
MAX_SIZE = 32 << 10  # characters
_NOT_UTF8 = re.compile("[\udc80-\udcff]")  # what `surrogateescape` makes of an invalid byte


def read(name: str, path: Path) -> str:
    """Returns a secret file's text, and refuses what is empty, too long or not text."""
    inputs.note(path)
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        value = file.read(MAX_SIZE + 1)
    if _NOT_UTF8.search(value):
        # The comments that OpenSSL writes between PEM blocks may be in any encoding.
        value = _NOT_UTF8.sub("?", value) if "-----BEGIN " in value else ""
    if not value or "\0" in value or len(value) > MAX_SIZE:
        cause = f"the secret {shown(name)} must be 1 to {MAX_SIZE:,} characters of UTF-8 text"
        raise Mistake(cause, where=str(path), fix="Give a key as PEM, and other bytes as base64.")
    return value


@contextmanager
def naming_files(files: Mapping[str, Path]) -> Iterator[None]:
    """Adds the file to a host's error about a secret, since the host knows only the name."""
    try:
        yield
    except Mistake as error:
        message = error.message
        for name, file in files.items():
            message = message.replace(f"secret `{name}`", f"secret `{name}` ({file})")
        if message == error.message:
            raise
        raise Mistake(message.removeprefix("error: ")) from None
