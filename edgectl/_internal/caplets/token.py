"""A token: frames, and the tag of the last. A ValueError's second line is its fix."""

import base64
import enum
import hashlib
import hmac
import re
import secrets
import struct
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from edgectl._internal.credentials.device_keys import TOKEN_PREFIX
from edgectl._internal.errors import shown

MAX_GRANTS = 8
MAX_ITEMS = 32  # in a frame
MAX_DATAGRAM = 1472
MAX_TEXT = 4096
ID_SIZE = 8

_HEAD = struct.Struct("<BH")


class Part(enum.IntEnum):
    GRANT = 1
    REQUEST = 2
    SEALED = 3


class Kind(enum.IntEnum):
    """Of an item in a frame. Constraints start at EXPIRES."""

    NONCE = 1
    CAPABILITY = 2
    NAME = 3
    SEQUENCE = 4
    EXPIRES = 16
    SOURCE = 17
    IDENTITY = 18
    PROGRAM = 19


Item = tuple[int, bytes]


def head(kind: int, size: int) -> bytes:
    if size > MAX_DATAGRAM:
        raise ValueError(f"it does not fit a datagram of {MAX_DATAGRAM} bytes\nMake it smaller.")
    return _HEAD.pack(kind, size)


def frame(part: Part, items: Iterable[Item]) -> bytes:
    body = b"".join(head(kind, len(value)) + value for kind, value in items)
    return head(part, len(body)) + body


def split(data: bytes) -> Iterator[Item]:
    """Frames and their items have the same shape."""
    while data:
        kind, size = _HEAD.unpack_from(data.ljust(_HEAD.size))
        if len(data) < _HEAD.size + size:
            raise ValueError("it is cut short")
        yield kind, data[_HEAD.size :][:size]
        data = data[_HEAD.size + size :]


def mac(key: bytes, data: bytes) -> bytes:
    return hmac.digest(key, data, hashlib.sha256)


def device_id(key: bytes) -> bytes:
    return mac(key, b"edgectl device id")[:ID_SIZE]


def word(text: str, *, may_be_wild: bool = False) -> bytes:
    """A procedure's or an identity's name."""
    stem = text.removesuffix("*") if may_be_wild else text
    if not (re.fullmatch(r"[A-Za-z0-9_.:/@-]*", stem) and 0 < len(text) < 64):
        fix = "Use up to 63 letters, digits and `_.:/@-`." + " It may end in `*`." * may_be_wild
        raise ValueError(f"{shown(text)} is not a valid name\n{fix}")
    return text.encode()


def covers(held: Item, wanted: Item) -> bool:
    is_wild = held[0] == wanted[0] == Kind.CAPABILITY and held[1].endswith(b"*")
    return wanted[1].startswith(held[1][:-1]) if is_wild else held == wanted


@dataclass(frozen=True)
class Token:
    device: bytes
    frames: bytes
    tag: bytes

    @classmethod
    def mint(cls, key: bytes, rights: Iterable[Item], constraints: Iterable[Item] = ()) -> Self:
        return cls(device_id(key), b"", key)._granting([*rights, *constraints])

    def derive(self, rights: Iterable[Item] = (), constraints: Iterable[Item] = ()) -> Self:
        """With no `rights` it keeps them all."""
        wanted = list(rights) or self.rights
        for right in wanted:
            self.check(right)
        if len(self.grants) == MAX_GRANTS:
            raise ValueError(f"it has {MAX_GRANTS} frames already\nDerive from an earlier token.")
        return self._granting([*wanted, *self.constraints, *constraints])

    def _granting(self, items: list[Item]) -> Self:
        items = list(dict.fromkeys(items))
        if len(items) > MAX_ITEMS - 4:  # a request adds its own
            raise ValueError(f"it has over {MAX_ITEMS - 4} capabilities and constraints\nUse `*`.")
        made = self.extended(Part.GRANT, [(Kind.NONCE, secrets.token_bytes(8)), *items])
        in_a_request = len(frame(Part.REQUEST, made.constraints)) + 160
        if len(made.frames) + in_a_request > MAX_DATAGRAM:
            fix = "Every frame repeats the constraints, so use fewer frames or smaller programs."
            raise ValueError(f"a request with it would be over {MAX_DATAGRAM} bytes\n{fix}")
        return made

    def extended(self, part: Part, items: Iterable[Item]) -> Self:
        """With one more frame, whether or not a device would accept it."""
        added = frame(part, items)
        return type(self)(self.device, self.frames + added, mac(self.tag, added))

    def check(self, right: Item) -> None:
        if not any(covers(held, right) for held in self.rights):
            held = ", ".join(value.decode(errors="replace") for _, value in self.rights)
            raise ValueError(f"the token does not have {shown(right[1].decode())}\nIt has: {held}.")

    @property
    def id(self) -> bytes:
        return self.tag[:ID_SIZE]

    @property
    def grants(self) -> list[list[Item]]:
        return [list(split(items)) for _, items in split(self.frames)]

    @property
    def rights(self) -> list[Item]:
        return [it for it in self.grants[-1] if it[0] in (Kind.CAPABILITY, Kind.NAME)]

    @property
    def constraints(self) -> list[Item]:
        return [it for it in self.grants[-1] if it[0] >= Kind.EXPIRES]

    def text(self) -> str:
        data = self.device + self.tag + self.frames
        data += zlib.crc32(data).to_bytes(4, "little")
        return TOKEN_PREFIX + base64.urlsafe_b64encode(data).decode().rstrip("=")

    @classmethod
    def parse(cls, text: str) -> Self:
        """Spaces and line breaks are ignored, since mail adds them."""
        found = re.fullmatch(r"cap([0-9]{1,4})\.([\w-]+)=*", "".join(text.split()), re.ASCII)
        if not found or len(text) > MAX_TEXT:
            raise ValueError(f"it is not a token\nOne starts with `{TOKEN_PREFIX}`.")
        if not found[0].startswith(TOKEN_PREFIX):
            raise ValueError(f"it is a token of version {found[1]}\nUpgrade edgectl.")
        try:
            data = base64.urlsafe_b64decode(found[2] + "==")
            token = cls(data[:ID_SIZE], data[ID_SIZE + 32 : -4], data[ID_SIZE:][:32])
            if zlib.crc32(data[:-4]) == int.from_bytes(data[-4:], "little") and token.grants:
                return token
        except ValueError:
            pass
        raise ValueError("the token is damaged or cut short\nCopy all of it again.")
