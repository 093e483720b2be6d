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

# A BEGIN marker starts a line, or follows the block before it directly.
_BEGIN = re.compile(r"(?m)(?:^|(?<=\r)|(?<=-----))[ \t\ufeff]*-----BEGIN ([A-Z0-9 #.]{1,60})-----")
_CERTIFICATE_LABELS = ("CERTIFICATE", "X509 CERTIFICATE", "TRUSTED CERTIFICATE")
_FIXES_BY_LABEL = {
    "PKCS7": "Convert it with `openssl pkcs7 -print_certs -in FILE -out cert.pem`.",
    "CERTIFICATE REQUEST": "Give the certificate that was issued for this request.",
}

_SUPPORTED = "Use ECDSA on P-256 or P-384, Ed25519, or RSA of 2048, 3072 or 4096 bits."
_DAMAGED = "the key is damaged\nCopy the file again from its source."
_LINE_LENGTH = 64  # of the base64 that is written

# These patterns tell a key's form from the first bytes of its DER, before any library parses it.
# A SEQUENCE's tag and length. A length below 0x80 is one byte; 0x81 or 0x82 precedes a longer one.
_SEQUENCE = rb"\x30(?:[\0-\x7f]|\x81.|\x82..)"
# PKCS #1 or SEC 1: version 0 or 1, then an INTEGER (RSA) or an OCTET STRING (EC).
_TRADITIONAL = re.compile(_SEQUENCE + rb"\x02\x01[\0\1][\x02\x04]", re.DOTALL)
# PKCS #1 with version 1, which means more than two primes.
_MULTI_PRIME = re.compile(_SEQUENCE + rb"\x02\x01\x01\x02", re.DOTALL)
# PKCS #8: a version, then the algorithm's object identifier. The group is the identifier's length.
_PKCS8 = re.compile(_SEQUENCE + rb"\x02\x01[\0\1]" + _SEQUENCE + rb"\x06(.)", re.DOTALL)
# What PKCS #8 has between the identifier and the key. For Ed25519, two nested OCTET STRING headers.
_BEFORE_ED25519_SEED = b"\x04\x22\x04\x20"
_ED25519_SEED_SIZE = 32
_BEFORE_RSA_KEY_SIZE = 6  # NULL parameters, and an OCTET STRING's header
_ALGORITHMS = {  # by object identifier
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
    body: str | None  # None if the END line is missing

    @property
    def is_encrypted(self) -> bool:
        return self.label.startswith("ENCRYPTED") or "4,ENCRYPTED" in (self.body or "")

    def der(self) -> bytes:
        """Decodes the block's first DER value. A `TRUSTED CERTIFICATE` has more after that."""
        damaged = f"its `{self.label}` block is damaged: "
        fix = "\nCopy the file again from its source."
        if self.body is None:
            raise ValueError(f"{damaged}the END line is missing{fix}")
        try:
            data = base64.b64decode("".join(self.body.split()), validate=True)
        except ValueError:
            raise ValueError(f"{damaged}it is not valid base64{fix}") from None
        if header := re.match(_SEQUENCE, data, re.DOTALL):
            length = data[1] if data[1] < 0x80 else int.from_bytes(header[0][2:])
            size = header.end() + length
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


def _describe_contents(blocks: list[_Block]) -> str:
    """Says, for an error, what a file has in place of the block that was wanted."""
    labels = list(dict.fromkeys(f"`{block.label}`" for block in blocks))
    return f"it holds only {' and '.join(labels[:3])}" if labels else "it has no `-----BEGIN` line"


def certificates(text: str) -> list[bytes]:
    """Returns a text's certificates in DER. Raises ValueError if it has none."""
    blocks = _blocks(text)
    if found := [block.der() for block in blocks if block.label in _CERTIFICATE_LABELS]:
        return found
    if blocks:
        fix = _FIXES_BY_LABEL.get(blocks[0].label, "Give the certificate's file.")
    else:
        fix = "Convert DER with `openssl x509 -in FILE -out cert.pem`, "
        fix += "and PKCS #12 with `openssl pkcs12 -in FILE -nokeys -out cert.pem`."
    raise ValueError(f"it is not a file of PEM certificates: {_describe_contents(blocks)}\n{fix}")


def write_certificates(chain: list[bytes]) -> str:
    lines = []
    for der in chain:
        text = base64.b64encode(der).decode()
        body = (text[at : at + _LINE_LENGTH] for at in range(0, len(text), _LINE_LENGTH))
        lines += ["-----BEGIN CERTIFICATE-----", *body, "-----END CERTIFICATE-----"]
    return "".join(f"{line}\n" for line in lines)


def _unsupported(what: str) -> ValueError:
    return ValueError(f"the key is {what}, which is not supported\n{_SUPPORTED}")


def _load(der: bytes) -> object:
    """Parses a private key in PKCS #8, PKCS #1 or SEC 1.

    An unsupported algorithm is refused unparsed, since loading a huge DSA key could take minutes.
    """
    pkcs1 = der
    if start := _PKCS8.match(der):
        identifier_end = start.end() + start[1][0]
        algorithm = _ALGORITHMS.get(der[start.end() : identifier_end], "of an unknown algorithm")
        if algorithm not in ("RSA", "EC", "Ed25519"):
            raise _unsupported(algorithm)
        # An Ed25519 key is made from its seed, because `cryptography` refuses PKCS #8 version 2.
        seed = der[identifier_end:].removeprefix(_BEFORE_ED25519_SEED)[:_ED25519_SEED_SIZE]
        if algorithm == "Ed25519" and len(seed) == _ED25519_SEED_SIZE:
            return ed25519.Ed25519PrivateKey.from_private_bytes(seed)
        pkcs1 = der[identifier_end + _BEFORE_RSA_KEY_SIZE :]
    elif not _TRADITIONAL.match(der):
        raise ValueError(_DAMAGED)
    if _MULTI_PRIME.match(pkcs1):
        raise _unsupported("RSA with more than two primes")
    try:
        # Checking RSA's primes is slow, and the stage checks that the numbers fit together.
        return serialization.load_der_private_key(der, None, unsafe_skip_rsa_key_validation=True)
    except UnsupportedAlgorithm:
        raise _unsupported("on a curve other than P-256 and P-384") from None
    except (ValueError, TypeError, InternalError):
        raise ValueError(_DAMAGED) from None


def _check_rsa(key: rsa.RSAPrivateKey) -> None:
    """Holds a key to the limits of the crate `ring`, which signs in the `tls` stage."""
    numbers = key.private_numbers()
    prime_bits = (key.key_size + 1) // 2
    if prime_bits not in (1024, 1536, 2048):
        raise _unsupported(f"RSA of {key.key_size} bits")
    if not 65537 <= numbers.public_numbers.e < 1 << 33:
        raise _unsupported("RSA with a public exponent below 65537 or above 33 bits")
    if {numbers.p.bit_length(), numbers.q.bit_length()} != {prime_bits}:
        raise _unsupported("RSA with primes of unequal length")
    if numbers.p * numbers.q != numbers.public_numbers.n:
        raise ValueError(_DAMAGED)


def private_key(text: str) -> PrivateKey:
    """Returns a text's first unencrypted key. Raises ValueError unless `tls` can sign with it."""
    blocks = _blocks(text)
    keys = [block for block in blocks if block.label.endswith("PRIVATE KEY")]
    if not keys:
        fix = "Give the key's file. Convert DER with `openssl pkey -in FILE -out key.pem`."
        raise ValueError(f"it is not a PEM private key: {_describe_contents(blocks)}\n{fix}")
    block = next((block for block in keys if not block.is_encrypted), None)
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
    """Writes PKCS #8 with a named curve and the public key: the one form `ring` always reads."""
    if isinstance(key, ec.EllipticCurvePrivateKey):
        key = ec.derive_private_key(key.private_numbers().private_value, key.curve)
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    ).decode()
