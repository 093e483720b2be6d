"""Builds a chain's firmware, and lays it out in a board's flash and RAM.

Flash has the kernel, its table of groups, each group's init message, and then each group's image.
RAM has the kernel, each group, and then the parked clients.

A group's RAM is its stack, its control block, its inbox, and then its state: globals, settings and
heap. One client's state is there at a time, and each other client has a parked copy.
"""

import functools
import re
import struct
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from edgectl._internal.abi import ABI
from edgectl._internal.boards import config, mpu
from edgectl._internal.boards.board import Board
from edgectl._internal.boards.image import Image, link
from edgectl._internal.build import cache, link_errors, linking, objects, toolchain
from edgectl._internal.build.chain import Chain
from edgectl._internal.build.compilers import c, table
from edgectl._internal.build.compilers.interface import TenantSource
from edgectl._internal.build.objects import Objects
from edgectl._internal.build.stages import Stage
from edgectl._internal.build.toolchain import ToolError
from edgectl._internal.config import fields, units
from edgectl._internal.credentials import device_keys
from edgectl._internal.errors import Mistake
from edgectl._internal.places import LIBS, MCU_PORT

KERNEL_STACK = 1024
DEFAULT_HEAP = "8KiB"
_ALIGNMENT = 64  # of the parts of a group's RAM
_TRIAL_RAM = 1 << 29  # where the Cortex-M memory map has SRAM. Flash is at 0.
_ERASED_FLASH = b"\xff"
_LARGEST_SHOWN = 6  # parts listed when a chain does not fit
_TABLE_ROW = struct.Struct("<30I")  # the kernel's `struct group`
_INIT = struct.Struct("<II")  # struct abi_init: the heap's size, and the stages to skip
_FLAGS = [*toolchain.RUNTIME_FLAGS, f"-I{MCU_PORT}", f"-I{LIBS}/stages"]


@dataclass
class Part:
    """What the kernel, a group or the parked clients take, for reports. Sizes are in bytes."""

    name: str
    flash: int
    ram: int
    image: Image | None = None
    other_ram: dict[str, int] = field(default_factory=dict)  # uses of RAM that have no symbol


@dataclass(frozen=True)
class Firmware:
    content: bytes  # for the start of flash
    ram: int  # bytes used
    parts: list[Part]


def kernel_flags(chain: Chain, board: Board, key: bytes) -> list[str]:
    header = cache.header_flags("config.h", config.header(chain, board, key))
    return [*_FLAGS, *board.target.lto_flags, *header]


def _kernel(
    threads: ThreadPoolExecutor, chain: Chain, board: Board, key: bytes, libraries: list[Path]
) -> Image:
    """Compiles and links the kernel, with the board's own C files and one link's driver."""
    unused_driver = "serial.c" if board.link == "ethernet" else "ethernet.c"
    sources = [path for path in sorted(MCU_PORT.glob("kernel/*.c")) if path.name != unused_driver]
    compile_kernel_file = functools.partial(
        table.compile_own, board.target, flags=kernel_flags(chain, board, key)
    )
    stack_top = board.facts.ram.start + KERNEL_STACK

    def compile_board_file(source: Path) -> Path:
        tenant_source = TenantSource(board.folder, source.name, _FLAGS)
        return table.compile_tenant(board.target, tenant_source).objects[0]

    try:
        files = [
            *threads.map(compile_kernel_file, sources),
            *threads.map(compile_board_file, sorted(board.folder.glob("*.c"))),
        ]
        return link(
            key=files,
            inputs=lambda _: [*files, *libraries],
            entry="cpu_reset",
            flash=board.facts.flash.start,
            state=stack_top,
            symbols={"stack_top": stack_top, "groups": "flash_end"},
        )
    except ToolError as error:
        raise Mistake("the board does not build", where=str(board.folder), fix=str(error)) from None


def _settings(group: list[Stage], secrets: Mapping[str, str]) -> bytes:
    """Packs a group's settings and secrets as abi.h says: a stage's index, a name and a value."""
    entries = []
    for index, stage in enumerate(group):
        secret_values = {setting: secrets[name] for setting, name in stage.secrets.items()}
        for name, value in (stage.settings | secret_values).items():
            entries.append(bytes([index]) + f"{name}\0{value}\0".encode())
    packed = b"".join(entries)
    if len(packed) > fields.MAX_SETTINGS:
        limit = units.show_size(fields.MAX_SETTINGS)
        cause = f"the settings and secrets of group `{group[0].group}` are larger than {limit}"
        raise Mistake(cause, where=group[0].where)
    return packed


