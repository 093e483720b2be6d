"""The client's side of the datagram protocol: encrypts requests, sends them and reads replies.

docs/caplets.md has the wire format. A ValueError has the cause on its first line, and then the fix.
"""

import enum
import secrets
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from edgectl._internal.abi import ABI
from edgectl._internal.caplets.constraints import expiry
from edgectl._internal.caplets.token import (
    HEADER,
    MAX_DATAGRAM,
    Item,
    ItemLike,
    Kind,
    Part,
    Token,
    encode_name,
    header,
    mac,
)

VERSION = 1
REVOKE = "caplets.revoke"  # the procedure that revokes a token
LIFETIME = 120  # seconds after which a request expires, so that it cannot be delayed and used later
_START_SIZE = 2  # a datagram starts with VERSION and its `Type`
_AEAD_NONCE_SIZE = 12
_AEAD_TAG_SIZE = 16
_REQUEST_NONCE_SIZE = 16
_RETRY_SECONDS = 0.5


class Type(enum.IntEnum):
    CALL = 1
    HELLO = 2  # an X25519 key exchange, for forward secrecy
    SECRET_CALL = 3  # a call under the key that a HELLO agreed
    REPLY = 4
    POLL = 5  # from a device that has woken, with its id


class Status(enum.IntEnum):
    OK = 0
    DENIED = ABI["TOKEN_DENIED"]
    EXPIRED = ABI["TOKEN_EXPIRED"]
    CONSTRAINED = ABI["TOKEN_CONSTRAINED"]
    EARLY = ABI["TOKEN_EARLY"]
    REPLAYED = ABI["TOKEN_REPLAYED"]
    REVOKED = ABI["TOKEN_REVOKED"]
    UNAVAILABLE = ABI["TOKEN_UNAVAILABLE"]
    REPEATED = 128  # the device ran this request before, and repeats its reply


# What each refusal means, for a user.
WHY = {
    Status.DENIED: "the token lacks the capability, or gains a right over its parent",
    Status.EXPIRED: "the token or the request has expired, by the device's clock",
    Status.CONSTRAINED: "a constraint is not met: source, identity, program or forward secrecy",
    Status.EARLY: "this machine's clock is over a minute ahead of the device's",
    Status.REPLAYED: "it has had this request, or a later one with this token",
    Status.REVOKED: "the token, or one that it was derived from, is revoked",
    Status.UNAVAILABLE: "it is busy, or cannot store its counters",
}


@dataclass(frozen=True)
class Reply:
    status: Status
    body: bytes

    @property
    def is_answer(self) -> bool:
        """Whether the device ran the procedure, so that `body` is its result."""
        return self.status in (Status.OK, Status.REPEATED)


def sequence_now() -> int:
    """A sequence number that grows from one run to the next: microseconds since 1970."""
    return time.time_ns() // 1000


