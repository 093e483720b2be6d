"""When the certificates in a file expire, and warnings about that."""

import datetime
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import click
from cryptography import x509

from edgectl._internal.credentials import pem
from edgectl._internal.errors import printable

WARNING_TIME = datetime.timedelta(days=21)  # before a certificate expires
_MAX_SUBJECT = 200  # characters that a message shows


@dataclass(frozen=True)
class Validity:
    subject: str
    start: datetime.datetime
    end: datetime.datetime


def _validity(der: bytes) -> Validity | None:
    """Parses a certificate. None if `cryptography` refuses it, though clients may accept it."""
    with suppress(ValueError, TypeError, KeyError, x509.InvalidVersion), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it warns of a negative serial number, and the like
        certificate = x509.load_der_x509_certificate(der)
        subject = certificate.subject.rfc4514_string()[:_MAX_SUBJECT] or "no subject"
        return Validity(subject, certificate.not_valid_before_utc, certificate.not_valid_after_utc)
    return None


def first_to_expire(text: str) -> Validity | None:
    """The validity that ends first among a text's certificates, or None if it has none."""
    try:
        validities = filter(None, map(_validity, pem.certificates(text)))
    except ValueError:
        return None
    return min(validities, key=lambda validity: validity.end, default=None)


def timestamp(time: datetime.datetime) -> str:
    return time.isoformat(timespec="seconds").replace("+00:00", "Z")


def end_of(text: str) -> str | None:
    """When the first of a text's certificates expires, as a timestamp."""
    validity = first_to_expire(text)
    return timestamp(validity.end) if validity else None


def warn_of_end(name: str, certificate: str, end: datetime.datetime) -> None:
    """Prints a warning if `end` is past or near. `name` and `certificate` are for the message."""
    left = end - datetime.datetime.now(datetime.UTC)
    if left < WARNING_TIME:
        state = "expired" if left < datetime.timedelta() else "expires soon,"
        click.echo(
            printable(f"warning: {name}: {certificate} {state} at {timestamp(end)}"), err=True
        )


def warn(texts: Mapping[str, str]) -> None:
    """Prints a warning for each text whose certificate has expired, soon will, or is not yet valid.

    `texts` are by the name of their file or secret. A text without a certificate is skipped.
    """
    for name, text in texts.items():
        if not (validity := first_to_expire(text)):
            continue
        certificate = f"the certificate ({validity.subject})"
        warn_of_end(name, certificate, validity.end)
        if validity.start > datetime.datetime.now(datetime.UTC):
            line = f"warning: {name}: {certificate} is not valid before {timestamp(validity.start)}"
            click.echo(printable(line), err=True)


def report(texts: Mapping[str, str]) -> list[dict[str, str]]:
    """Warns as `warn` does, and returns a row for each text that has a certificate."""
    warn(texts)
    return [
        {"source": name, "subject": validity.subject, "expires": timestamp(validity.end)}
        for name, text in texts.items()
        if (validity := first_to_expire(text))
    ]


def show(row: Mapping[str, str]) -> str:
    """One of `report`'s rows as a line for the terminal."""
    return printable(f"{row['source']}: {row['subject']}, expires {row['expires']}")
