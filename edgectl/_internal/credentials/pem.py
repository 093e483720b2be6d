"""Reads keys and certificates in the PEM forms that OpenSSL writes.

A file may hold several blocks, and any text between them. Each ValueError has the cause on its
first line, and then what to do. The text may be a hostile tenant's.
"""

import base64
import re
from dataclasses import dataclass

from cryptography.exceptions import InternalError, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

PrivateKey = ec.EllipticCurvePrivateKey | ed25519.Ed25519PrivateKey | rsa.RSAPrivateKey

_BEGIN = re.compile(r"(?m)(?:^|(?<=\r)|(?<=-----))[ \t\ufeff]*-----BEGIN ([A-Z0-9 #.]{1,60})-----")
_CERTIFICATE_LABELS = ("CERTIFICATE", "X509 CERTIFICATE", "TRUSTED CERTIFICATE")
_CONVERSIONS = {
    "PKCS7": "Convert it with `openssl pkcs7 -print_certs -in FILE -out cert.pem`.",
    "CERTIFICATE REQUEST": "Give the certificate that was issued for this request.",
}

_SUPPORTED = "Use ECDSA on P-256 or P-384, Ed25519, or RSA of 2048, 3072 or 4096 bits."
_DAMAGED = "the key is damaged\nCopy the file again from its source."
# A DER sequence's start, and a key's version. PKCS #8 goes on with the identifier of an algorithm.
_SEQUENCE = rb"\x30(?:[\0-\x7f]|\x81.|\x82..)"
_TRADITIONAL = re.compile(_SEQUENCE + rb"\x02\x01[\0\1][\x02\x04]", re.DOTALL)
_MULTI_PRIME = re.compile(_SEQUENCE + rb"\x02\x01\x01\x02", re.DOTALL)
_PKCS8 = re.compile(_SEQUENCE + rb"\x02\x01[\0\1]" + _SEQUENCE + rb"\x06(.)", re.DOTALL)
_ALGORITHMS = {
    bytes.fromhex("2a864886f70d010101"): "RSA",
    bytes.fromhex("2a864886f70d01010a"): "RSA-PSS",
    bytes.fromhex("2a8648ce3d0201"): "EC",
    bytes.fromhex("2a8648ce380401"): "DSA",
    bytes.fromhex("2b656e"): "X25519",
    bytes.fromhex("2b656f"): "X448",
    bytes.fromhex("2b6570"): "Ed25519",
    bytes.fromhex("2b6571"): "Ed448",
}


@dataclass(frozen=True)
class _Block:
    label: str
    body: str | None  # None without its END line

    @property
    def is_encrypted(self) -> bool:
        return self.label.startswith("ENCRYPTED") or "4,ENCRYPTED" in (self.body or "")

    def der(self) -> bytes:
        """The one DER value that it starts with. A trusted certificate has more after that."""
        damaged = f"its `{self.label}` block is damaged: "
        fix = "\nCopy the file again from its source."
        if self.body is None:
            raise ValueError(f"{damaged}the END line is missing{fix}")
        try:
            data = base64.b64decode("".join(self.body.split()), validate=True)
        except ValueError:
            raise ValueError(f"{damaged}it is not valid base64{fix}") from None
        if start := re.match(_SEQUENCE, data, re.DOTALL):
            size = start.end() + (data[1] if data[1] < 0x80 else int.from_bytes(start[0][2:]))
            if size <= len(data):
                return data[:size]
        raise ValueError(f"{damaged}some of it is missing{fix}")


def _blocks(text: str) -> list[_Block]:
    found = []
    for begin in _BEGIN.finditer(text):
        end = text.find("-----", begin.end())
        is_whole = end >= 0 and text.startswith(f"-----END {begin[1]}-----", end)
        found.append(_Block(begin[1], text[begin.end() : end] if is_whole else None))
    return found


def _holds(blocks: list[_Block]) -> str:
    labels = list(dict.fromkeys(f"`{it.label}`" for it in blocks))
    return f"it holds only {' and '.join(labels[:3])}" if labels else "it has no `-----BEGIN` line"


def certificates(text: str) -> list[bytes]:
    """At least one, each in DER."""
    blocks = _blocks(text)
    if found := [it.der() for it in blocks if it.label in _CERTIFICATE_LABELS]:
        return found
    if blocks:
        fix = _CONVERSIONS.get(blocks[0].label, "Give the certificate's file.")
    else:
        fix = "Convert DER with `openssl x509 -in FILE -out cert.pem`, "
        fix += "and PKCS #12 with `openssl pkcs12 -in FILE -nokeys -out cert.pem`."
    raise ValueError(f"it is not a file of PEM certificates: {_holds(blocks)}\n{fix}")


