"""Runs a board's firmware in QEMU for `edgectl run --board`, and relays its console.

The board's link is a tap device if the user names one, and otherwise a `Bridge` to UDP sockets.
"""

import ctypes
import fcntl
import os
import re
import selectors
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import click

from edgectl._internal import places, syscalls
from edgectl._internal.boards import config
from edgectl._internal.boards.board import Board
from edgectl._internal.boards.bridge import Bridge
from edgectl._internal.boards.firmware import Firmware
from edgectl._internal.build.chain import Chain
from edgectl._internal.errors import Mistake, printable, shown

QEMU = "qemu-system-arm"
_PR_SET_PDEATHSIG = 1


def check(board: Board, tap: str | None) -> None:
    """Refuses a board or a tap device that QEMU cannot use here, before anything is built."""
    if not board.facts.qemu:
        fix = "Flash what `edgectl build --board` makes, or add `qemu` to its board.toml."
        raise Mistake(f"{board.name} has no machine in QEMU", fix=fix)
    if not shutil.which(QEMU):
        raise Mistake(f"{QEMU} is not installed", fix=f"On Debian: apt install {QEMU}")
    if tap is not None and board.link != "ethernet":
        raise click.UsageError("--interface needs --link ethernet.")
    # In a name, a comma would start another of QEMU's options.
    if tap is not None and ("," in tap or tap not in dict(socket.if_nameindex()).values()):
        fix = "With --board it is a tap device: ip tuntap add NAME mode tap"
        raise Mistake(f"there is no interface {shown(tap)}", fix=fix)


def _storage(chain: Chain, stack: ExitStack) -> Path:
    """Makes and locks the folder that QEMU runs in, where the board stores its ledger."""
    folder = places.state() / "boards" / chain.file.tenant / chain.file.name
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY)
    stack.callback(os.close, lock)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        fix = "Stop that, or give this one its own EDGECTL_HOME."
        raise Mistake(f"a board is running chain {chain.file.name} already", fix=fix) from None
    return folder


def _command(board: Board, flash_fd: int, link_fd: int, tap: str | None) -> list[str]:
    assert board.facts.qemu
    command = [QEMU, "-machine", board.facts.qemu.machine, "-kernel", f"/proc/self/fd/{flash_fd}"]
    command += ["-nodefaults", "-no-user-config", "-display", "none", "-serial", "stdio"]
    command += ["-semihosting-config", "enable=on,target=native"]
    if board.link == "serial":
        return [*command, "-chardev", f"socket,id=link,fd={link_fd}", "-serial", "chardev:link"]
    network = f"tap,ifname={tap},script=no,downscript=no" if tap else f"socket,fd={link_fd}"
    return [*command, "-nic", f"{network},model={board.facts.qemu.nic}"]


def _with_source_line(line: str, firmware: Firmware) -> str:
    """Replaces the address in a crash report with its function and source line, if known."""
    crash = re.fullmatch(r"(error: .*, in )code at 0x([0-9a-f]+)", line)
    if not crash:
        return line
    start, address = crash[1], int(crash[2], 16)
    for part in firmware.parts:
        if part.image and (location := part.image.source_location(address)):
            return start + location
    return line


def serve(chain: Chain, board: Board, firmware: Firmware, bind: str, tap: str | None) -> None:
    """Runs the firmware until QEMU or the board stops, or a signal's handler raises."""
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        bridge_end, qemu_end = map(stack.enter_context, socket.socketpair())
        address, ports = config.address(chain), config.ports(chain)
        bridge = Bridge(selector, bridge_end, address, is_serial=board.link == "serial")
        if not tap and not ports:
            raise Mistake("ping needs a link of its own", fix="Add --interface and a tap device.")
        if not tap:
            for port in ports:
                stack.enter_context(bridge.listen(bind, port))
        flash = syscalls.memfd_create("firmware")  # not on disk, since firmware may hold secrets
        stack.callback(os.close, flash)
        os.pwrite(flash, firmware.content, 0)
        qemu = subprocess.Popen(
            _command(board, flash, qemu_end.fileno(), tap),
            cwd=_storage(chain, stack),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            pass_fds=(flash, qemu_end.fileno()),
            process_group=0,
            preexec_fn=lambda: ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        stack.enter_context(qemu)
        stack.callback(qemu.kill)

        def relay_console_line() -> None:
            assert qemu.stdout
            if not (raw := qemu.stdout.readline()):
                raise Mistake(f"QEMU ended with status {qemu.wait()}")
            line = raw.decode(errors="replace").rstrip()
            if line.startswith("halted: "):
                raise Mistake(f"the board has stopped: {line.removeprefix('halted: ')}")
            if line == "ready":
                where = f"{address} on {tap}" if tap else bind
                listen = ", ".join(chain.file.listen)
                click.echo(
                    f"ready: {chain.file.name} ({listen}) at {where}, on {board.name} in QEMU"
                )
            # With a serial link, QEMU warns that the unused Ethernet card "has no peer".
            elif not line.endswith("has no peer"):
                click.echo(printable(_with_source_line(line, firmware)), err=True)

        assert qemu.stdout
        selector.register(qemu.stdout, selectors.EVENT_READ, relay_console_line)
        while True:
            for key, _ in selector.select():
                key.data()  # the callback that was registered
