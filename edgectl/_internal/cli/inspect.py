"""`edgectl inspect`: verifies a bundle, and prints its manifest."""

import json
import shlex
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
from edgectl._internal.errors import printable


def describe(path: Path) -> dict[str, Any]:
    """What `daemon.describe` says of a bundle, and whether it was built with --sanitize."""
    manifest: dict[str, Any] = {**daemon.describe(path), "sanitize": False}
    with suppress(LookupError, ValueError, TypeError, AttributeError):
        annotations = json.loads(oci.stored(path)[manifest["digest"]].read())["annotations"]
        manifest["sanitize"] = oci.SANITIZED.items() <= annotations.items()
    return manifest


def _show_match_item(item: str | list[int]) -> str:
    """A prefix as it is, or a range of numbers as FIRST-LAST."""
    if isinstance(item, str):
        return item
    first, last = item
    return str(first) if first == last else f"{first}-{last}"


def _show_match(match: dict[str, list[Any]]) -> str:
    fields = [
        f"{name} {' '.join(map(_show_match_item, items))}" for name, items in match.items() if items
    ]
    return ", ".join(fields) or "all"


def _show_backend(name: str, backend: dict[str, Any]) -> str:
    if "chain" in backend:
        return f"{name} (chain://{backend['chain']})"
    servers = " or ".join(f"{it['host']} port {it['port']}" for it in (backend, *backend["others"]))
    return f"{name} ({servers}{', with TLS' if backend['tls'] else ''})"


def _key_settings(manifest: dict[str, Any]) -> list[list[object]]:
    """A row for each setting of keys and their instances that chain.yaml gives."""
    rows: list[list[object]] = []
    if "storage" in manifest:
        rows.append(["storage", f"{units.show_size(manifest['storage'])} for each key"])
    for name in ("expire_after", "session_lifetime", "new_session_lifetime", "stop_grace"):
        if ns := manifest.get(f"{name}_ns"):
            rows.append([name, units.show_duration(ns)])
    return rows


def _summary(manifest: dict[str, Any]) -> list[list[object]]:
    """A row for each setting of the whole chain."""
    traffic: list[object]
    if manifest["matches"]:
        traffic = ["match", "; ".join(map(_show_match, manifest["matches"]))]
    else:
        traffic = ["listen", ", ".join(manifest["listen"]) or "none: only other chains call it"]
    deadline = manifest["deadline_ns"]
    idle = manifest["idle_timeout_ns"]
    backends = [_show_backend(name, backend) for name, backend in manifest["backends"].items()]
    return [
        ["chain", f"{manifest['tenant']}/{manifest['name']}"],
        ["digest", manifest["digest"]],
        ["format", f"{manifest['format']} (guest interface {manifest['abi']})"],
        ["arch", ", ".join(manifest["arches"])],
        ["sanitize", "yes" if manifest["sanitize"] else "no"],
        traffic,
        ["address", ", ".join(manifest["addresses"]) or "none"],
        ["instance", manifest["instance"]],
        *_key_settings(manifest),
        ["isolation", manifest["isolation"]],
        ["deadline", units.show_duration(deadline) if deadline else "none"],
        ["cpu_limit", units.show_duration(manifest["cpu_limit_ns"])],
        ["idle_timeout", units.show_duration(idle) if idle else "none"],
        ["pool", "warm {warm}, max {max}".format_map(manifest["pool"])],
        ["max_clients", manifest["max_clients"]],
        ["backends", ", ".join(backends) or "none"],
        ["secrets", ", ".join(manifest["secrets"]) or "none"],
    ]


def _program_summary(group: dict[str, Any], bundle: Path) -> list[list[object]]:
    """The rows for a group that is a program. They have no variable's value."""
    stage = group["stages"][0]
    settings = sorted(stage["settings"].items())

    def listed(prefix: str) -> list[str]:
        return [value for name, value in settings if name.startswith(prefix)]

    names = sorted([*stage["settings"], *stage["secrets"]])
    variables = [name.removeprefix("env.") for name in names if name.startswith("env.")]
    warm_up = [" x ".join(entry.split(" ", 1)) for entry in listed("warm_up.")]
    blobs = oci.stored(bundle)
    sizes = [blobs[digest].size for digest in group["program"]["layers"] if digest in blobs]
    rows = [
        ["program", shlex.join(listed("arg."))],
        ["workdir", stage["settings"].get("cwd", "/")],
        ["env", ", ".join(variables) or "none"],
        ["port", stage["settings"].get("port", "the only one")],
        ["warm_up", ", ".join(warm_up) or "none"],
        ["start_timeout", units.show_duration(group["program"]["start_timeout_ns"])],
        ["files", f"{units.show_size(sum(sizes))} in {len(sizes)} layers"],
    ]
    return [[name, printable(value).replace("\n", "\\n")] for name, value in rows]


@click.command("inspect")
@click.argument("path", metavar="BUNDLE|CHAIN", type=PATH)
@json_option
def command(path: Path, as_json: bool) -> None:
    """Verify a bundle, and show what is in it.

    Example: edgectl inspect counter.bundle
    """
    from edgectl._internal.credentials import expiry  # slow to import
    from edgectl._internal.credentials.tls_secrets import TlsSecrets

    bundle = bundle_for(path)
    manifest = describe(bundle.path)
    certificates = expiry.report(TlsSecrets.of(manifest, {}, bundle.chain_files).certificates())
    if as_json:
        if certificates:
            manifest["certificates"] = certificates
        print_json(manifest)
        return
    rows = _summary(manifest)
    if (last := manifest["groups"][-1]).get("program"):
        rows += _program_summary(last, bundle.path)
    print_table([*rows, *(["certificate", expiry.show(row)] for row in certificates)])
    click.echo()
    print_groups(manifest["groups"], "image_size", "memory")