@dataclass(frozen=True)
class Request:
    datagram: bytes
    key: bytes  # encrypts this request's body, and its reply

    @classmethod
    def make(
        cls,
        token: Token,
        procedure: str,
        body: bytes,
        sequence: int,
        *,
        identity: Token | None = None,
        constraints: Sequence[ItemLike] = (),
        kind: Type = Type.CALL,
        shared: bytes = b"",
    ) -> Self:
        """Adds a REQUEST frame to `token`, and to `identity` if given, and encrypts `body`.

        `shared` is the X25519 secret of a SECRET_CALL.
        """
        items = [
            # The random nonce gives each request a key of its own, so the AEAD's nonce can be zero.
            Item(Kind.NONCE, secrets.token_bytes(_REQUEST_NONCE_SIZE)),
            Item(Kind.SEQUENCE, sequence.to_bytes(8, "little")),
            Item(Kind.CAPABILITY, encode_name(procedure)),
        ]
        chains = [token.extended(Part.REQUEST, [*items, *token.constraints, *constraints])]
        if identity:
            names = [right for right in identity.rights if right.kind == Kind.NAME]
            chains.append(identity.extended(Part.REQUEST, [*names, *identity.constraints]))
        return cls.sealing(chains, body, kind, shared)

    @classmethod
    def sealing(
        cls, chains: Sequence[Token], body: bytes, kind: Type = Type.CALL, shared: bytes = b""
    ) -> Self:
        """Encrypts `body` with a key from `shared` and the tags of tokens that end in REQUEST."""
        key = chains[0].tag
        for chain in chains[1:]:
            key = mac(key, chain.tag)
        if shared:
            key = mac(key, shared)
        clear = bytes([VERSION, kind]) + b"".join(chain.frames for chain in chains)
        sealed_size = len(body) + _AEAD_TAG_SIZE
        if (size := len(clear) + HEADER.size + sealed_size) > MAX_DATAGRAM:
            fix = "Send less, or use a token with fewer frames."
            raise ValueError(f"the request is {size} bytes, and the most is {MAX_DATAGRAM}\n{fix}")
        clear += header(Part.SEALED, sealed_size)
        sealed = ChaCha20Poly1305(key).encrypt(bytes(_AEAD_NONCE_SIZE), body, clear)
        return cls(clear + sealed, key)

    def open(self, datagram: bytes) -> Reply | None:
        """Decrypts a datagram. Returns None unless it is a reply to this request."""
        start, rest = datagram[:_START_SIZE], datagram[_START_SIZE:]
        nonce, sealed = rest[:_AEAD_NONCE_SIZE], rest[_AEAD_NONCE_SIZE:]
        try:
            plain = ChaCha20Poly1305(self.key).decrypt(nonce, sealed, start)
            return Reply(Status(plain[0]), plain[1:])
        except (InvalidTag, ValueError, IndexError):
            return None

    def exchange(self, sock: socket.socket, timeout: float) -> Reply:
        """Sends the request again and again until it is answered. Raises TimeoutError.

        Resending is safe, because a device never runs one request twice.
        """
        deadline = time.monotonic() + timeout
        refusal_of_copy = None
        is_resend = False
        while (now := time.monotonic()) < deadline:
            retry_at = min(deadline, now + _RETRY_SECONDS)
            reply = self._attempt(sock, retry_at)
            if reply and is_resend and reply.status == Status.REPLAYED:
                # The device got an earlier copy, whose real reply may still be on its way.
                refusal_of_copy = reply
            elif reply:
                return reply
            is_resend = True
            time.sleep(max(0, retry_at - time.monotonic()))
        if refusal_of_copy:
            return refusal_of_copy
        raise TimeoutError

    def _attempt(self, sock: socket.socket, deadline: float) -> Reply | None:
        """Sends the request once, and waits for its reply until `deadline`."""
        try:
            sock.send(self.datagram)
            while (left := deadline - time.monotonic()) > 0:
                sock.settimeout(left)
                if reply := self.open(sock.recv(MAX_DATAGRAM)):
                    return reply
        except (TimeoutError, ConnectionRefusedError):
            pass
        return None


def call(
    sock: socket.socket,
    token: Token,
    procedure: str,
    body: bytes = b"",
    *,
    identity: Token | None = None,
    forward_secrecy: bool = False,
    timeout: float = 10,
) -> Reply:
    """Calls a procedure over a connected UDP socket. Raises TimeoutError.

    Use each socket with only one token.
    """

    def exchange(kind: Type, data: bytes, shared: bytes = b"") -> Reply:
        return Request.make(
            token,
            procedure,
            data,
            sequence_now(),
            identity=identity,
            constraints=[expiry(timeout + LIFETIME)],
            kind=kind,
            shared=shared,
        ).exchange(sock, timeout)

    if not forward_secrecy:
        return exchange(Type.CALL, body)
    private_key = X25519PrivateKey.generate()
    hello = exchange(Type.HELLO, private_key.public_key().public_bytes_raw())
    if not hello.is_answer:
        return hello
    shared = private_key.exchange(X25519PublicKey.from_public_bytes(hello.body))
    return exchange(Type.SECRET_CALL, body, shared)
