"""Lays a chain out in a board's flash and RAM.

Flash has the kernel, its table of groups, their settings, and then each group. RAM has the kernel,
each group, and then the parked clients.
"""

import functools
import itertools
import re
import struct
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from edgectl._internal.boards import config, mpu
from edgectl._internal.boards.board import Board, Memory
from edgectl._internal.boards.image import Image, link
from edgectl._internal.build import cache, link_errors, linking, objects, toolchain
from edgectl._internal.build.abi import ABI
from edgectl._internal.build.chain import MAX_SETTINGS, Chain
from edgectl._internal.build.compilers import c, table
from edgectl._internal.build.compilers.interface import TenantSource
from edgectl._internal.build.objects import Objects
from edgectl._internal.build.stages import Stage
from edgectl._internal.build.toolchain import ToolError
from edgectl._internal.config import units
from edgectl._internal.credentials import device_keys
from edgectl._internal.errors import Mistake
from edgectl._internal.places import LIBS, MCU_PORT

KERNEL_STACK = 1024
DEFAULT_HEAP = "8KiB"
_CONTROL = 128  # sizeof(struct abi_control)
_GROUP = struct.Struct("<30I")  # struct group
_FLAGS = [*toolchain.RUNTIME_FLAGS, f"-I{MCU_PORT}", f"-I{LIBS}/stages"]


@dataclass
class Part:
    name: str
    flash: int
    ram: int
    image: Image | None = None
    in_ram: dict[str, int] = field(default_factory=dict)  # what is not a symbol


@dataclass(frozen=True)
class Firmware:
    content: bytes  # for the start of flash
    ram: int
    parts: list[Part]


def kernel_flags(chain: Chain, board: Board, key: bytes) -> list[str]:
    header = cache.header_flags("config.h", config.header(chain, board, key))
    return [*_FLAGS, *board.target.lto_flags, *header]


def _kernel(
    pool: ThreadPoolExecutor, chain: Chain, board: Board, key: bytes, libraries: list[Path]
) -> Image:
    other_link = "serial.c" if board.link == "ethernet" else "ethernet.c"
    sources = [it for it in sorted(MCU_PORT.glob("kernel/*.c")) if it.name != other_link]
    own = functools.partial(table.compile_own, board.target, flags=kernel_flags(chain, board, key))
    ram = board.facts.ram.start + KERNEL_STACK

    def of_board(source: Path) -> Path:
        return table.compile_tenant(
            board.target, TenantSource(board.folder, source.name, _FLAGS)
        ).objects[0]

    try:
        files = [*pool.map(own, sources), *pool.map(of_board, sorted(board.folder.glob("*.c")))]
        symbols: dict[str, int | str] = {"stack_top": ram, "groups": "flash_end"}
        return link(
            files,
            lambda _: [*files, *libraries],
            "cpu_reset",
            board.facts.flash.start,
            ram,
            symbols,
        )
    except ToolError as error:
        raise Mistake("the board does not build", where=str(board.folder), fix=str(error)) from None


def _settings(group: list[Stage], secrets: Mapping[str, str]) -> bytes:
    """As abi.h has them."""
    packed = b"".join(
        bytes([number]) + f"{name}\0{value}\0".encode()
        for number, stage in enumerate(group)
        for name, value in (
            stage.settings | {n: secrets[it] for n, it in stage.secrets.items()}
        ).items()
    )
    if len(packed) > MAX_SETTINGS:
        cause = f"the settings and secrets of group `{group[0].group}` are larger than 64 KiB"
        raise Mistake(cause, where=group[0].where)
    return packed


