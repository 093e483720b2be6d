"""Looks into a `process` sandbox on x86-64 with ptrace, which takes root."""

import ctypes
import os
import signal
import struct
from contextlib import contextmanager
from itertools import pairwise

from support import need

GET_REGISTERS, DETACH, RUN_TO_CALL = 12, 17, 24
SEIZE, INTERRUPT, GET_FILTER = 0x4206, 0x4207, 0x420C
MARK_CALLS, STOP_AT_EXIT = 1, 0x40
EXIT_EVENT = 6
WAIT_ALL = 0x4000_0000
# Indices in `struct user_regs_struct`.
CALL_NUMBER, STACK_POINTER, REGISTERS = 15, 19, 27

ptrace = ctypes.CDLL(None).ptrace
ptrace.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p]


@contextmanager
def tracing(pid):
    """Stops the process, and lets it carry on afterwards."""
    assert ptrace(SEIZE, pid, 0, MARK_CALLS | STOP_AT_EXIT) == ptrace(INTERRUPT, pid, 0, 0) == 0
    os.waitpid(pid, WAIT_ALL)
    try:
        yield
    finally:
        ptrace(DETACH, pid, 0, 0)


def system_call_stops(pid):
    """Runs a traced process until it ends. Yields a call's number and the stack pointer, as each
    system call starts and as it returns."""
    registers, to_deliver = (ctypes.c_long * REGISTERS)(), 0
    while True:
        ptrace(RUN_TO_CALL, pid, 0, to_deliver)
        status = os.waitpid(pid, WAIT_ALL)[1]
        event, to_deliver = status >> 16, 0
        if not os.WIFSTOPPED(status) or event == EXIT_EVENT:
            return
        if os.WSTOPSIG(status) == signal.SIGTRAP | 0x80:
            if ptrace(GET_REGISTERS, pid, 0, registers) == 0:
                yield registers[CALL_NUMBER], registers[STACK_POINTER]
        elif not event:
            to_deliver = os.WSTOPSIG(status)


def key_of(pid):
    """Reads a sandbox's key from its seccomp filter, in which each half follows a load of r9."""
    buffer = ctypes.create_string_buffer(8 * 4096)
    halves = {}
    with tracing(pid):
        for index in range(8):
            count = ptrace(GET_FILTER, pid, index, buffer)
            rows = list(struct.iter_unpack("<HBBI", buffer.raw[: 8 * max(count, 0)]))
            halves |= {a[3]: b[3] for a, b in pairwise(rows) if a[0] == 0x20}
    need(56 in halves, "this kernel does not show seccomp filters", obtainable=False)
    return struct.pack("<II", halves[56], halves[60])
