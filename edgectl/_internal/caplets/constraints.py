"""Makes and describes a token's constraints. A ValueError's second line is its fix."""

import datetime
import ipaddress
import tempfile
import time
from pathlib import Path

from edgectl._internal.caplets.token import Item, Kind, word
from edgectl._internal.config import units
from edgectl._internal.errors import Mistake, shown

MAX_PROGRAM = 512  # bytes


def expiry(seconds: float) -> Item:
    return Kind.EXPIRES, int(time.time() + seconds).to_bytes(8, "little")


def expires(text: str) -> Item:
    try:
        when = datetime.datetime.fromisoformat(text.strip())
    except ValueError:
        seconds = units.duration_ns(text) / units.SECOND
    else:
        if when.tzinfo is None:
            raise ValueError(f"{shown(text)} has no time zone\nWrite it like `2030-01-31T12:00Z`.")
        seconds = when.timestamp() - time.time()
    if not 1 <= seconds <= 36_500 * 86_400:
        raise ValueError(f"{shown(text)} is out of range\nChoose from 1s to 100 years from now.")
    return expiry(seconds)


def source(text: str) -> Item:
    prefix = ipaddress.ip_network(text.strip())
    return Kind.SOURCE, bytes([prefix.prefixlen]) + prefix.network_address.packed


def identity(text: str) -> Item:
    return Kind.IDENTITY, word(text)


def program(path: Path) -> Item:
    from edgectl._internal.build import elf, toolchain  # slow to import
    from edgectl._internal.places import LIBS
    from edgectl._internal.plugins import compiler as plugins  # slow to import

    path.stat()
    flags = [*plugins.FLAGS, "-g0", "-Oz", f"-I{LIBS}/stages/caplets", "-fno-jump-tables"]
    flags += ["-mllvm", "-bpf-stack-size=256", "-x", "c"]
    with tempfile.TemporaryDirectory() as folder:
        try:
            toolchain.zig("clang", *flags, "-c", path.absolute(), "-o", "out.o", cwd=Path(folder))
        except toolchain.ToolError as error:
            raise Mistake("the program does not compile", where=str(path), fix=str(error)) from None
        content = Path(folder, "out.o").read_bytes()
    sections = elf.sections(content)
    if ".rel.text" in sections or [it.name for it in elf.symbols(content) if it.size] != [b"allow"]:
        fix = "Write one function, `allow`, with no globals, string literals or calls."
        raise Mistake("the program is not self-contained", where=str(path), fix=fix)
    if len(code := sections[".text"]) > MAX_PROGRAM:
        cause = f"the program has {len(code) // 8} instructions, and the most is {MAX_PROGRAM // 8}"
        raise Mistake(cause, where=str(path))
    return Kind.PROGRAM, code


def describe(item: Item) -> tuple[str, str]:
    kind, value = item
    try:
        if kind == Kind.EXPIRES:
            when = datetime.datetime.fromtimestamp(int.from_bytes(value, "little"), datetime.UTC)
            return "expires", f"{when:%Y-%m-%dT%H:%M:%SZ}"
        if kind == Kind.SOURCE:
            return "source", f"{ipaddress.ip_address(value[1:])}/{value[0]}"
        if kind == Kind.PROGRAM:
            return "program", f"{len(value) // 8} instructions"
        return Kind(kind).name.lower(), value.decode()
    except (ValueError, OverflowError, OSError):
        return f"item {kind}", value.hex()
