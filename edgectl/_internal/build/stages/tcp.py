"""The build's part of the `tcp` stage: compiles lwIP with options from the stage's settings."""

import functools

from edgectl._internal.build import cache, templates
from edgectl._internal.build.compilers import table
from edgectl._internal.build.compilers.interface import Job
from edgectl._internal.build.stages import Stage
from edgectl._internal.build.targets import Target
from edgectl._internal.places import LIBS, VENDOR

_SOURCES = ("def", "mem", "memp", "pbuf", "tcp", "tcp_in", "tcp_out")  # in lwip/core


def options(window: int, send_buffer: int) -> list[str]:
    """Generates lwipopts.h for these sizes in bytes, and returns the flags for C that uses lwIP."""
    text = templates.render_cached(
        "lwipopts.h.j2",
        window=window,
        scale=max(0, window.bit_length() - 16),  # TCP's window field has 16 bits
        send_buffer=send_buffer,
        segments=min(send_buffer // 128, 65_000),  # lwIP counts them in 16 bits
    )
    return [
        *cache.header_flags("lwipopts.h", text),
        f"-I{LIBS}/stages/tcp",
        f"-isystem{VENDOR}/lwip/include",
    ]


def flags(stage: Stage) -> list[str]:
    return options(int(stage.settings["window"]), int(stage.settings["send_buffer"]))


def jobs(stage: Stage, target: Target) -> list[Job]:
    sources = (VENDOR / f"lwip/core/{name}.c" for name in _SOURCES)
    return [functools.partial(table.compile_own, target, path, flags(stage)) for path in sources]
