"""The key becomes a secret, and the primitives are compiled from Zig's standard library."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import click

from edgectl._internal import places
from edgectl._internal.build import toolchain
from edgectl._internal.build.chain import Chain
from edgectl._internal.build.compilers import table
from edgectl._internal.build.stages import Stage
from edgectl._internal.build.targets import X86_64, Target
from edgectl._internal.credentials import device_keys
from edgectl._internal.errors import Mistake, printable
from edgectl._internal.places import LIBS


def _local_key(chain: Chain) -> Path:
    path = places.state().with_name("keys") / chain.file.tenant / f"{chain.file.name}.key"
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        device_keys.make(path)
        click.echo(
            printable(f"note: `caplets` has no `key`, so it got a new one: {path}"), err=True
        )
    return path


def prepare(stage: Stage, chain: Chain) -> None:
    if not any(len(group) == 1 and group[0] is stage for group in chain.groups):
        fix = "Give it a `group` that its neighbours do not have, such as `group: guard`."
        raise Mistake("`caplets` must be in a group of its own", where=stage.where, fix=fix)
    if next(it for it in chain.stages if it.is_built_in("caplets")) is not stage:
        raise Mistake("a chain can have only one `caplets`", where=stage.where, fix="Remove it.")
    if "key" in stage.secrets:
        return
    if chain.for_deploy and "key" not in stage.settings:
        fix = "Make one with `edgectl cap key FILE`, and add `with: {key: FILE}`."
        raise stage.mistake("key", "to be deployed, `caplets` needs a `key`", fix)
    path = stage.path("key") if "key" in stage.settings else _local_key(chain)
    device_keys.read(path)
    name = stage.secrets["key"] = f"{chain.file.name[:55]}.caplets"
    stage.secret_files[name] = path


def flags(stage: Stage) -> list[str]:
    has_x25519 = stage.settings["forward_secrecy"] != "off"
    return [*toolchain.RUNTIME_FLAGS, *["-DWITH_X25519"] * has_x25519]


def primitives(target: Target) -> list[Callable[[], Path]]:
    source, faster = LIBS / "stages/caplets/crypto.zig", ("+avx2+bmi2", "+avx2+bmi2+sha")
    cpus = [target.cpu + it for it in ("", *faster * (target == X86_64))]
    return [partial(table.compile_own, replace(target, cpu=cpu), source) for cpu in cpus]


def jobs(_: Stage, target: Target) -> list[Callable[[], Path]]:
    return primitives(target)
