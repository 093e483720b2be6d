"""The processors that guest code is compiled for: the two of hosts, and the Cortex-M of boards."""

import platform
from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    arch: str  # as musl names it
    triple: str  # for both clang and Zig
    cpu: str  # as Zig names it
    c_flags: tuple[str, ...]
    is_board: bool = False

    @property
    def lto_flags(self) -> list[str]:
        """The flags for link-time optimisation of code that is not a stage's, on a board only.

        With them, the linker drops the parts of the runtime that the glue's constants rule out.
        """
        return ["-flto"] if self.is_board else []


# Frame pointers are kept, and tail calls are not made, so that backtraces are complete.
_HOST_FLAGS = ("-O2", "-fPIE", "-fno-omit-frame-pointer", "-fno-optimize-sibling-calls")
_AARCH64_FLAGS = (
    "-march=armv8-a",
    "-fsigned-char",  # as on x86-64, so that a stage means the same on both
    "-mno-omit-leaf-frame-pointer",
    "-mfix-cortex-a53-835769",
)

X86_64 = Target("x86_64", "x86_64-linux-musl", "x86_64", ("-march=x86-64", *_HOST_FLAGS))
AARCH64 = Target("aarch64", "aarch64-linux-musl", "generic", (*_AARCH64_FLAGS, *_HOST_FLAGS))
HOSTS = {target.arch: target for target in (X86_64, AARCH64)}
NATIVE = HOSTS.get(platform.machine(), X86_64)


def cortex_m(cpu: str) -> Target:
    """A board's target. It uses software floats, so that no FPU registers have to be wiped."""
    flags = (f"-mcpu={cpu}", "-mfloat-abi=soft", "-Oz", "-fno-pic", "-DON_BOARD")
    return Target("arm", "thumb-linux-musleabi", cpu.replace("-", "_"), flags, is_board=True)
