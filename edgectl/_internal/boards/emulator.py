"""Runs firmware in QEMU."""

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
    if not board.facts.qemu:
        fix = "Flash what `edgectl build --board` makes, or add `qemu` to its board.toml."
        raise Mistake(f"{board.name} has no machine in QEMU", fix=fix)
    if not shutil.which(QEMU):
        raise Mistake(f"{QEMU} is not installed", fix=f"On Debian: apt install {QEMU}")
    if tap is not None and board.link != "ethernet":
        raise click.UsageError("--interface needs --link ethernet.")
    if tap is not None and tap not in (
        name for _, name in socket.if_nameindex() if "," not in name
    ):
        fix = "With --board it is a tap device: ip tuntap add NAME mode tap"
        raise Mistake(f"there is no interface {shown(tap)}", fix=fix)


def _storage(chain: Chain, stack: ExitStack) -> Path:
    """QEMU runs there, so that is where the board's ledger is."""
    folder = places.state() / "boards" / chain.file.tenant / chain.file.name
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    stack.callback(os.close, lock := os.open(folder, os.O_RDONLY))
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        fix = "Stop that, or give this one its own EDGECTL_HOME."
        raise Mistake(f"a board is running chain {chain.file.name} already", fix=fix) from None
    return folder


def _command(board: Board, flash: int, link: int, tap: str | None) -> list[str]:
    assert board.facts.qemu
    command = [QEMU, "-machine", board.facts.qemu.machine, "-kernel", f"/proc/self/fd/{flash}"]
    command += ["-nodefaults", "-no-user-config", "-display", "none", "-serial", "stdio"]
    command += ["-semihosting-config", "enable=on,target=native"]
    if board.link == "serial":
        return [*command, "-chardev", f"socket,id=link,fd={link}", "-serial", "chardev:link"]
    network = f"tap,ifname={tap},script=no,downscript=no" if tap else f"socket,fd={link}"
    return [*command, "-nic", f"{network},model={board.facts.qemu.nic}"]


def _explained(line: str, firmware: Firmware) -> str:
    """With the source line that a crash was in."""
    found = re.fullmatch(r"(error: .*, in )code at 0x([0-9a-f]+)", line)
    if not found:
        return line
    places = (part.image.place_of(int(found[2], 16)) for part in firmware.parts if part.image)
    return next((found[1] + place for place in places if place), line)


def serve(chain: Chain, board: Board, firmware: Firmware, bind: str, tap: str | None) -> None:
    """Until an exception, such as a signal handler's."""
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        near, far = map(stack.enter_context, socket.socketpair())
        address, ports = config.address(chain), config.ports(chain)
        bridge = Bridge(selector, near, board.link == "serial", address)
        if not tap and not ports:
            raise Mistake("ping needs a link of its own", fix="Add --interface and a tap device.")
        for port in [] if tap else ports:
            stack.enter_context(bridge.listen(bind, port))
        flash = syscalls.memfd_create("firmware")  # it may hold secrets
        stack.callback(os.close, flash)
        os.pwrite(flash, firmware.content, 0)
        qemu = subprocess.Popen(
            _command(board, flash, far.fileno(), tap),
            cwd=_storage(chain, stack),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            pass_fds=(flash, far.fileno()),
            process_group=0,
            preexec_fn=lambda: ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        stack.enter_context(qemu)
        stack.callback(qemu.kill)

        def show_a_line() -> None:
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
            elif not line.endswith("has no peer"):  # the Ethernet that a serial link leaves idle
                click.echo(printable(_explained(line, firmware)), err=True)

        assert qemu.stdout
        selector.register(qemu.stdout, selectors.EVENT_READ, show_a_line)
        while True:
            for key, _ in selector.select():
                key.data()
