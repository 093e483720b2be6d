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

    stages, values = [it for it in loaded.stages if it.is_built_in("tls")], {}
    for name, file in (pair for stage in stages for pair in stage.secret_files.items()):
        try:
            values[name] = secrets.read(name, file)
        except PermissionError:
            click.echo(printable(f"note: {file} is not checked: you may not read it"), err=True)
    described = (
        {"name": it.name, "built_in": True, "settings": it.settings, "secrets": it.secrets}
        for it in stages
    )
    tls = TlsSecrets.of_stages(described, values, files_of(loaded))
    tls.usable()
    return tls.certificates()


@click.command("check")
@click.argument("path", metavar="CHAIN", type=PATH)
@click.option("--header", is_flag=True, help="Print the C header of its `service`.")
@json_option
def command(path: Path, header: bool, as_json: bool) -> None:
    """Validate a chain without compiling it.

    Example: edgectl check chains/counter.yaml
    """
    from edgectl._internal.credentials import expiry  # slow to import

    loaded = chain.load(not_a_bundle(path))
    groups = [[stage.name for stage in group] for group in loaded.groups]
    offered = {"capabilities": list(loaded.service.procedures)} if loaded.service else {}
    certificates = [] if header else expiry.report(_check_tls(loaded))
    if header:
        from edgectl._internal.build.proto import c_code  # slow to import

        if not loaded.service:
            fix = "Give a `source` stage `service: FILE.proto`."
            raise Mistake("the chain has no `service`", where=str(path), fix=fix)
        click.echo(c_code.header(loaded.service.schema), nl=False)
    elif as_json:
        file = loaded.file
        more = offered | ({"certificates": certificates} if certificates else {})
        print_json({"tenant": file.tenant, "name": file.name, "groups": groups, **more})
    else:
        stages = " | ".join(" > ".join(group) for group in groups)
        click.echo(printable(f"{path}: ok: {loaded.file.tenant}/{loaded.file.name}: {stages}"))
        if offered:
            click.echo(f"capabilities: {' '.join(offered['capabilities'])}")
        for row in certificates:
            click.echo(f"certificate {expiry.show(row)}")
