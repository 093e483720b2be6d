"""Makes a token's constraints from a user's words, and describes items for a user.

A ValueError has the cause on its first line, and then the fix.
"""

import datetime
import ipaddress
import tempfile
import time
from pathlib import Path

from edgectl._internal.caplets.token import Item, Kind, encode_name
from edgectl._internal.config import units
from edgectl._internal.errors import Mistake, shown

MAX_PROGRAM = 512  # bytes
_INSTRUCTION_SIZE = 8  # bytes of eBPF
_MAX_LIFETIME = 100 * 365 * 86_400  # seconds


def expiry(seconds: float) -> Item:
    """A constraint that ends a token or a request this many seconds from now."""
    return Item(Kind.EXPIRES, int(time.time() + seconds).to_bytes(8, "little"))


def expires(text: str) -> Item:
    """The `expiry` for a duration such as `1h`, or for an ISO 8601 time with its zone."""
    try:
        when = datetime.datetime.fromisoformat(text.strip())
    except ValueError:
        seconds = units.duration_ns(text) / units.SECOND
    else:
        if when.tzinfo is None:
            raise ValueError(f"{shown(text)} has no time zone\nWrite it like `2030-01-31T12:00Z`.")
        seconds = when.timestamp() - time.time()
    if not 1 <= seconds <= _MAX_LIFETIME:
        raise ValueError(f"{shown(text)} is out of range\nChoose from 1s to 100 years from now.")
    return expiry(seconds)


def source(text: str) -> Item:
    """A constraint that the request comes from an address in this prefix."""
    prefix = ipaddress.ip_network(text.strip())
    return Item(Kind.SOURCE, bytes([prefix.prefixlen]) + prefix.network_address.packed)


def identity(text: str) -> Item:
    """A constraint that the request also carries a token with this name."""
    return Item(Kind.IDENTITY, encode_name(text))


def program(path: Path) -> Item:
    """Compiles a C file into a constraint: an eBPF function that must allow each request."""
    from edgectl._internal.build import elf, toolchain  # slow to import
    from edgectl._internal.places import LIBS
    from edgectl._internal.plugins import compiler as plugins  # slow to import

    path.stat()  # a missing file should be an OSError, not a compiler's error
    flags = [*plugins.FLAGS, "-g0", "-Oz", f"-I{LIBS}/stages/caplets", "-fno-jump-tables"]
    flags += ["-mllvm", "-bpf-stack-size=256", "-x", "c"]
    with tempfile.TemporaryDirectory() as folder:
        try:
            toolchain.zig("clang", *flags, "-c", path.absolute(), "-o", "out.o", cwd=Path(folder))
        except toolchain.ToolError as error:
            raise Mistake("the program does not compile", where=str(path), fix=str(error)) from None
        content = Path(folder, "out.o").read_bytes()
    sections = elf.sections(content)
    defined = [symbol.name for symbol in elf.symbols(content) if symbol.size]
    if ".rel.text" in sections or defined != [b"allow"]:
        fix = "Write one function, `allow`, with no globals, string literals or calls."
        raise Mistake("the program is not self-contained", where=str(path), fix=fix)
    if len(code := sections[".text"]) > MAX_PROGRAM:
        count, most = len(code) // _INSTRUCTION_SIZE, MAX_PROGRAM // _INSTRUCTION_SIZE
        cause = f"the program has {count} instructions, and the most is {most}"
        raise Mistake(cause, where=str(path))
    return Item(Kind.PROGRAM, code)


def describe(item: Item) -> tuple[str, str]:
    """An item's kind and its value, as text. An unknown or malformed item is shown in hex."""
    kind, value = item
    try:
        if kind == Kind.EXPIRES:
            when = datetime.datetime.fromtimestamp(int.from_bytes(value, "little"), datetime.UTC)
            return "expires", f"{when:%Y-%m-%dT%H:%M:%SZ}"
        if kind == Kind.SOURCE:
            return "source", f"{ipaddress.ip_address(value[1:])}/{value[0]}"
        if kind == Kind.PROGRAM:
            return "program", f"{len(value) // _INSTRUCTION_SIZE} instructions"
        return Kind(kind).name.lower(), value.decode()
    except (ValueError, OverflowError, OSError):
        return f"item {kind}", value.hex()
