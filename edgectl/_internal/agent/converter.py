"""Runs key_archives.py in a child process, which this module also is the program of.

A tenant's tar file, or a store that its program wrote, may be made to take any amount of memory and
time. The child has limits on both, and does not hold up the agent's event loop.
"""

import asyncio
import errno
import os
import resource
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from edgectl._internal import key_archives
from edgectl._internal.agent.problems import DiskError, Problem, TooLarge
from edgectl._internal.errors import Mistake

_LIMITS = {
    resource.RLIMIT_AS: 1 << 30,
    resource.RLIMIT_CPU: 300,
    resource.RLIMIT_FSIZE: key_archives.MAX_ARCHIVE,
    resource.RLIMIT_CORE: 0,
}
# The child's exit statuses. Any other failure is the work of a limit.
_REFUSED = 3
_DISK_ERROR = 4

_host_turns = asyncio.Semaphore(2)
_tenant_turns = defaultdict[str, asyncio.Lock](asyncio.Lock)


async def _run(tenant: str, *arguments: object) -> None:
    async with _tenant_turns[tenant], _host_turns:
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-Pm", __name__, *map(str, arguments)),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
        )
        try:
            said = (await child.communicate())[0].decode(errors="replace").strip()
        finally:
            with suppress(ProcessLookupError):
                child.kill()
    if child.returncode == _REFUSED:
        raise Problem(said)
    if child.returncode == _DISK_ERROR:
        raise DiskError(f"cannot store the data: {said}\nNothing was changed.")
    if child.returncode:
        cause = "converting the data takes over 1 GiB of memory, 4 GiB of disk or 5 minutes"
        raise TooLarge(f"{cause}\nA backup of the chain has no such limit.")


async def write(tenant: str, entries: Path, archive: Path) -> None:
    """As `key_archives.write`, but raises Problem."""
    await _run(tenant, entries, archive)


async def read(tenant: str, archive: Path, entries: Path, layout: key_archives.Layout) -> None:
    """As `key_archives.read`, but raises Problem."""
    await _run(tenant, entries, archive, layout.limit, int(layout.has_program))


def _main(entries: str, archive: str, *layout: str) -> int:
    os.nice(10)
    for kind, limit in _LIMITS.items():
        with suppress(ValueError):  # a lower limit is in force
            resource.setrlimit(kind, (limit, limit))
    try:
        if layout:
            limit, has_program = map(int, layout)
            wanted = key_archives.Layout(limit, bool(has_program))
            key_archives.read(Path(archive), Path(entries), wanted)
        else:
            key_archives.write(Path(entries), Path(archive))
    except Mistake as mistake:
        print(mistake.message.removeprefix("error: "))
        return _REFUSED
    except MemoryError:
        return 1
    except OSError as error:
        print(error.strerror)
        return 1 if error.errno == errno.EFBIG else _DISK_ERROR
    return 0


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
