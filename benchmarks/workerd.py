"""Installs and starts workerd, the runtime of Cloudflare's Durable Objects, as a peer."""

import functools
import shutil
from contextlib import AbstractContextManager
from pathlib import Path

from rig import HERE, ROOT, SERVICE, Rig, output

SOURCES = HERE / "peers/workerd"
INSTALLED = ROOT / "target/workerd"


@functools.cache
def _program() -> Path:
    """Installs the version that package-lock.json pins, and returns its native executable."""
    shutil.copytree(SOURCES, INSTALLED, dirs_exist_ok=True)
    options = ["--prefer-offline", "--ignore-scripts", "--no-audit", "--no-fund"]
    output("npm", "ci", f"--prefix={INSTALLED}", *options)
    return next(INSTALLED.glob("node_modules/@cloudflare/workerd-linux-*/bin/workerd"))


def serve(rig: Rig, port: int, disk: Path | None = None) -> AbstractContextManager[None]:
    """Serves a counter for each key: in memory, or stored in the folder `disk`."""
    config = ["stored", f"--directory-path=disk={disk}"] if disk else ["keyed"]
    socket = f"--socket-addr=http={SERVICE}:{port}"
    return rig.peer_servers([_program(), "serve", SOURCES / "config.capnp", *config, socket])