def _heap_size(chain: Chain, stages: list[Stage]) -> int:
    """The chain's `memory`, or else the most that a stage of the group declares for a board."""
    if chain.file.memory is not None:
        return chain.file.memory
    declared = (
        stage.declaration.get("board_memory", stage.declaration.get("memory")) for stage in stages
    )
    return max(units.size_bytes(size or DEFAULT_HEAP) for size in declared)


class _Group:
    """One group of the firmware, which is linked twice.

    The constructor links it at trial addresses to measure it. `place` then chooses addresses that
    the MPU can protect, and `link_in_place` links it there.
    """

    def __init__(
        self, chain: Chain, index: int, compiled: Objects, secrets: Mapping[str, str]
    ) -> None:
        self.stages = chain.groups[index]
        self._first_stage = sum(map(len, chain.groups[:index]))
        settings = _settings(self.stages, secrets)
        target = compiled.target
        self._compiled = compiled
        self._glue = [
            table.compile_own(target, MCU_PORT / "group.c", [*_FLAGS, *target.lto_flags]),
            c.compile_text(target, linking.glue(chain, index, compiled), target.lto_flags),
        ]
        # The inbox holds one message: a packet, or the init message.
        longest_message = max(ABI["BOARD_MTU"], ABI["INIT_SIZE"] + len(settings))
        inbox_size = mpu.align(ABI["HEADER_SIZE"] + longest_message, _ALIGNMENT)
        self._stack_size = mpu.align(chain.file.board.stack, _ALIGNMENT)
        self._state_offset = self._stack_size + ABI["CONTROL_SIZE"] + inbox_size
        self._trial = self._link(flash=0, ram=_TRIAL_RAM)
        self._heap_size = _heap_size(chain, self.stages) if "malloc" in self._trial.symbols else 0
        self.init_message = _INIT.pack(self._heap_size, 0) + settings

    def _link(self, flash: int, ram: int) -> Image:
        def inputs(folder: Path) -> list[str | Path]:
            return [*linking.inputs(self.stages, self._compiled, folder), *self._glue]

        control = ram + self._stack_size
        with link_errors.blaming(self.stages, self._compiled):
            return link(
                key=(self._compiled.stages, self._glue),
                inputs=inputs,
                entry="platform_entry",
                flash=flash,
                state=ram + self._state_offset,
                symbols={
                    "rt_control": control,
                    "rt_inbox": control + ABI["CONTROL_SIZE"],
                    "rt_heap": "bss_end",
                },
                stages=len(self.stages),
            )

    def place(self, free_flash: int, free_ram: int) -> Part:
        """Takes flash and RAM at or above these addresses. The result counts the padding too."""
        state = (
            self._trial.globals_size + len(self.init_message) + ABI["HEAP_SLACK"] + self._heap_size
        )
        flash_regions = mpu.place(free_flash, len(self._trial.code + self._trial.globals))
        ram_regions = mpu.place(free_ram, self._state_offset + state)
        self._mpu_table = mpu.table(flash_regions, ram_regions)
        self.flash = range(flash_regions[0].start, flash_regions[-1].end)
        self.ram = range(ram_regions[0].start, ram_regions[-1].end)
        self.state_size = len(self.ram) - self._state_offset
        return Part(
            name=f"{self.stages[0].group} ({' > '.join(stage.name for stage in self.stages)})",
            flash=self.flash.stop - free_flash,
            ram=self.ram.stop - free_ram,
            image=self._trial,
            other_ram={
                "its stack (`board.stack`)": self._stack_size,
                "its heap (`memory`)": self._heap_size,
            },
        )

    def link_in_place(self) -> Image:
        image = self._link(self.flash.start, self.ram.start)
        # Only padding for a larger alignment can make the image larger than it was in the trial.
        if (
            image.address_of("flash_end") > self.flash.stop
            or image.globals_size > self._trial.globals_size
        ):
            cause = "on a board, nothing can be aligned to more than 64 bytes"
            raise Mistake(cause, where=self.stages[0].where)
        return image

    def table_row(self, image: Image, init_address: int, parked_address: int) -> bytes:
        """The group's `struct group`. Each comment is the name of a field."""
        return _TABLE_ROW.pack(
            *self._mpu_table,  # regions
            self.flash.start,  # flash
            self.flash.stop,  # flash_end
            self.ram.start,  # ram
            self.ram.stop,  # ram_end
            image.address_of("platform_entry"),  # entry
            self._first_stage,  # first_stage
            len(self.stages),  # stages
            self.ram.start + self._stack_size,  # control
            self.ram.start + self._state_offset,  # state
            parked_address,  # parked
            image.address_of("data_in_flash"),  # globals
            init_address,  # init
            len(image.globals),  # globals_len
            len(self.init_message),  # init_len
        )


