"""Self-signed certificates, for a chain that has `tls` and none of its own."""

import datetime
import ipaddress
from collections.abc import Sequence
from pathlib import Path

import click
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from edgectl._internal import places
from edgectl._internal.credentials.secrets import LOCAL_CERTIFICATE, LOCAL_KEY
from edgectl._internal.errors import printable

_LOCAL_DAYS = 365


def _addresses(more: Sequence[str]) -> list[ipaddress.IPv4Address | ipaddress.IPv6Address]:
    return [ipaddress.ip_address(it) for it in dict.fromkeys(["127.0.0.1", "::1", *more])]


def self_signed(addresses: Sequence[str]) -> dict[str, str]:
    """A certificate for localhost and these, and its key."""
    names = [x509.DNSName("localhost"), *map(x509.IPAddress, _addresses(addresses))]
    private, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "localhost")])
    start, end = (now + datetime.timedelta(days=days) for days in (-1, _LOCAL_DAYS))
    made = x509.CertificateBuilder(
        subject, subject, private.public_key(), x509.random_serial_number(), start, end
    )
    made = made.add_extension(x509.SubjectAlternativeName(names), critical=False)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    return {
        LOCAL_CERTIFICATE: made.sign(private, hashes.SHA256()).public_bytes(pem).decode(),
        LOCAL_KEY: private.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain).decode(),
    }


def kept(tenant: str, chain: str, addresses: Sequence[str]) -> dict[str, Path]:
    """The files of one. They stay, so that a client can be told to trust it."""
    folder = places.runtime().parent / "certificates" / tenant / chain
    cert, key = folder / "cert.pem", folder / "key.pem"

    def still_serves() -> bool:
        old = x509.load_pem_x509_certificate(cert.read_bytes())
        names = old.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        left = old.not_valid_after_utc - datetime.datetime.now(datetime.UTC)
        has = names.get_values_for_type(x509.IPAddress)
        return {*_addresses(addresses)} <= {*has} and left.days >= 30

    if not (cert.exists() and key.exists() and still_serves()):
        made = self_signed(addresses)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        cert.unlink(missing_ok=True)
        key.touch(mode=0o600)
        key.write_text(made[LOCAL_KEY])
        with places.writing(cert) as temporary:
            temporary.write_text(made[LOCAL_CERTIFICATE])
    note = f"note: chain {chain} has no certificate, so it uses a self-signed one: {cert}"
    click.echo(printable(note), err=True)
    return {LOCAL_CERTIFICATE: cert, LOCAL_KEY: key}
