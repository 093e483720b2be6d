"""Compiles lwIP with options made from the stage's settings."""

import functools
from collections.abc import Callable
from pathlib import Path

from edgectl._internal.build import cache, templates
from edgectl._internal.build.compilers import table
from edgectl._internal.build.stages import Stage
from edgectl._internal.build.targets import Target
from edgectl._internal.places import LIBS, VENDOR

_SOURCES = ("def", "mem", "memp", "pbuf", "tcp", "tcp_in", "tcp_out")


def options(window: int, send_buffer: int) -> list[str]:
    """The flags for C that includes lwIP."""
    text = templates.render(
        "lwipopts.h.j2",
        window=window,
        scale=max(0, window.bit_length() - 16),
        send_buffer=send_buffer,
        segments=min(send_buffer // 128, 65_000),
    )
    return [
        *cache.header_flags("lwipopts.h", text),
        f"-I{LIBS}/stages/tcp",
        f"-isystem{VENDOR}/lwip/include",
    ]


def flags(stage: Stage) -> list[str]:
    return options(int(stage.settings["window"]), int(stage.settings["send_buffer"]))


def jobs(stage: Stage, target: Target) -> list[Callable[[], Path]]:
    sources = (VENDOR / f"lwip/core/{name}.c" for name in _SOURCES)
    return [functools.partial(table.compile_own, target, it, flags(stage)) for it in sources]
