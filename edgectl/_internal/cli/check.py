"""`edgectl check`: validates a chain's file, keys and certificates, without compiling it."""

from pathlib import Path

import click

from edgectl._internal.build import chain
from edgectl._internal.build.on_demand import files_of, not_a_bundle
from edgectl._internal.cli.output import print_json
from edgectl._internal.cli.parameters import PATH, json_option
from edgectl._internal.credentials import secrets
from edgectl._internal.errors import Mistake, printable


def _check_tls(loaded: chain.Chain) -> dict[str, str]:
    """Checks the keys and certificates that are files, and returns the certificates by file."""
    from edgectl._internal.credentials.tls_secrets import TlsSecrets  # slow to import

    stages = [stage for stage in loaded.stages if stage.is_built_in("tls")]
    values = {}
    for stage in stages:
        for name, file in stage.secret_files.items():
            try:
                values[name] = secrets.read(name, file)
            except PermissionError:
                click.echo(printable(f"note: {file} is not checked: you may not read it"), err=True)
    manifests = (
        {"name": stage.name, "built_in": True, "settings": stage.settings, "secrets": stage.secrets}
        for stage in stages
    )
    tls = TlsSecrets.of_stages(manifests, values, files_of(loaded))
    tls.usable()  # raises a Mistake for a key or a certificate that `tls` cannot use
    return tls.certificates()


def _acme_domains(loaded: chain.Chain) -> list[str]:
    """The domains of the chain's `acme`. Notes a port that no public authority would try."""
    for stage in loaded.stages:
        if stage.is_built_in("tls") and "acme.domains" in stage.settings:
            if (port := stage.settings["http_port"]) != "80":
                note = f"note: a public certificate authority connects to port 80, not to {port}"
                click.echo(f"{note}, so forward that port", err=True)
            return stage.settings["acme.domains"].split(",")
    return []


def _check_program(loaded: chain.Chain) -> None:
    """Checks the program's files and libraries, unless that would need the network."""
    from edgectl._internal.build.programs import assembly, unikernels  # slow to import

    if assembly.needs_registry(loaded):
        notes = ["note: the image and the files are not checked, since the image is in a registry"]
    else:
        assemble = unikernels.assemble if loaded.has_unikernel else assembly.assemble
        notes = assemble(loaded).warnings
    for note in notes:
        click.echo(printable(note), err=True)


def _print_header(loaded: chain.Chain, path: Path) -> None:
    from edgectl._internal.build.proto import c_code  # slow to import

    headers = [c_code.header(stage.procedures) for stage in loaded.stages if stage.procedures]
    if not headers:
        fix = "Give a `source` stage `service: FILE.proto`, or `calls`."
        raise Mistake("the chain has no `service`", where=str(path), fix=fix)
    click.echo("\n".join(headers), nl=False)


@click.command("check")
@click.argument("path", metavar="CHAIN", type=PATH)
@click.option("--header", is_flag=True, help="Print the C header of its `service` and `calls`.")
@json_option
def command(path: Path, header: bool, as_json: bool) -> None:
    """Validate a chain without compiling it.

    Example: edgectl check chains/counter.yaml
    """
    from edgectl._internal.credentials import expiry  # slow to import

    loaded = chain.load(not_a_bundle(path))
    if header:
        _print_header(loaded, path)
        return
    if loaded.program:
        _check_program(loaded)
    file = loaded.file
    groups = [[stage.name for stage in group] for group in loaded.groups]
    certificates = expiry.report(_check_tls(loaded))
    domains = _acme_domains(loaded)
    if as_json:
        report: dict[str, object] = {"tenant": file.tenant, "name": file.name, "groups": groups}
        if loaded.service:
            report["capabilities"] = list(loaded.service.procedures)
        if certificates:
            report["certificates"] = certificates
        if domains:
            report["acme_domains"] = domains
        print_json(report)
        return
    stages = " | ".join(" > ".join(group) for group in groups)
    click.echo(printable(f"{path}: ok: {file.tenant}/{file.name}: {stages}"))
    if loaded.service:
        click.echo(f"capabilities: {' '.join(loaded.service.procedures)}")
    for row in certificates:
        click.echo(f"certificate {expiry.show(row)}")
    if domains:
        click.echo(f"certificate for {', '.join(domains)}: ordered once it is deployed")