class _Group:
    """Linked once to be measured, and again in its place."""

    def __init__(
        self, chain: Chain, index: int, parts: Objects, secrets: Mapping[str, str]
    ) -> None:
        self.stages, self.stack = chain.groups[index], mpu.align(chain.file.board.stack, 64)
        settings = _settings(self.stages, secrets)
        self.first_stage = sum(map(len, chain.groups[:index]))
        whole = parts.target.lto_flags
        more = [
            table.compile_own(parts.target, MCU_PORT / "group.c", [*_FLAGS, *whole]),
            c.compile_text(parts.target, linking.glue(chain, index), whole),
        ]
        self._parts = parts
        self._key = parts.stages, more
        self._inputs = lambda folder: [*linking.inputs(self.stages, parts, folder), *more]
        longest = max(ABI["BOARD_MTU"], ABI["INIT_SIZE"] + len(settings))
        self.state = self.stack + _CONTROL + mpu.align(ABI["HEADER_SIZE"] + longest, 64)
        self.trial = self._link(0, 1 << 29)
        wanted = (
            it.declaration.get("board_memory", it.declaration.get("memory")) for it in self.stages
        )
        heap = max(units.size_bytes(it or DEFAULT_HEAP) for it in wanted)
        heap = heap if chain.file.memory is None else chain.file.memory
        self.heap = heap if "malloc" in self.trial.symbols else 0
        self.init = struct.pack("<II", self.heap, 0) + settings

    def _link(self, flash: int, ram: int) -> Image:
        control = ram + self.stack
        symbols: dict[str, int | str] = {"rt_control": control, "rt_inbox": control + _CONTROL}
        symbols["rt_heap"] = "bss_end"
        with link_errors.blaming(self.stages, self._parts):
            return link(self._key, self._inputs, "platform_entry", flash, ram + self.state, symbols)

    def place(self, flash: int, ram: int) -> None:
        self.flash = mpu.place(flash, len(self.trial.code + self.trial.globals))
        self.ram = mpu.place(
            ram, self.state + self.trial.globals_size + len(self.init) + 16 + self.heap
        )
        self.state_size = self.ram[-1].end - self.ram[0].start - self.state

    def finish(self, init: int, parked: int) -> tuple[Image, bytes]:
        """Also gives its row of the kernel's table."""
        flash, ram = self.flash[0].start, self.ram[0].start
        image = self._link(flash, ram)
        if (
            image.at("flash_end") > self.flash[-1].end
            or image.globals_size > self.trial.globals_size
        ):
            cause = "on a board, nothing can be aligned to more than 64 bytes"
            raise Mistake(cause, where=self.stages[0].where)
        return image, _GROUP.pack(
            *mpu.table(self.flash, self.ram),
            *(flash, self.flash[-1].end, ram, self.ram[-1].end),
            *(image.at("platform_entry"), self.first_stage, len(self.stages)),
            *(ram + self.stack, ram + self.state, parked),
            *(image.at("data_in_flash"), init, len(image.globals), len(self.init)),
        )

    def part(self, flash: int, ram: int) -> Part:
        """From where the one before it ends."""
        name = f"{self.stages[0].group} ({' > '.join(it.name for it in self.stages)})"
        in_ram = {"its stack (`board.stack`)": self.stack, "its heap (`memory`)": self.heap}
        return Part(name, self.flash[-1].end - flash, self.ram[-1].end - ram, self.trial, in_ram)


def _check_fit(board: Board, parts: list[Part], memory: Memory, in_ram: bool) -> None:
    needed = sum(part.ram if in_ram else part.flash for part in parts)
    if needed <= memory.size:
        return
    sizes = [
        (size, re.sub(r"^stage\d+\.", "", name), part.name)
        for part in parts
        for name, size in (
            (part.image.sizes(in_ram) if part.image else {}) | (part.in_ram if in_ram else {})
        ).items()
    ]
    rows = (f"  {units.show_size(it[0]):>10}  {it[2]}: {it[1]}" for it in sorted(sizes)[:-7:-1])
    cause = (
        f"the chain needs {units.show_size(needed)} of {'RAM' if in_ram else 'flash'}, "
        f"and {board.name} has {units.show_size(memory.size)}"
    )
    raise Mistake(cause, fix="\n".join(["The largest parts:", *rows]))


def build(chain: Chain, board: Board, secrets: Mapping[str, str]) -> Firmware:
    """No secret gets into the cache."""
    config.check(chain)
    key, guard = b"", config.guard(chain)
    if guard >= 0:
        name = chain.groups[guard][0].secrets["key"]
        key = device_keys.of_text(secrets[name], f"secret {name}")
    with objects.thread_pool() as pool:
        compiled = objects.compile_groups(pool, chain, board.target)
        kernel = _kernel(pool, chain, board, key, compiled[0].libraries)
        groups = list(
            pool.map(
                lambda index, parts: _Group(chain, index, parts, secrets),
                itertools.count(),
                compiled,
            )
        )

    start, init = board.facts.flash.start, kernel.at("flash_end") + _GROUP.size * len(groups)
    flash, ram = init + sum(len(it.init) for it in groups), kernel.at("bss_end")
    parts = [Part("kernel", flash - start, ram - board.facts.ram.start, kernel)]
    for group in groups:
        group.place(flash, ram)
        parts.append(group.part(flash, ram))
        flash, ram = group.flash[-1].end, group.ram[-1].end
    if others := config.clients(chain) - 1:
        size = others * sum(it.state_size for it in groups)
        copies = {"copies of the globals and heaps (`max_clients`)": size}
        parts.append(Part(f"{others} more clients", 0, size, None, copies))
    _check_fit(board, parts, board.facts.flash, in_ram=False)
    _check_fit(board, parts, board.facts.ram, in_ram=True)

    rows, images = b"", []
    for group, part in zip(groups, parts[1:], strict=False):
        part.image, row = group.finish(init, ram)
        rows, init, ram = rows + row, init + len(group.init), ram + others * group.state_size
        images.append((group.flash[0].start, part.image.code + part.image.globals))
    content = kernel.code + kernel.globals + rows + b"".join(it.init for it in groups)
    for address, image in [*images, (flash, b"")]:
        content = content.ljust(address - start, b"\xff") + image
    return Firmware(content, sum(it.ram for it in parts), parts)
