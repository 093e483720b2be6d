"""Says why a symbol that the linker could not find is missing, and what to do about that."""

import re
from collections.abc import Sequence

from edgectl._internal.build import musl
from edgectl._internal.errors import shown

# The names are as the linker prints them, so C++'s are demangled. libc++ has std::__1 for std.
_LIBSTDCXX = re.compile(r"(^|[^\w<(,] )(std::(?!__1::)|__gnu_cxx::)")
_LIBCXX = re.compile(r"(^|[^\w<(,] )std::__1::")
_OPERATING_SYSTEM = re.compile(
    r"_?(v?fork|clone|exec[lv]p?e?|fexecve|posix_spawn\w*|system|popen|pclose|daemon|wait\w*"
    r"|epoll_\w+|eventfd\w*|timerfd_\w+|timer_\w+|signalfd|inotify_\w+|io_uring\w*|sendfile|splice"
    r"|shm\w+|mq_\w+|ptrace|mount|chroot|set\w*[ug]id|getifaddrs|if_\w+|gethostby\w+)(64)?"
)
_HOSTS_ONLY = re.compile(r"fwp_(key|connect_key|storage_\w+|set_on_idle_)")
_ANSWERING_LATER = ("fwp_later_", "fwp_answer", "fwp_request_of")
_INSTRUMENTATION = re.compile(r"__(asan|ubsan|tsan|msan|gcov|llvm_profile)_|_?mcount$|llvm_gcda")


def advice(symbol: str, user: str | None, sources: Sequence[str], *, on_board: bool) -> str:
    """`user` is the stage's file that refers to the symbol, and `sources` are all of its files."""
    who = user or "The stage"
    is_prebuilt = _is_prebuilt(who)
    has_prebuilt = any(map(_is_prebuilt, sources))
    if is_prebuilt and _LIBSTDCXX.search(symbol):
        return (
            f"{who} needs libstdc++, and a stage's C++ library is libc++."
            "\nList the C++ files that it was built from in `source`, in its place."
        )
    if on_board and (_LIBCXX.search(symbol) or re.match("__cxa_|__gxx_|_Unwind_", symbol)):
        return (
            "On a board, C++ has strings, containers and algorithms, but no streams, locales,"
            "\nstd::format, std::regex, clocks or exceptions."
        )
    if on_board and _HOSTS_ONLY.fullmatch(symbol):
        return "A board has no keys, no storage and no `on_idle`. Run the chain on a host."
    if symbol in _ANSWERING_LATER:
        return (
            "Only a stage with `service` can answer later, and only if its calls come on streams."
            "\nOver datagrams, a procedure must answer before it returns."
        )
    if _OPERATING_SYSTEM.fullmatch(symbol):
        return (
            f"{who} calls {shown(symbol)}, which needs an operating system, and a stage has none."
            "\nBuild without the feature that calls it, or define the function in the stage."
        )
    if on_board and (function := musl.function_for(symbol)):
        return (
            f"A board has only the core of the C library, which lacks {shown(function)}."
            "\nDefine the function in the stage, or run the chain on a host."
        )
    if is_prebuilt and _INSTRUMENTATION.match(symbol):
        return f"Compile {who} again without -fsanitize, --coverage or -pg."

    fix = (
        "Add the file that defines it to `source`. A stage cannot call another stage, and has"
        "\nno files, sockets or threads: only fwp.h and the C and C++ libraries."
    )
    if has_prebuilt and "std::__1::" in symbol:
        fix += (
            "\nA prebuilt file cannot define it: the types of libstdc++ are not those of a stage's"
            "\nlibc++. List that file's C++ sources in its place."
        )
    elif re.match(r"\w+\(", symbol):
        fix += '\nIf it is written in C, declare it to C++ as `extern "C"`.'
    return fix


def _is_prebuilt(source: str) -> bool:
    return source.lower().endswith((".o", ".a", ")"))  # the last is for a member: libz.a(crc32.o)
