"""A capability token: a chain of frames, and the HMAC tag of the last frame.

Each frame's tag is keyed with the tag before it, as in a macaroon, so a holder can add a frame
offline but cannot remove one. A ValueError has the cause on its first line, and then the fix.
"""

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
from typing import NamedTuple, Self

from edgectl._internal.abi import ABI
from edgectl._internal.credentials.device_keys import TOKEN_PREFIX
from edgectl._internal.errors import shown

MAX_GRANTS = ABI["LEDGER_IDS"] // 2  # frames in a token; a request may have two tokens
MAX_ITEMS = 32  # in a frame
MAX_DATAGRAM = 1472  # bytes
MAX_TEXT = 4096  # characters in a token's text form
ID_SIZE = 8  # bytes in a device's or a token's id

_TAG_SIZE = 32
_CRC_SIZE = 4
_NONCE_SIZE = 8
_MAX_NAME = 63
# A request's frame adds a nonce, a sequence number, the procedure and an expiry to the constraints.
_MAX_GRANT_ITEMS = MAX_ITEMS - 4
_REQUEST_OVERHEAD = 160  # bytes kept for those items, the request's headers and its AEAD tag

HEADER = struct.Struct("<BH")  # the type and length that start a part or an item


class Part(enum.IntEnum):
    """The type of a top-level part of a request. GRANT and REQUEST are frames of items."""

    GRANT = 1
    REQUEST = 2
    SEALED = 3


class Kind(enum.IntEnum):
    """The type of an item in a frame. Those from EXPIRES on are constraints."""

    NONCE = 1
    CAPABILITY = 2
    NAME = 3
    SEQUENCE = 4
    EXPIRES = 16
    SOURCE = 17
    IDENTITY = 18
    PROGRAM = 19


class Item(NamedTuple):
    """One type-length-value record."""

    kind: int  # a `Kind`, or a number that this version does not know
    value: bytes


ItemLike = tuple[int, bytes]  # an `Item`, or a plain pair of its fields


def header(kind: int, size: int) -> bytes:
    if size > MAX_DATAGRAM:
        raise ValueError(f"it does not fit a datagram of {MAX_DATAGRAM} bytes\nMake it smaller.")
    return HEADER.pack(kind, size)


def frame(part: Part, items: Iterable[ItemLike]) -> bytes:
    body = b"".join(header(kind, len(value)) + value for kind, value in items)
    return header(part, len(body)) + body


def split(data: bytes) -> Iterator[Item]:
    """Parses consecutive records: a token's frames, or a frame's items, which have one shape."""
    while data:
        kind, size = HEADER.unpack_from(data.ljust(HEADER.size))
        end = HEADER.size + size
        if len(data) < end:
            raise ValueError("it is cut short")
        yield Item(kind, data[HEADER.size : end])
        data = data[end:]


def mac(key: bytes, data: bytes) -> bytes:
    return hmac.digest(key, data, hashlib.sha256)


def device_id(key: bytes) -> bytes:
    return mac(key, b"edgectl device id")[:ID_SIZE]


def encode_name(text: str, *, allow_wildcard: bool = False) -> bytes:
    """Checks and encodes a procedure's or an identity's name."""
    stem = text.removesuffix("*") if allow_wildcard else text
    if not (re.fullmatch(r"[A-Za-z0-9_.:/@-]*", stem) and 0 < len(text) <= _MAX_NAME):
        fix = f"Use up to {_MAX_NAME} letters, digits and `_.:/@-`."
        if allow_wildcard:
            fix += " It may end in `*`."
        raise ValueError(f"{shown(text)} is not a valid name\n{fix}")
    return text.encode()


def covers(held: ItemLike, wanted: ItemLike) -> bool:
    """Whether one right includes another. A capability that ends in `*` matches by prefix."""
    held_kind, held_name = held
    wanted_kind, wanted_name = wanted
    if held_kind == wanted_kind == Kind.CAPABILITY and held_name.endswith(b"*"):
        return wanted_name.startswith(held_name.removesuffix(b"*"))
    return held == wanted


