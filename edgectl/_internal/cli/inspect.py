import json
import tarfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from edgectl._internal import daemon
from edgectl._internal.build import oci
from edgectl._internal.build.on_demand import bundle_for
from edgectl._internal.cli.output import print_groups, print_json, print_table
from edgectl._internal.cli.parameters import PATH, json_option
from edgectl._internal.config import units


def describe(path: Path) -> dict[str, Any]:
    found: dict[str, Any] = {**daemon.describe(path), "sanitize": False}
    with suppress(tarfile.TarError, LookupError, ValueError, TypeError, AttributeError):
        annotations = json.loads(oci.unpack(path)[found["digest"]])["annotations"]
        found["sanitize"] = oci.SANITIZED.items() <= annotations.items()
    return found


def _match(lists: dict[str, list[Any]]) -> str:
    def word(it: Any) -> str:
        return it if isinstance(it, str) else "-".join(map(str, dict.fromkeys(it)))

    return (
        ", ".join(f"{name} {' '.join(map(word, items))}" for name, items in lists.items() if items)
        or "all"
    )


@click.command("inspect")
@click.argument("path", metavar="BUNDLE|CHAIN", type=PATH)
@json_option
def command(path: Path, as_json: bool) -> None:
    """Verify a bundle, and show what is in it.

    Example: edgectl inspect counter.bundle
    """
    from edgectl._internal.credentials import expiry  # slow to import
    from edgectl._internal.credentials.tls_secrets import TlsSecrets

    bundle, files = bundle_for(path)
    found = describe(bundle)
    certificates = expiry.report(TlsSecrets.of(found, {}, files).certificates())
    if as_json:
        print_json(found | ({"certificates": certificates} if certificates else {}))
        return
    idle = found["idle_timeout_ns"]
    print_table(
        [
            ["chain", f"{found['tenant']}/{found['name']}"],
            ["digest", found["digest"]],
            ["format", f"{found['format']} (guest interface {found['abi']})"],
            ["arch", ", ".join(found["arches"])],
            ["sanitize", "yes" if found["sanitize"] else "no"],
            ["match", "; ".join(map(_match, found["matches"]))]
            if found["matches"]
            else ["listen", ", ".join(found["listen"])],
            ["address", ", ".join(found["addresses"]) or "none"],
            ["instance", found["instance"]],
            ["isolation", found["isolation"]],
            ["cpu_limit", units.show_duration(found["cpu_limit_ns"])],
            ["idle_timeout", units.show_duration(idle) if idle else "none"],
            ["pool", "warm {warm}, max {max}".format_map(found["pool"])],
            ["max_clients", found["max_clients"]],
            [
                "backends",
                ", ".join(
                    f"{n} ({it['host']} port {it['port']})" for n, it in found["backends"].items()
                )
                or "none",
            ],
            ["secrets", ", ".join(found["secrets"]) or "none"],
            *(["certificate", expiry.show(it)] for it in certificates),
        ]
    )
    click.echo()
    print_groups(found["groups"], "image_size", "memory")
