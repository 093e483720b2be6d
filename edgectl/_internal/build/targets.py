"""The processors that guest code is compiled for."""

import platform
from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    arch: str  # as musl names it
    triple: str
    cpu: str  # as Zig names it
    c_flags: tuple[str, ...]
    is_board: bool = False

    @property
    def lto_flags(self) -> list[str]:
        """Flags for code that is not a stage's. They drop what the glue's constants rule out."""
        return ["-flto"] * self.is_board


# With frame pointers, for backtraces.
_ON_A_HOST = ("-O2", "-fPIE", "-fno-omit-frame-pointer", "-fno-optimize-sibling-calls")

X86_64 = Target("x86_64", "x86_64-linux-musl", "x86_64", ("-march=x86-64", *_ON_A_HOST))
# `char` is signed, as on x86-64, so that a stage means the same on both.
_ARM = (
    "-march=armv8-a",
    "-fsigned-char",
    "-mno-omit-leaf-frame-pointer",
    "-mfix-cortex-a53-835769",
)
AARCH64 = Target("aarch64", "aarch64-linux-musl", "generic", (*_ARM, *_ON_A_HOST))
HOSTS = {each.arch: each for each in (X86_64, AARCH64)}
NATIVE = HOSTS.get(platform.machine(), X86_64)


def cortex_m(cpu: str) -> Target:
    """Without the floating-point unit, whose registers would have to be wiped too."""
    flags = (f"-mcpu={cpu}", "-mfloat-abi=soft", "-Oz", "-fno-pic", "-DON_BOARD")
    return Target("arm", "thumb-linux-musleabi", cpu.replace("-", "_"), flags, is_board=True)
