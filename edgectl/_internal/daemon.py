"""Runs `edged` for one-off jobs."""

import functools
import importlib.metadata
import json
import os
import subprocess
from pathlib import Path
from typing import Any

from edgectl._internal import syscalls
from edgectl._internal.errors import Mistake


@functools.cache
def program() -> Path:
    """The `edged` that was installed with this package, whatever PATH says."""
    for file in importlib.metadata.files("edgectl") or []:
        if file.name == "edged" and Path(file.locate()).is_file():
            return Path(file.locate()).resolve()
    raise Mistake("the daemon `edged` is missing", fix="Install edgectl again with pip.")


def output(*arguments: str | Path) -> bytes:
    done = subprocess.run(
        [program(), *arguments], capture_output=True, stdin=subprocess.DEVNULL, close_fds=False
    )
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().removeprefix("error: ")
        raise Mistake(said or f"edged ended with status {done.returncode}")
    return done.stdout


def ask(*arguments: str | Path) -> Any:
    return json.loads(output(*arguments))


def descriptor(value: object) -> int:
    """A file of JSON in memory, for `edged` to inherit."""
    made = syscalls.memfd_create("edgectl", inheritable=True)
    os.pwrite(made, json.dumps(value).encode(), 0)
    return made


def options(values: dict[str, Any]) -> list[str]:
    return [f"--{name.replace('_', '-')}={it}" for name, it in values.items() if it is not None]


def describe(bundle: Path) -> dict[str, Any]:
    """Verifies a bundle. Returns its manifest, with what follows from that."""
    answer = ask("inspect", "--", bundle)
    manifest: dict[str, Any] = answer.pop("manifest")
    for group, size in zip(manifest["groups"], answer.pop("image_sizes"), strict=True):
        group["image_size"] = size
    listen = [
        "/".join(map(str, filter(None, (x["protocol"], x.get("port"))))) for x in manifest["listen"]
    ]
    isolation = manifest["isolation"] or "auto"
    stages = (stage for group in manifest["groups"] for stage in group["stages"])
    manifest["secrets"] = sorted({name for stage in stages for name in stage["secrets"].values()})
    return {**manifest, **answer, "listen": listen, "isolation": isolation}