class _Use(NamedTuple):
    """A symbol, or another use of memory. These sort by size."""

    size: int
    name: str
    part: str


def _check_fit(board: Board, parts: list[Part], memory: Literal["flash", "RAM"]) -> None:
    """Raises a Mistake that lists the largest uses, if the parts overflow this memory."""
    in_ram = memory == "RAM"
    available = board.facts.ram.size if in_ram else board.facts.flash.size
    needed = sum(part.ram if in_ram else part.flash for part in parts)
    if needed <= available:
        return
    uses = []
    for part in parts:
        sizes = part.image.symbol_sizes(in_ram=in_ram) if part.image else {}
        if in_ram:
            sizes |= part.other_ram
        for name, size in sizes.items():
            # The build gives each stage's symbols a prefix, which the user has never seen.
            uses.append(_Use(size, re.sub(r"^stage\d+\.", "", name), part.name))
    largest = sorted(uses, reverse=True)[:_LARGEST_SHOWN]
    rows = (f"  {units.show_size(use.size):>10}  {use.part}: {use.name}" for use in largest)
    cause = (
        f"the chain needs {units.show_size(needed)} of {memory}, "
        f"and {board.name} has {units.show_size(available)}"
    )
    raise Mistake(cause, fix="\n".join(["The largest parts:", *rows]))


def _device_key(chain: Chain, secrets: Mapping[str, str]) -> bytes:
    """The key of the chain's `caplets` stage. Empty if there is no such stage."""
    index = config.caplets_group(chain)
    if index is None:
        return b""
    name = chain.groups[index][0].secrets["key"]
    return device_keys.of_text(secrets[name], f"secret {name}")


def build(chain: Chain, board: Board, secrets: Mapping[str, str]) -> Firmware:
    """Builds the firmware. Secrets are added after linking, so none gets into the build cache."""
    config.check(chain)
    key = _device_key(chain, secrets)
    with objects.thread_pool() as threads:
        compiled = objects.compile_groups(threads, chain, board.target)
        kernel = _kernel(threads, chain, board, key, compiled[0].libraries)

        def make_group(index: int) -> _Group:
            return _Group(chain, index, compiled[index], secrets)

        groups = list(threads.map(make_group, range(len(compiled))))

    # Choose every address, and see that it all fits.
    flash_start = board.facts.flash.start
    init_address = kernel.address_of("flash_end") + _TABLE_ROW.size * len(groups)
    init_messages = b"".join(group.init_message for group in groups)
    free_flash = init_address + len(init_messages)
    free_ram = kernel.address_of("bss_end")
    kernel_part = Part("kernel", free_flash - flash_start, free_ram - board.facts.ram.start, kernel)
    group_parts = []
    for group in groups:
        group_parts.append(group.place(free_flash, free_ram))
        free_flash, free_ram = group.flash.stop, group.ram.stop
    parts = [kernel_part, *group_parts]
    parked_clients = config.clients(chain) - 1
    if parked_clients:
        size = parked_clients * sum(group.state_size for group in groups)
        copies = {"copies of the globals and heaps (`max_clients`)": size}
        parts.append(Part(f"{parked_clients} more clients", flash=0, ram=size, other_ram=copies))
    _check_fit(board, parts, "flash")
    _check_fit(board, parts, "RAM")

    # Link each group at its addresses, and describe it in the kernel's table.
    group_table = b""
    images = []
    parked_address = free_ram
    for group, part in zip(groups, group_parts, strict=True):
        part.image = group.link_in_place()
        images.append(part.image)
        group_table += group.table_row(part.image, init_address, parked_address)
        init_address += len(group.init_message)
        parked_address += parked_clients * group.state_size

    content = kernel.code + kernel.globals + group_table + init_messages
    for group, image in zip(groups, images, strict=True):
        content = content.ljust(group.flash.start - flash_start, _ERASED_FLASH)
        content += image.code + image.globals
    content = content.ljust(free_flash - flash_start, _ERASED_FLASH)
    return Firmware(content, sum(part.ram for part in parts), parts)
