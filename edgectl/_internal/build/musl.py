"""Lists the files of musl that a guest can use, and the flags that compile them.

The `ziglang` package holds musl's source. It leaves out the functions that Zig has rewritten, which
are in its lib/c.zig and lib/compiler_rt.zig.
"""

import re
from pathlib import Path

from edgectl._internal.build.targets import Target
from edgectl._internal.build.toolchain import ZIG_LIB
from edgectl._internal.places import LIBS

_ROOT = ZIG_LIB / "libc/musl"

# The core, which is in every link: the names of files, by musl's folder.
_CORE = {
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
# The rest of a host's core. A board has smaller versions in libs/libc/board_stdio.c, or none.
_HOST_CORE = {
    "errno": "strerror",
    "locale": "__lctrans",
    "multibyte": "internal mbrtowc mbsinit wcrtomb wctomb",
    "stdio": "fflush ofl",
}
# The full library, as patterns. What is missing is either in libs/libc, or can never work in a
# guest.
_FULL = {
    **dict.fromkeys(["complex", "conf", "ctype", "dirent", "fcntl", "fenv", "locale"], "*"),
    **dict.fromkeys(["math", "multibyte", "prng", "regex", "search", "select", "stat"], "*"),
    **dict.fromkeys(["stdio", "stdlib", "string", "temp", "time", "unistd"], "*"),
    "env": "__environ *env",
    "internal": "procfdname syscall_ret",
    "legacy": "err futimes getpagesize lutimes",
    "linux": "getrandom gettid prctl sysinfo utimes",
    "misc": "a64l basename dirname getentropy getopt* getrlimit getrusage getsubopt ioctl issetugid"
    " lockf realpath [gs]etpriority setrlimit syscall syslog",
    "mman": "mmap mremap msync munmap",
    "network": "accept* bind connect gai_strerror getpeername getsock* h_errno in6addr_* inet_*"
    " listen recv* send* setsockopt shutdown socket*",
    "sched": "affinity sched_cpucount sched_get_priority_max sched_yield",
    "signal": "block kill sigaddset sigaltstack sigdelset sigemptyset sigfillset sigismember"
    " setitimer siglongjmp signal sigprocmask sigsetjmp*",
    "termios": "cf* tcflush tc[gs]etattr",
    "thread": "__timedwait __wait cnd_destroy cnd_init default_attr lock_ptc mtx_destroy mtx_init"
    " pthread_*attr_* pthread_cleanup_push pthread_*_init pthread_equal pthread_rwlock_destroy"
    " pthread_self pthread_setcancel* pthread_sigmask pthread_testcancel sem_destroy sem_getvalue"
    " sem_init sem_post sem_*wait thrd_sleep thrd_yield vmlock",
}
# Files that the patterns above match, but that libs/libc replaces or that cannot work.
_LEFT_OUT = {
    "stdio": "__lockfile __stdout_write fputc popen putchar stderr stdout",
    "time": "time timer_*",
    "unistd": "set*id",
    "thread": "pthread_getattr_np pthread_setattr_default_np",
}


def core_sources(target: Target) -> list[Path]:
    folders = [*_CORE.items()] if target.is_board else [*_CORE.items(), *_HOST_CORE.items()]
    files = [f"{folder}/{name}.c" for folder, names in folders for name in names.split()]
    if not target.is_board:
        files += [f"setjmp/{target.arch}/{name}.s" for name in ("setjmp", "longjmp")]
    return [_ROOT / "src" / file for file in files]


def full_sources(target: Target) -> list[Path]:
    """The files beyond the core."""
    others = {*core_sources(target), *_matching(_LEFT_OUT, target)}
    return [path for path in _matching(_FULL, target) if path not in others]


def _matching(table: dict[str, str], target: Target) -> list[Path]:
    found = {}
    for name, patterns in table.items():
        folder = _ROOT / "src" / name
        for pattern in patterns.split():
            paths = sorted(folder.glob(f"{pattern}.c"))
            # A processor's own version of a file replaces the portable one.
            paths += sorted(folder.glob(f"{target.arch}/{pattern}.[cs]"))
            found.update({(name, path.stem): path for path in paths})
    return list(found.values())


def function_for(symbol: str) -> str | None:
    """The function that the C library's usual headers declare for this symbol, if any."""
    headers = ZIG_LIB / "libc/include/generic-musl"
    text = "".join(path.read_text() for path in [*headers.glob("*.h"), *headers.glob("sys/*.h")])
    # On a 32-bit processor, the headers rename the functions that take a time.
    if renamed := re.search(rf"__REDIR\((\w+), {re.escape(symbol)}\)", text):
        return renamed[1]
    return symbol if re.search(rf"[ *]{re.escape(symbol)} ?\(", text) else None


def header_flags(target: Target) -> list[str]:
    """The flags for C that includes musl's private headers."""
    names = (f"arch/{target.arch}", "arch/generic", "src/include", "src/internal")
    folders = [_ROOT / name for name in names]
    if not target.is_board:
        folders.insert(0, LIBS / "libc/musl_arch")
    return ["-D_XOPEN_SOURCE=700", "-ffreestanding", *(f"-isystem{path}" for path in folders)]


def flags(target: Target) -> list[str]:
    """The flags for musl's own files."""
    # If printf's 7 KiB buffer for floats were inlined, every call of printf would dirty one more
    # page of stack.
    no_large_inlining = "-finline-max-stacksize=1024"
    options = [*header_flags(target), *target.lto_flags, "-w", no_large_inlining]
    if not target.is_board:
        # musl's mathematics relies on each operation being rounded as it is written.
        options += ["-ffp-contract=off", "-frounding-math", "-fno-strict-aliasing"]
    return options
