"""The C++ standard library: libc++, libc++abi and libunwind, from the source in `ziglang`.

It takes a minute to compile, so it is in parts, and members.py asks for the next part only while a
stage still lacks a symbol. Each stage gets its own copy of the objects that it uses. So a stage can
replace `operator new` or set `std::cout`'s format without affecting the rest of its group.
"""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from edgectl._internal.build import cache, toolchain
from edgectl._internal.build.compilers.interface import Job, Library
from edgectl._internal.build.targets import Target
from edgectl._internal.build.toolchain import ZIG_LIB
from edgectl._internal.places import LIBS

_CONFIG = LIBS / "cxx/config.h"
_LIBUNWIND = ZIG_LIB / "libunwind/src"
_LIBCXXABI = ZIG_LIB / "libcxxabi/src"
_LIBCXX = ZIG_LIB / "libcxx/src"
_OWN = LIBS / "cxx"

_UNWINDER_FLAGS = [
    f"-I{ZIG_LIB}/libunwind/include",
    "-D_LIBUNWIND_IS_BAREMETAL",  # it finds the tables through symbols of the linker script
    "-D_LIBUNWIND_IS_NATIVE_ONLY",
    "-D_LIBUNWIND_HAS_NO_THREADS",
    "-D_LIBUNWIND_HIDE_SYMBOLS",
    "-U__linux__",  # or on Arm it would make a system call, to look for a signal's frame
    "-funwind-tables",
    "-fno-exceptions",
    "-fno-rtti",
    "-g0",
]
_BUILDING_FLAGS = [
    "-std=gnu++23",
    f"-I{_LIBCXX}",
    f"-I{ZIG_LIB}/libcxx/libc",
    f"-I{ZIG_LIB}/libunwind/include",
    "-DLIBC_NAMESPACE=__llvm_libc_common_utils",
    "-DLIBCXX_BUILDING_LIBCXXABI",
    "-D_LIBCPP_BUILDING_LIBRARY",
    "-D_LIBCXXABI_BUILDING_LIBRARY",
    "-D_LIBCXXABI_HAS_NO_THREADS",
]
# By folder. Without line tables, the machinery of `throw` stays out of backtraces.
_FOLDER_FLAGS = {
    _LIBCXXABI: [*_BUILDING_FLAGS, "-Os", "-g0"],
    _LIBCXX: [*_BUILDING_FLAGS, "-gline-tables-only"],
    _OWN: _BUILDING_FLAGS,
}


def flags(target: Target) -> list[str]:
    """clang's flags for all C++, whether a tenant's or the library's."""
    kernel_arch = "x86" if target.arch == "x86_64" else target.arch
    options = [
        # libc++ wraps the C library's headers, so its own have to come first.
        f"-isystem{ZIG_LIB}/libcxx/include",
        f"-isystem{ZIG_LIB}/libcxxabi/include",
        *toolchain.c_flags(target),
        f"-isystem{ZIG_LIB}/libc/include/{kernel_arch}-linux-any",
        f"-isystem{ZIG_LIB}/libc/include/any-linux-any",
        f"-ffile-prefix-map={ZIG_LIB}/libcxx=<libc++>",
        f"-ffile-prefix-map={ZIG_LIB}/libcxx/include=<libc++>",
        f"-include{_CONFIG}",
        # Under C++23, libc++'s headers include fewer of each other, which much code relies on.
        "-std=gnu++20",
        "-fno-c++-static-destructors",  # an instance ends by being wiped
        "-fbinutils-version=none",  # so that an unused function's exception table is dropped too
    ]
    if target.is_board:
        options += ["-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics"]
    return options


def _compile(target: Target, folder: Path, name: str) -> Path:
    if folder == _LIBUNWIND:
        options = [*toolchain.c_flags(target), *_UNWINDER_FLAGS]
        if name.endswith(".cpp"):
            options.append("-std=gnu++17")
    else:
        options = [*flags(target), *_FOLDER_FLAGS[folder]]
    command = ["clang", *options, "-DNDEBUG", "-w", "-c", str(folder / name)]
    entry = cache.entry if folder == _OWN else cache.lasting_entry
    path = entry(command, _CONFIG.read_bytes())
    return cache.cached(path, lambda out: toolchain.zig(*command, "-o", out))