@dataclass(frozen=True)
class Token:
    device: bytes  # the id of the device whose key it comes from
    frames: bytes
    tag: bytes  # of the last frame. It is the token's secret.

    @classmethod
    def mint(
        cls, key: bytes, rights: Iterable[ItemLike], constraints: Iterable[ItemLike] = ()
    ) -> Self:
        """Makes a token of one frame from a device's key."""
        return cls(device_id(key), frames=b"", tag=key)._with_grant([*rights, *constraints])

    def derive(self, rights: Iterable[ItemLike] = (), constraints: Iterable[ItemLike] = ()) -> Self:
        """Makes a weaker token, with more `constraints`. With no `rights` it keeps all of them."""
        wanted: list[ItemLike] = list(rights) or [*self.rights]
        for right in wanted:
            self.check(right)
        if len(self.grants) == MAX_GRANTS:
            raise ValueError(f"it has {MAX_GRANTS} frames already\nDerive from an earlier token.")
        return self._with_grant([*wanted, *self.constraints, *constraints])

    def _with_grant(self, items: list[ItemLike]) -> Self:
        """Adds a GRANT frame, unless no request could be made with the result."""
        items = list(dict.fromkeys(items))
        if len(items) > _MAX_GRANT_ITEMS:
            raise ValueError(
                f"it has over {_MAX_GRANT_ITEMS} capabilities and constraints\nUse `*`."
            )
        nonce = Item(Kind.NONCE, secrets.token_bytes(_NONCE_SIZE))
        token = self.extended(Part.GRANT, [nonce, *items])
        request_size = len(frame(Part.REQUEST, token.constraints)) + _REQUEST_OVERHEAD
        if len(token.frames) + request_size > MAX_DATAGRAM:
            fix = "Every frame repeats the constraints, so use fewer frames or smaller programs."
            raise ValueError(f"a request with it would be over {MAX_DATAGRAM} bytes\n{fix}")
        return token

    def extended(self, part: Part, items: Iterable[ItemLike]) -> Self:
        """Adds any frame, whether or not a device would accept the result."""
        added = frame(part, items)
        return type(self)(self.device, self.frames + added, mac(self.tag, added))

    def check(self, right: ItemLike) -> None:
        """Raises ValueError unless the token has this right."""
        if not any(covers(held, right) for held in self.rights):
            _, name = right
            names = ", ".join(held.value.decode(errors="replace") for held in self.rights)
            raise ValueError(f"the token does not have {shown(name.decode())}\nIt has: {names}.")

    @property
    def id(self) -> bytes:
        return self.tag[:ID_SIZE]

    @property
    def grants(self) -> list[list[Item]]:
        """The items of each frame, from the first to the last."""
        return [list(split(grant.value)) for grant in split(self.frames)]

    @property
    def rights(self) -> list[Item]:
        """The capabilities and identity names in the last frame."""
        return [item for item in self.grants[-1] if item.kind in (Kind.CAPABILITY, Kind.NAME)]

    @property
    def constraints(self) -> list[Item]:
        return [item for item in self.grants[-1] if item.kind >= Kind.EXPIRES]

    def text(self) -> str:
        data = self.device + self.tag + self.frames
        data += zlib.crc32(data).to_bytes(_CRC_SIZE, "little")
        return TOKEN_PREFIX + base64.urlsafe_b64encode(data).decode().rstrip("=")

    @classmethod
    def parse(cls, text: str) -> Self:
        """The inverse of `text`. Spaces and line breaks are ignored, since mail adds them."""
        found = re.fullmatch(r"cap([0-9]{1,4})\.([\w-]+)=*", "".join(text.split()), re.ASCII)
        if not found or len(text) > MAX_TEXT:
            raise ValueError(f"it is not a token\nOne starts with `{TOKEN_PREFIX}`.")
        if not found[0].startswith(TOKEN_PREFIX):
            raise ValueError(f"it is a token of version {found[1]}\nUpgrade edgectl.")
        try:
            data = base64.urlsafe_b64decode(found[2] + "==")
            content, crc = data[:-_CRC_SIZE], data[-_CRC_SIZE:]
            tag_end = ID_SIZE + _TAG_SIZE
            token = cls(
                device=content[:ID_SIZE], tag=content[ID_SIZE:tag_end], frames=content[tag_end:]
            )
            if zlib.crc32(content) == int.from_bytes(crc, "little") and token.grants:
                return token
        except ValueError:
            pass
        raise ValueError("the token is damaged or cut short\nCopy all of it again.")
