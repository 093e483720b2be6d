"""Compiles the product's C, generated code included, with warnings as errors.

It also compiles the examples, the tests' stages, and the benchmarks' peers, loads and stages.
The VALE module needs a kernel's headers, and is left out.
"""

import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from edgectl._internal.boards import board, firmware
from edgectl._internal.build import chain, libraries, nghttp2, templates, toolchain
from edgectl._internal.build.compilers import cxx_library
from edgectl._internal.build.proto import c_code, compiler
from edgectl._internal.build.stages import tcp
from edgectl._internal.build.targets import AARCH64, X86_64, Target
from edgectl._internal.places import LIBS, MCU_PORT
from edgectl._internal.plugins import compiler as plugins

ROOT = Path(__file__).resolve().parent.parent
WARNINGS = ["-Wall", "-Wextra", "-Wshadow", "-Wstrict-prototypes", "-Wundef", "-Werror"]

Command = list[str | Path]


def guest(source: Path, *flags: str, target: Target = X86_64) -> Command:
    """The command that compiles `source` as code for a sandbox."""
    return [toolchain.ZIG, "clang", *flags, *toolchain.c_flags(target), source]


def procedures_of(source: Path) -> c_code.Procedures | None:
    """What a stage serves and calls, by the chain's file of the same name or else the .proto."""
    if ".pb.h" not in source.read_text():
        return None
    if (file := source.with_suffix(".yaml")).exists():
        return chain.load(file).stages[-1].procedures
    return c_code.Procedures(compiler.read(source.with_suffix(".proto")).schema)


def with_service(source: Path, folder: Path, *flags: str) -> Iterator[Command]:
    """Commands for a stage, and for the code generated from its .proto files if it has any."""
    if procedures := procedures_of(source):
        tables = folder / f"{source.stem}.pb.c"
        tables.write_text(c_code.tables(procedures))
        yield guest(tables, *c_code.FLAGS)
        flags += (*c_code.include_flags(procedures),)
    yield guest(source, *flags)


def generated(folder: Path) -> Iterator[Command]:
    """Commands for the templates' C: the stage of `edgectl init`, and variants of the glue."""
    starter = folder / "starter.c"
    starter.write_text(templates.render("init/c/NAME.c.j2"))
    yield guest(starter)
    for stages, shared in itertools.product((1, 3), (False, True)):
        glue = folder / f"glue-{stages}-{shared}.c"
        values = {"stages": stages, "kinds": [(1, 1)] * (stages + 1), "with_constructors": [0]}
        values |= dict.fromkeys(("shared", "last", "streams", "children", "per_flow"), shared)
        values |= {"calls_chains": shared, "storage_stages": int(shared)}
        glue.write_text(templates.render("glue.c.j2", **values))
        yield guest(glue, *toolchain.RUNTIME_FLAGS)


def in_cxx(folder: Path) -> Iterator[Command]:
    """Commands for edgectl's part of the C++ library, and for the starter, which uses fwp.h."""
    starter = folder / "starter.cpp"
    starter.write_text(templates.render("init/cpp/NAME.cpp.j2"))
    for source in [starter, *sorted(LIBS.glob("cxx/*.cpp"))]:
        yield [toolchain.ZIG, "clang", *cxx_library.flags(X86_64), source]


def for_a_board() -> Iterator[Command]:
    """Commands for the firmware's kernel and its test stage, on one board."""
    mps2 = board.load("mps2-an386", None)
    flags = firmware.kernel_flags(chain.load(ROOT / "chains/counter.yaml"), mps2, b"")
    for source in [*sorted(MCU_PORT.glob("**/*.c")), ROOT / "tests/stages/board.c"]:
        yield [toolchain.ZIG, "clang", *flags, *toolchain.c_flags(mps2.target), source]


def commands(folder: Path) -> Iterator[Command]:
    """A compiler command for each C file. Generated files are written to `folder`."""
    # The installed copy of libs/, since that is where the toolchain's flags look for headers.
    for source in sorted(LIBS.glob("**/*.c")):
        if source.is_relative_to(LIBS / "lookup"):
            yield [toolchain.ZIG, "clang", *plugins.FLAGS, source]
            continue
        is_stage = source.is_relative_to(LIBS / "stages")
        stage_flags = [*tcp.options(1 << 16, 1 << 16), "-DWITH_X25519"] if is_stage else []
        stage_flags += nghttp2.STAGE_FLAGS
        yield guest(source, *stage_flags, *libraries.own_flags(X86_64, source))
    for source in sorted(ROOT.glob("chains/**/*.c")):
        yield from with_service(source, folder)
    for source in sorted(ROOT.glob("tests/stages/**/*.c")):
        if source.name != "board.c":
            yield from with_service(source, folder, f"-I{LIBS}/runtime", f"-I{LIBS}/stages")
    for source in sorted([*LIBS.glob("**/*.c"), *ROOT.glob("tests/stages/**/*.c")]):
        if "__aarch64__" in source.read_text() or source.name == "dispatch.c":
            yield guest(source, *libraries.own_flags(AARCH64, source), target=AARCH64)
    for source in sorted(ROOT.glob("benchmarks/stages/*.c")):
        yield guest(source)
    for name in ("peers", "loads"):
        for source in sorted(ROOT.glob(f"benchmarks/{name}/**/*.c")):
            yield ["cc", "-O2", source]
    yield ["cc", "-O2", "-DINPUTS=1", "-DOUTPUTS=1", ROOT / "benchmarks/peers/fork_server.c"]
    yield from generated(folder)
    yield from in_cxx(folder)
    yield from for_a_board()


def compiles(command: Command) -> bool:
    return subprocess.run([*command, *WARNINGS, "-S", "-o", os.devnull]).returncode == 0


def main() -> int:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(compiles, commands(Path(folder))))
    print(f"{sum(results)} of {len(results)} C files compile without a warning")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