def _jobs(files: dict[Path, str]) -> Callable[[Target], list[Job]]:
    """`files` has the names of the sources in each folder. The default suffix is .cpp."""

    def jobs(target: Target) -> list[Job]:
        return [
            partial(
                _compile, target, folder, name if re.search(r"\.[cS]$", name) else f"{name}.cpp"
            )
            for folder, names in files.items()
            for name in names.split()
        ]

    return jobs


_ANY_SYMBOL = re.compile(
    rb"_Z([A-Z]*S[a-z]|T[hv]|T[IS]|TVN10__cxxabi|[nd][wal])|__gxx_pers"
    rb"|__dynamic_cast|__cxa_(?!atexit|finalize|thread_atexit)"
)
_LIBCXX_SYMBOL = re.compile(rb"_Z([A-Z]*|T[hv]\w*_N)St3__1")  # in the namespace std::__1

UNWINDER = Library(
    "the unwinder",
    re.compile(rb"_Unwind_|__gcc_personality_v0"),
    _jobs(
        {
            _LIBUNWIND: "libunwind UnwindLevel1.c UnwindLevel1-gcc-ext.c gcc_personality_v0.c"
            " UnwindRegistersSave.S UnwindRegistersRestore.S"
        }
    ),
)
_SORTING = Library(
    "the C++ library's sorting", re.compile(rb"_ZNSt3__16__sort"), _jobs({_LIBCXX: "algorithm"})
)
_CONTAINERS = "string hash memory vector functional any optional variant new_helpers"
_ERRORS = "exception stdexcept typeinfo new_handler"
_RUNTIME = (
    "cxa_aux_runtime cxa_default_handlers cxa_handlers cxa_virtual"
    " stdlib_exception stdlib_new_delete stdlib_stdexcept stdlib_typeinfo"
)
_CORE = Library(
    "the C++ library's core",
    _ANY_SYMBOL,
    _jobs(
        {
            _LIBCXX: f"{_CONTAINERS} {_ERRORS}",
            _LIBCXXABI: f"cxa_demangle {_RUNTIME} cxa_exception cxa_exception_storage cxa_guard"
            " cxa_personality cxa_vector fallback_malloc private_typeinfo",
            _OWN: "abort",
        }
    ),
)
_BOARD_CORE = Library(
    "the C++ library's core",
    _ANY_SYMBOL,
    _jobs(
        {
            _LIBCXX: f"{_CONTAINERS} {_ERRORS}",
            _LIBCXXABI: f"{_RUNTIME} cxa_noexception",
            _OWN: "abort",
        }
    ),
)
_UTILITIES = Library(
    "the C++ library's utilities",
    _LIBCXX_SYMBOL,
    _jobs(
        {
            _LIBCXX: "chrono charconv ryu/d2fixed ryu/d2s ryu/f2s bind call_once error_category"
            " system_error mutex mutex_destructor memory_resource valarray",
            _OWN: "random_device",
        }
    ),
)
_STREAMS = Library(
    "the C++ library's streams",
    _LIBCXX_SYMBOL,
    _jobs({_LIBCXX: "locale ios.instantiations ios iostream fstream regex"}),
)
_THREADS_AND_FILES = Library(
    "the C++ library's threads and files",
    _LIBCXX_SYMBOL,
    _jobs(
        {
            _LIBCXX: "atomic barrier condition_variable condition_variable_destructor future"
            " shared_mutex thread strstream filesystem/path filesystem/directory_entry"
            " filesystem/directory_iterator filesystem/filesystem_clock filesystem/filesystem_error"
            " filesystem/operations"
        }
    ),
)


def libraries(target: Target) -> list[Library]:
    """The parts of the library, in the order in which to try them."""
    if target.is_board:
        return [_SORTING, _BOARD_CORE]
    return [UNWINDER, _SORTING, _CORE, _UTILITIES, _STREAMS, _THREADS_AND_FILES]
