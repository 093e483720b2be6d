"""Compiles guest code with the clang and the C library that `ziglang` carries, through a cache.

Its output depends on nothing of this machine: no path, no date and no environment variable.
"""

import functools
import hashlib
import importlib.metadata
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import jinja2

from edgectl._internal import inputs, places
from edgectl._internal.build.targets import Target
from edgectl._internal.errors import Mistake
from edgectl._internal.places import LIBS, MCU_PORT, VENDOR

_ZIGLANG = importlib.metadata.distribution("ziglang")
ZIG = Path(str(_ZIGLANG.locate_file("ziglang/zig")))
_LIB = ZIG.parent / "lib"
_MUSL = _LIB / "libc/musl"
_TIMEOUT = 300

RUNTIME_FLAGS = [f"-I{LIBS}/runtime", "-fno-builtin-malloc"]
_NOT_ON_A_BOARD = ("ring.c",)  # its kernel copies each message at once
# The rest of the C library is in Zig: lib/c.zig and lib/compiler_rt.zig.
_MUSL_SOURCES = {
    "stdio": "vfprintf vsnprintf snprintf vsprintf sprintf printf vprintf fprintf puts fputs fwrite"
    " __towrite __overflow putc_unlocked vfscanf vsscanf sscanf __toread __uflow",
    "internal": "floatscan intscan shgetc",
    "stdlib": "strtod atof",
    "locale": "localeconv",
    "network": "htons htonl ntohs ntohl inet_ntop inet_pton",
    "math": "__fpclassifyl __signbitl scalbn scalbnl atan2 atan2f pow pow_data powf powf_data"
    " exp_data exp2f_data ldexp expm1 sinh __expo2 __math_divzero __math_divzerof __math_invalid"
    " __math_invalidf __math_oflow __math_oflowf __math_uflow __math_uflowf __math_xflow"
    " __math_xflowf",
}

ABI = {
    name: int(value, 0)
    for name, value in re.findall(
        r"^#define ABI_(\w+) (\w+)", (LIBS / "runtime/abi.h").read_text(), re.MULTILINE
    )
}


class ToolError(Exception):
    """A compiler or the linker refused, with this output."""


def c_flags(target: Target) -> list[str]:
    return [
        *(f"--target={target.triple}", *target.c_flags, "-std=gnu17", "-g", "-nostdinc"),
        *("-ffunction-sections", "-fdata-sections", "-fvisibility=hidden"),
        *("-fno-asynchronous-unwind-tables", "-fno-unwind-tables", "-fno-stack-protector"),
        "-fno-delete-null-pointer-checks",  # so that a mistake faults, and is not optimised away
        *("-fdebug-compilation-dir=.", "-fno-color-diagnostics"),
        f"-ffile-prefix-map={LIBS}=<edgectl>",
        f"-ffile-prefix-map={MCU_PORT}=<edgectl>",
        f"-ffile-prefix-map={LIBS}/stages=<built-in>",
        f"-ffile-prefix-map={_LIB}=<libc>",
        f"-ffile-prefix-map={VENDOR}=<vendor>",
        f"-I{LIBS}/include",
        f"-isystem{_LIB}/libc/include/{target.arch}-linux-musl",
        f"-isystem{_LIB}/libc/include/generic-musl",
        f"-isystem{_LIB}/include",
    ]


def _musl_flags(target: Target) -> list[str]:
    parts = (f"arch/{target.arch}", "arch/generic", "src/include", "src/internal")
    return ["-D_XOPEN_SOURCE=700", "-ffreestanding", *(f"-isystem{_MUSL}/{it}" for it in parts)]


