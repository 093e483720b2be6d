"""Refuses a Rust stage that needs an operating system, and names the code that needs it.

The guest's C library answers such calls with errors, so the stage would link, and then fail for its
first client. A trial link finds the calls that the handlers can reach, and says from where.
"""

import os
import re
from pathlib import Path

from edgectl._internal.build import toolchain
from edgectl._internal.build.compilers import c
from edgectl._internal.build.rust import backtraces
from edgectl._internal.build.targets import Target
from edgectl._internal.errors import Mistake

_SOCKETS = (
    "opens a socket",
    "To reach a server, list it under `backends` and call `fwp::Connection::to_backend`.",
)
_PROCESSES = ("starts a process", "Use a crate that does the work itself.")
# What a call of each C function shows that the code does, and what to do instead. The first that
# is reached is reported: starting a process opens a socket too.
_REFUSED = {
    "fork": _PROCESSES,
    "posix_spawnp": _PROCESSES,
    "socket": _SOCKETS,
    "socketpair": _SOCKETS,
    "getaddrinfo": _SOCKETS,
    "epoll_create1": ("waits for events", "The stage's handlers take the place of an event loop."),
    "pthread_create": ("starts a thread", "Do the work in the handler, or later in `on_timer`."),
}
_STANDARD_CRATES = ("std", "core", "alloc")


def check(target: Target, archive: Path, crates: set[str], manifest: Path) -> None:
    """`crates` are the names of the crates in the archive, apart from the standard ones."""
    refused = dict(_REFUSED)
    if "rayon_core" in crates:  # which tries to start threads, and works without them
        del refused["pthread_create"]
    stand_ins = "".join(f'void refused_{it}(void) __asm__("{it}");\n' for it in _REFUSED)
    stand_ins += "".join(f"void refused_{it}(void) {{}}\n" for it in _REFUSED)
    report = toolchain.zig(
        *("ld.lld", "-static", "--gc-sections", "--strip-all", "--unresolved-symbols=ignore-all"),
        "--entry=fwp_stage_on_init",  # which refers to all the handlers, as a `dyn Stage`
        *(f"--why-live={name}" for name in refused),
        *(c.compile_text(target, stand_ins), archive, "-o", os.devnull),
    ).stdout.decode(errors="replace")

    # The report has a paragraph for each function that is reached: its name, and then its callers.
    paths = [re.findall(r"(?m):\((.*)\)", it) for it in report.split("live symbol: ")[1:]]
    callers_of = {path[0]: path[1:] for path in paths}
    for name, (action, advice) in refused.items():
        if name in callers_of:
            raise Mistake(
                f"the stage needs an operating system: {_culprit(callers_of[name])} {action}",
                where=str(manifest),
                fix=f"A stage has no threads, sockets or processes. {advice}\n"
                "If a crate does this, turn off the feature that needs it, or use another crate.",
            )


def _culprit(callers: list[str]) -> str:
    """The nearest caller that is not a part of the standard library."""
    for caller in callers:
        crate = re.match(r"[<&]*(\w+)::", caller)
        if crate and crate[1] not in _STANDARD_CRATES:
            return f"`{backtraces.without_type_arguments(caller)}`"
    return "it"
