"""Checks the keys and certificates of a chain's `tls` stages as a host loads the chain.

Secrets are stored as they were given. The stage gets them in the one form that it always reads.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from edgectl._internal.credentials import pem
from edgectl._internal.errors import Mistake, shown

T = TypeVar("T")
Manifest = Mapping[str, Any]


@dataclass(frozen=True)
class Input:
    """The value of one setting of a `tls` stage."""

    name: str  # for messages: its file, or else its secret or setting
    text: str
    secret: str | None

    def read(self, reader: Callable[[str], T]) -> T:
        try:
            return reader(self.text)
        except ValueError as error:
            raise Mistake.of(error, self.name) from None


def _is_tls(stage: Manifest) -> bool:
    return bool(stage["built_in"] and stage["name"] == "tls")


def _has_key(der: bytes, key: pem.PrivateKey) -> bool:
    """In just the encoding that the stage looks for."""
    return key.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo) in der


def _has_key_in_another_form(der: bytes, key: pem.PrivateKey) -> bool:
    with suppress(ValueError, UnsupportedAlgorithm, x509.InvalidVersion), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return x509.load_der_x509_certificate(der).public_key() == key.public_key()
    return False


def _check_match(key_input: Input, key: pem.PrivateKey, cert_input: Input) -> None:
    chain = cert_input.read(pem.certificates)
    if _has_key(chain[0], key):
        return
    if any(_has_key(der, key) for der in chain[1:]):
        cause = "the key's own certificate is not the first"
        fix = "Put it first, and then its intermediates."
        raise Mistake(cause, where=cert_input.name, fix=fix)
    if _has_key_in_another_form(chain[0], key):
        cause = "the certificate has its public key in a form that is not supported: "
        cause += "with explicit curve parameters, as a compressed point, or for RSA-PSS alone"
        fix = "Have it issued again. For an EC key, first rewrite that with "
        fix += "`openssl ec -param_enc named_curve -conv_form uncompressed`."
        raise Mistake(cause, where=cert_input.name, fix=fix)
    cause = f"the key does not match the certificate in {cert_input.name}"
    raise Mistake(cause, where=key_input.name, fix="Give the key that it was issued for.")


@dataclass(frozen=True)
class TlsSecrets:
    stages: list[dict[str, Input]]  # of each `tls` stage, by setting
    values: Mapping[str, str]  # all of the chain's secrets
    shared: set[str]  # the secrets that other stages read too

    @classmethod
    def of_stages(
        cls, stages: Iterable[Manifest], values: Mapping[str, str], files: Mapping[str, Path]
    ) -> Self:
        """`files` are by secret or by setting. Secrets that have no value here are left out."""
        found, shared = [], set[str]()
        for stage in stages:
            if not _is_tls(stage):
                shared.update(stage["secrets"].values())
                continue
            inputs = {
                setting: Input(str(files.get(setting, f"setting {shown(setting)}")), text, None)
                for setting, text in stage["settings"].items()
                if setting.endswith(".cert") or setting == "client_ca"
            }
            for setting, secret in stage["secrets"].items():
                if secret in values:
                    name = str(files.get(secret, f"secret `{secret}`"))
                    inputs[setting] = Input(name, values[secret], secret)
            found.append(inputs)
        return cls(found, values, shared)

    @classmethod
    def of(cls, manifest: Manifest, values: Mapping[str, str], files: Mapping[str, Path]) -> Self:
        stages = (stage for group in manifest["groups"] for stage in group["stages"])
        return cls.of_stages(stages, values, files)

    def certificates(self) -> dict[str, str]:
        """The text of each input that is no key, by its name."""
        pairs = (pair for inputs in self.stages for pair in inputs.items())
        return {it.name: it.text for setting, it in pairs if not setting.endswith(".key")}

    def usable(self) -> dict[str, str]:
        """The chain's secrets for the host. Raises a Mistake for an input that cannot serve."""
        parts = defaultdict[str | None, dict[str, str]](dict)  # one secret may hold both kinds
        for inputs in self.stages:
            for setting, given in inputs.items():
                if not setting.endswith(".key"):
                    chain = given.read(pem.certificates)
                    parts[given.secret]["certificates"] = pem.write_certificates(chain)
                    continue
                key = given.read(pem.private_key)
                parts[given.secret]["key"] = pem.write_key(key)
                if cert := inputs.get(setting.removesuffix("key") + "cert"):
                    _check_match(given, key, cert)
        return {
            name: "".join(parts[name].values()) if name in parts.keys() - self.shared else value
            for name, value in self.values.items()
        }
