"""Finds the secrets that a host's chains name. A bundle can name one, but never a file."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from edgectl._internal import inputs
from edgectl._internal.errors import Mistake, shown

LOCAL_CERTIFICATE, LOCAL_KEY = "local.cert", "local.key"
MAX_SIZE = 32 << 10
_NOT_UTF8 = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Wanted:
    """What one chain needs, and the files that its own chain.yaml gives for that."""

    tenant: str
    chain: str
    names: list[str]
    addresses: list[str]
    files: dict[str, Path]  # by secret; and by setting, for the certificates in its bundle
    manifest: Mapping[str, Any] | None = None  # with this, keys and certificates are checked


def read(name: str, path: Path) -> str:
    inputs.note(path)
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        value = file.read(MAX_SIZE + 1)
    if _NOT_UTF8.search(value):
        # The comments that OpenSSL writes between PEM blocks may be in any encoding.
        value = _NOT_UTF8.sub("?", value) if "-----BEGIN " in value else ""
    if not value or "\0" in value or len(value) > MAX_SIZE:
        cause = f"the secret {shown(name)} must be 1 to {MAX_SIZE:,} characters of UTF-8 text"
        raise Mistake(cause, where=str(path), fix="Give a key as PEM, and other bytes as base64.")
    return value


@contextmanager
def naming_files(files: Mapping[str, Path]) -> Iterator[None]:
    """Adds the file to a host's complaint about a secret. The host knows only the name."""
    try:
        yield
    except Mistake as error:
        message = error.message
        for name, file in files.items():
            message = message.replace(f"secret `{name}`", f"secret `{name}` ({file})")
        if message == error.message:
            raise
        raise Mistake(message.removeprefix("error: ")) from None


def _for_tls(
    manifest: Mapping[str, Any], values: dict[str, str], files: Mapping[str, Path]
) -> dict[str, str]:
    from edgectl._internal.credentials import expiry  # slow to import
    from edgectl._internal.credentials.tls_secrets import TlsSecrets

    tls = TlsSecrets.of(manifest, values, files)
    usable = tls.usable()
    expiry.warn(tls.certificates())
    return usable


def gather(
    chains: Sequence[Wanted], options: Sequence[str], bind: Sequence[str]
) -> list[dict[str, str]]:
    """Each chain's, by name. `options` are those of --secret."""
    tenants, given = {each.tenant for each in chains}, {}
    for option in options:
        name, _, file = option.partition("=")
        if not file or ("/" not in name and len(tenants) > 1):
            raise click.UsageError(
                "Write --secret NAME=FILE; with several tenants, TENANT/NAME=FILE."
            )
        given[name if "/" in name else f"{chains[0].tenant}/{name}"] = Path(file)
    for name in sorted(
        given.keys() - {f"{it.tenant}/{name}" for it in chains for name in it.names}
    ):
        raise Mistake(
            f"no chain uses the secret {shown(name)}", fix="`edgectl inspect` lists them."
        )

    def values(wanted: Wanted) -> dict[str, str]:
        own = {
            name: given[key] for name in wanted.names if (key := f"{wanted.tenant}/{name}") in given
        }
        files = wanted.files | own
        if LOCAL_KEY in wanted.names and LOCAL_KEY not in own:
            from edgectl._internal.credentials import certificates  # slow to import

            addresses = [*wanted.addresses, *bind]
            files = certificates.kept(wanted.tenant, wanted.chain, addresses) | files
        for name in wanted.names:
            if name not in files:
                cause = f"chain {wanted.chain} needs the secret {shown(name)}"
                raise Mistake(cause, fix=f"Add --secret {wanted.tenant}/{name}=FILE.")
        found = {name: read(name, files[name]) for name in wanted.names}
        return _for_tls(wanted.manifest, found, files) if found and wanted.manifest else found

    return [values(each) for each in chains]
