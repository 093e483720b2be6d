"""Gathers the values of the secrets that a host's chains name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from edgectl._internal.credentials.secrets import LOCAL_KEY, read
from edgectl._internal.errors import Mistake, shown


@dataclass(frozen=True)
class Wanted:
    """What one chain needs, and the files that its own chain.yaml gives for that."""

    tenant: str
    chain: str
    names: list[str]
    addresses: list[str]
    files: dict[str, Path]  # by secret; and by setting, for the certificates in its bundle
    manifest: Mapping[str, Any] | None = None  # with this, keys and certificates are checked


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
