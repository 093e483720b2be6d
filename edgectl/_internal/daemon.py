"""Finds the daemon `edged`, builds its command lines, and runs its one-off subcommands."""

import functools
import importlib.metadata
import json
import os
import subprocess
from pathlib import Path
from typing import Any

from edgectl._internal import syscalls
from edgectl._internal.errors import Mistake

MAX_WORKERS = 256  # the most that `edged run --workers` takes


@functools.cache
def program() -> Path:
    """The `edged` that was installed with this package, whatever PATH says."""
    for file in importlib.metadata.files("edgectl") or []:
        if file.name == "edged" and Path(file.locate()).is_file():
            return Path(file.locate()).resolve()
    raise Mistake("the daemon `edged` is missing", fix="Install edgectl again with pip.")


def output(*arguments: str | Path) -> bytes:
    """Runs `edged` to its end, and returns its standard output. A failure is a Mistake.

    The child inherits the files that `descriptor` makes.
    """
    done = subprocess.run(
        [program(), *arguments], capture_output=True, stdin=subprocess.DEVNULL, close_fds=False
    )
    if done.returncode:
        message = done.stderr.decode(errors="replace").strip().removeprefix("error: ")
        raise Mistake(message or f"edged ended with status {done.returncode}")
    return done.stdout


def ask(*arguments: str | Path) -> Any:
    """Runs a subcommand of `edged` that prints JSON, and returns the parsed value."""
    return json.loads(output(*arguments))


def descriptor(value: object) -> int:
    """Writes `value` as JSON to a memory file. Returns a descriptor for `edged` to inherit."""
    memory_file = syscalls.memfd_create("edgectl", inheritable=True)
    os.pwrite(memory_file, json.dumps(value).encode(), 0)
    return memory_file


def options(values: dict[str, Any]) -> list[str]:
    """Turns `{"a_b": 1}` into `["--a-b=1"]`, leaving out each value that is None."""
    return [
        f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value is not None
    ]


def _listen_word(entry: dict[str, Any]) -> str:
    """A manifest's `listen` entry as chain.yaml writes it, such as `udp/7000` or `icmp`."""
    port = entry.get("port")
    return f"{entry['protocol']}/{port}" if port else str(entry["protocol"])


def listen_entry(word: str) -> dict[str, Any]:
    """The inverse of `_listen_word`."""
    protocol, _, port = word.partition("/")
    return {"protocol": protocol, "port": int(port)} if port else {"protocol": protocol}


def describe(bundle: Path) -> dict[str, Any]:
    """Verifies a bundle, and returns its manifest merged with what `edged inspect` derives.

    `listen` and `isolation` are in chain.yaml's words, `secrets` names those of all stages, and
    each group has its `image_size`.
    """
    derived = ask("inspect", "--", bundle)
    manifest: dict[str, Any] = derived.pop("manifest")
    for group, size in zip(manifest["groups"], derived.pop("image_sizes"), strict=True):
        group["image_size"] = size
    listen = [_listen_word(entry) for entry in manifest["listen"]]
    isolation = manifest["isolation"] or "auto"
    stages = (stage for group in manifest["groups"] for stage in group["stages"])
    manifest["secrets"] = sorted({name for stage in stages for name in stage["secrets"].values()})
    return {**manifest, **derived, "listen": listen, "isolation": isolation}
