"""Recognises a private key in a file that is about to be packed into a bundle."""

import re

LONGEST_MATCH = 2048  # bytes

# A PEM label is a key only if base64 follows, after any headers. Scripts may hold the label alone.
_PRIVATE_KEY = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY-----[ \t]*[\r\n]"
    rb"(?:\W{0,200}(?:Proc-Type|DEK-Info):[^\r\n]{0,200}[\r\n]){0,2}\W{0,200}[A-Za-z0-9+/]{32}"
)


def holds_one(content: bytes) -> bool:
    return bool(_PRIVATE_KEY.search(content))
