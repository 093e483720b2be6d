"""Makes the certificates with which the daemons of a host pool authenticate each other.

Every host derives the same certificate authority from `secrets_key` and the host pool's id, and
issues its own certificate. So there is nothing to distribute or to renew.
"""

import datetime
import hashlib
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from edgectl._internal.agent.store.vault import Vault

# No host's clock can be outside this period.
_NOT_BEFORE = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_NOT_AFTER = datetime.datetime(9999, 12, 31, tzinfo=datetime.UTC)


class Identity(NamedTuple):
    """All in PEM. The authority's own key is not among them, so a daemon can pose as no other."""

    ca: str
    cert: str
    key: str


def dns_name(host: str) -> str:
    """The name in a host's certificate. A host's own name may not be a valid DNS name."""
    return f"{hashlib.sha256(host.encode()).hexdigest()[:32]}.host.edgectl"


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def issue(vault: Vault, pool_id: str, host: str) -> Identity:
    seed = vault.derive(f"the certificate authority of host pool {pool_id}")
    authority_key = Ed25519PrivateKey.from_private_bytes(bytes.fromhex(seed))
    authority = _name(f"edgectl host pool {pool_id}")
    key = Ed25519PrivateKey.generate()

    def begin(subject: x509.Name, subject_key: Ed25519PrivateKey) -> x509.CertificateBuilder:
        serial_number = x509.random_serial_number()
        return x509.CertificateBuilder(
            authority, subject, subject_key.public_key(), serial_number, _NOT_BEFORE, _NOT_AFTER
        )

    def sign(builder: x509.CertificateBuilder) -> str:
        return builder.sign(authority_key, None).public_bytes(Encoding.PEM).decode()

    usages = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    ca = begin(authority, authority_key).add_extension(x509.BasicConstraints(True, 0), True)
    cert = (
        begin(_name(dns_name(host)), key)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(dns_name(host))]), False)
        .add_extension(x509.ExtendedKeyUsage(usages), False)
    )
    pem_key = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()
    return Identity(ca=sign(ca), cert=sign(cert), key=pem_key)
