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
    secret: str | None  # the secret that gave the text; None if the bundle embeds the text

    def read(self, reader: Callable[[str], T]) -> T:
        """Parses the text, and turns a ValueError into a Mistake that names this input."""
        try:
            return reader(self.text)
        except ValueError as error:
            raise Mistake.of(error, self.name) from None


def _is_tls(stage: Manifest) -> bool:
    return bool(stage["built_in"] and stage["name"] == "tls")


def _has_key(der: bytes, key: pem.PrivateKey) -> bool:
    """Whether a certificate holds the key's public half, encoded as the stage looks for it."""
    return key.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo) in der


def _has_key_in_another_form(der: bytes, key: pem.PrivateKey) -> bool:
    with suppress(ValueError, UnsupportedAlgorithm, x509.InvalidVersion), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return x509.load_der_x509_certificate(der).public_key() == key.public_key()
    return False


def _check_match(key_input: Input, key: pem.PrivateKey, cert_input: Input) -> None:
    """Raises a Mistake, which says why, unless the first certificate is for this key."""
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
    """The keys and certificates of a chain's `tls` stages."""

    stages: list[dict[str, Input]]  # each `tls` stage's inputs, by setting
    values: Mapping[str, str]  # all of the chain's secrets
    shared: set[str]  # the secrets that other stages read too

    @classmethod
    def of_stages(
        cls, stages: Iterable[Manifest], values: Mapping[str, str], files: Mapping[str, Path]
    ) -> Self:
        """Collects the inputs of the `tls` stages, except secrets that `values` lacks.

        `files` names the inputs in messages: secrets by name, embedded certificates by setting.
        """
        tls_stages = []
        shared: set[str] = set()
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
            tls_stages.append(inputs)
        return cls(tls_stages, values, shared)

    @classmethod
    def of(cls, manifest: Manifest, values: Mapping[str, str], files: Mapping[str, Path]) -> Self:
        """Does what `of_stages` does, for all stages of a bundle's manifest."""
        stages = (stage for group in manifest["groups"] for stage in group["stages"])
        return cls.of_stages(stages, values, files)

    def certificates(self) -> dict[str, str]:
        """The text of each input that is not a key, by the input's name."""
        return {
            given.name: given.text
            for inputs in self.stages
            for setting, given in inputs.items()
            if not setting.endswith(".key")
        }

    def usable(self) -> dict[str, str]:
        """Returns all the chain's secrets, with keys and certificates in the stage's form.

        A secret that another stage reads too is left as it is. Raises a Mistake for an input that
        `tls` cannot use.
        """
        # By secret, then by kind, because one secret may hold both a key and certificates.
        parts: dict[str | None, dict[str, str]] = defaultdict(dict)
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
        rewritten = parts.keys() - self.shared
        return {
            name: "".join(parts[name].values()) if name in rewritten else value
            for name, value in self.values.items()
        }