def render(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(places.TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(template).render(abi=ABI, **values)


def zig(*arguments: str | Path, cwd: Path | None = None) -> subprocess.CompletedProcess[bytes]:
    try:
        done = subprocess.run(
            [ZIG, *arguments],
            cwd=cwd,
            env={"SOURCE_DATE_EPOCH": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        raise Mistake(f"the compiler did not finish in {_TIMEOUT} seconds") from None
    if done.returncode:
        raise ToolError(done.stderr.decode(errors="replace").strip())
    return done


_INTERNAL = Path(__file__).parent.parent
_NOT_BUILDING = ("agent", "bench", "cli")  # packages with no say in what an image holds


@functools.cache
def _own_digest() -> bytes:
    """Changes with anything of edgectl's own that goes into an image."""
    files = [
        *LIBS.rglob("*.[chS]"),
        *LIBS.rglob("*.zig"),
        *MCU_PORT.rglob("*.[chS]"),
        *places.TEMPLATES.glob("*.j2"),
        *(
            it
            for it in _INTERNAL.rglob("*.py")
            if it.relative_to(_INTERNAL).parts[0] not in _NOT_BUILDING
        ),
    ]
    contents = [path.read_bytes() for path in sorted(files)]
    libraries = map(Path.stat, sorted(VENDOR.glob("libguest-*.a")))
    parts = [_ZIGLANG.version, contents, [(it.st_size, it.st_mtime_ns) for it in libraries]]
    return hashlib.sha256(repr(parts).encode()).digest()


def entry(*key: object) -> Path:
    """The cache's file for this key, which may not exist yet."""
    folder = (places.cache() / "objects").resolve()  # its path gets into the keys of other entries
    folder.mkdir(parents=True, exist_ok=True)
    return folder / hashlib.sha256(_own_digest() + repr(key).encode()).hexdigest()


def cached(path: Path, make: Callable[[Path], object]) -> Path:
    if not path.exists():
        with places.writing(path) as temporary:
            make(temporary)
    return path


def including(name: str, text: str) -> list[str]:
    """The flags with which C finds this generated header."""
    folder = entry(name, text)
    folder.mkdir(exist_ok=True)
    cached(folder / name, lambda path: path.write_text(text))
    return [f"-I{folder}", f"-ffile-prefix-map={folder}=<generated>"]


def compile_own(target: Target, source: Path | str, flags: Sequence[str] = ()) -> Path:
    """Compiles a file of edgectl's or of the C library's."""
    arguments = [*flags, *c_flags(target), "-c", source]
    return cached(entry(target, source, flags), lambda out: zig("clang", *arguments, "-o", out))


def compile_text(target: Target, text: str, flags: Sequence[str] = (), data: bytes = b"") -> Path:
    """Compiles generated code, which finds `data` in the file of that name."""

    def make(out: Path) -> None:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "generated.c").write_text(text)
            (folder / "data").write_bytes(data)
            options = [*c_flags(target), *RUNTIME_FLAGS, "-g0", *flags]
            zig("clang", *options, "-c", "generated.c", "-o", out, cwd=folder)

    return cached(entry(target, text, flags, hashlib.sha256(data).digest()), make)


def compile_data(target: Target, symbol: str, data: bytes) -> Path:
    """An object file that has these bytes as a constant."""
    lines = [".section .rodata.data", ".balign 8", f".globl {symbol}", f".hidden {symbol}"]
    assembly = "\\n".join([*lines, f"{symbol}:", '.incbin \\"data\\"'])
    return compile_text(target, f'__asm__("{assembly}");', data=data)


def rust_library(target: Target) -> list[Path]:
    return [
        compile_own(target, LIBS / "rust/system.c", RUNTIME_FLAGS),
        places.rust_library(target.arch),
    ]


def compile_tenant(
    target: Target, folder: Path, source: str, flags: Sequence[str]
) -> tuple[Path, str]:
    """Returns the object file and the compiler's warnings."""
    # A large frame must touch the stack's guard, not step over it. On a board it has no end.
    probes = [] if target.is_board else ["-fstack-clash-protection"]
    arguments = [*c_flags(target), *probes, "-Wall", "-Wno-pointer-sign", *flags]
    arguments += ["-x", "c", f"./{source}"]
    with tempfile.TemporaryDirectory() as name:
        rule = Path(name, "rule")
        expanded = zig("clang", *arguments, "-E", "-MD", "-MF", rule, cwd=folder).stdout
        for word in re.findall(r"(?:\\ |\S)+", os.fsdecode(rule.read_bytes()))[1:]:
            inputs.note(folder / re.sub(r"\\([ #])|\$(\$)", r"\1\2", word))
    path = entry(target, source, flags, hashlib.sha256(expanded).digest())
    warnings = path.with_suffix(".txt")

    def make(out: Path) -> None:
        warnings.write_bytes(zig("clang", *arguments, "-c", "-o", out, cwd=folder).stderr)

    return cached(path, make), warnings.read_text(errors="replace").strip()


def compile_zig(target: Target, source: Path, *flags: str) -> Path:
    def make(out: Path) -> None:
        options = f"-target {target.triple} -mcpu {target.cpu} -fstrip -fsingle-threaded"
        options += " -ffunction-sections -fdata-sections -fno-unwind-tables"
        small, fast = "-O ReleaseSmall", "-O ReleaseFast -fPIC -fno-omit-frame-pointer"
        options += f" {small if target.is_board else fast}"
        with tempfile.TemporaryDirectory() as folder:
            caches = ["--cache-dir", folder, "--global-cache-dir", folder]
            zig("build-obj", source, *options.split(), *flags, *caches, f"-femit-bin={out}")

    return cached(entry(target, source, flags), make)


def library_jobs(target: Target) -> list[Callable[[], Path]]:
    """Jobs that give the runtime and the C library. The linker keeps only what is used."""
    job = functools.partial
    own = sorted([*LIBS.glob("runtime/*.c"), *LIBS.glob("libc/*.c")])
    own = [it for it in own if not (target.is_board and it.name in _NOT_ON_A_BOARD)]
    musl = [f"{part}/{name}.c" for part, names in _MUSL_SOURCES.items() for name in names.split()]
    if not target.is_board:
        musl += [f"setjmp/{target.arch}/{name}.s" for name in ("setjmp", "longjmp")]
    # Inlined, printf's 7 KiB for floats would have every call of it dirty one more page of stack.
    quietly = [*_musl_flags(target), *target.whole_program, "-w", "-finline-max-stacksize=1024"]
    return [
        job(compile_zig, target, _LIB / "compiler_rt.zig", "-fno-builtin"),
        job(compile_zig, target, _LIB / "c.zig", "-lc"),
        *(job(compile_own, target, source, own_flags(target, source)) for source in own),
        *(job(compile_own, target, _MUSL / "src" / source, quietly) for source in musl),
    ]


def compile_platform(target: Target, folders: Sequence[str]) -> list[Path]:
    sources = (path for name in folders for path in sorted(LIBS.glob(f"platform/{name}/*.[cS]")))
    return [compile_own(target, source, RUNTIME_FLAGS) for source in sources]


def own_flags(target: Target, source: Path) -> list[str]:
    if (target.arch, source.name) == ("aarch64", "dispatch.c"):
        return [*RUNTIME_FLAGS, f"-include{LIBS}/platform/sandbox/aarch64_jumps.h"]
    flags = [*RUNTIME_FLAGS, *target.whole_program]
    return flags + (_musl_flags(target) if source.name == "streams.c" else [])