def write_certificates(chain: list[bytes]) -> str:
    lines = []
    for der in chain:
        text = base64.b64encode(der).decode()
        body = (text[at : at + 64] for at in range(0, len(text), 64))
        lines += ["-----BEGIN CERTIFICATE-----", *body, "-----END CERTIFICATE-----"]
    return "".join(f"{line}\n" for line in lines)


def _unsupported(what: str) -> ValueError:
    return ValueError(f"the key is {what}, which is not supported\n{_SUPPORTED}")


def _load(der: bytes) -> object:
    """Other algorithms are refused unread, since loading a huge DSA key could take minutes."""
    inner = der
    if start := _PKCS8.match(der):
        end = start.end() + start[1][0]
        algorithm = _ALGORITHMS.get(der[start.end() : end], "of an unknown algorithm")
        if algorithm not in ("RSA", "EC", "Ed25519"):
            raise _unsupported(algorithm)
        seed = der[end:].removeprefix(b"\x04\x22\x04\x20")[:32]
        if algorithm == "Ed25519" and len(seed) == 32:  # the library refuses PKCS #8 version 2
            return ed25519.Ed25519PrivateKey.from_private_bytes(seed)
        inner = der[end + 6 :]  # after RSA's empty parameters, and the start of an octet string
    elif not _TRADITIONAL.match(der):
        raise ValueError(_DAMAGED)
    if _MULTI_PRIME.match(inner):
        raise _unsupported("RSA with more than two primes")
    try:
        # Checking RSA's primes is slow, and the stage checks that the numbers fit together.
        return serialization.load_der_private_key(der, None, unsafe_skip_rsa_key_validation=True)
    except UnsupportedAlgorithm:
        raise _unsupported("on a curve other than P-256 and P-384") from None
    except (ValueError, TypeError, InternalError):
        raise ValueError(_DAMAGED) from None


def _check_rsa(key: rsa.RSAPrivateKey) -> None:
    """These are the limits of ring, which signs in the stage."""
    numbers, half = key.private_numbers(), (key.key_size + 1) // 2
    if half not in (1024, 1536, 2048):
        raise _unsupported(f"RSA of {key.key_size} bits")
    if not 65537 <= numbers.public_numbers.e < 1 << 33:
        raise _unsupported("RSA with a public exponent below 65537 or above 33 bits")
    if {numbers.p.bit_length(), numbers.q.bit_length()} != {half}:
        raise _unsupported("RSA with primes of unequal length")
    if numbers.p * numbers.q != numbers.public_numbers.n:
        raise ValueError(_DAMAGED)


def private_key(text: str) -> PrivateKey:
    """The first, if the `tls` stage can sign with it."""
    blocks = _blocks(text)
    keys = [it for it in blocks if it.label.endswith("PRIVATE KEY")]
    if not keys:
        fix = "Give the key's file. Convert DER with `openssl pkey -in FILE -out key.pem`."
        raise ValueError(f"it is not a PEM private key: {_holds(blocks)}\n{fix}")
    block = next((it for it in keys if not it.is_encrypted), None)
    if block is None:
        fix = "Write it without a passphrase: `openssl pkey -in FILE -out key.pem`."
        raise ValueError(f"the key is encrypted with a passphrase\n{fix}")
    if block.label not in ("PRIVATE KEY", "RSA PRIVATE KEY", "EC PRIVATE KEY"):
        raise _unsupported(f"a `{block.label}`")
    key = _load(block.der())
    if isinstance(key, rsa.RSAPrivateKey):
        _check_rsa(key)
    elif isinstance(key, ec.EllipticCurvePrivateKey):
        if not isinstance(key.curve, ec.SECP256R1 | ec.SECP384R1):
            raise _unsupported(f"on the curve {key.curve.name}")
    elif not isinstance(key, ed25519.Ed25519PrivateKey):
        raise _unsupported("of another algorithm")
    return key


def write_key(key: PrivateKey) -> str:
    """PKCS #8, with a named curve and the public half: the one form that ring always reads."""
    if isinstance(key, ec.EllipticCurvePrivateKey):
        key = ec.derive_private_key(key.private_numbers().private_value, key.curve)
    form, plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return key.private_bytes(serialization.Encoding.PEM, form, plain).decode()
