"""System calls that `os` lacks in a Python built for an old C library, such as conda-forge's."""

import ctypes
import os

_LIBC = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC = 1
# On x86-64 and on Arm. glibc has functions for these only from 2.36.
_SYS_PIDFD_SEND_SIGNAL = 424
_SYS_PIDFD_OPEN = 434


def _checked(result: int) -> int:
    """Returns a C function's result, or raises its errno as an OSError if that is negative."""
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def memfd_create(name: str, *, inheritable: bool = False) -> int:
    return _checked(_LIBC.memfd_create(name.encode(), 0 if inheritable else _MFD_CLOEXEC))


def pidfd_open(pid: int) -> int:
    return _checked(_LIBC.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))


def pidfd_send_signal(pidfd: int, number: int) -> None:
    _checked(_LIBC.syscall(*map(ctypes.c_long, (_SYS_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0))))
