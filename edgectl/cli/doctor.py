import os
import socket
from pathlib import Path

import click

from edgectl import daemon, toolchain
from edgectl.cli.shared import json_option, print_json, print_table


def _kvm_fix() -> str:
    if not Path("/dev/kvm").exists():
        return "Turn virtualisation on (nested, in a VM), and load kvm_intel or kvm_amd."
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return "Get access to /dev/kvm: usually `sudo usermod -aG kvm $USER`, then log in again."
    return "See `dmesg` for what KVM objects to."


def _compiler_problem() -> str | None:
    try:
        toolchain.zig("version")
    except (OSError, toolchain.ToolError) as error:
        return str(error)
    return None


def _packet_problem() -> str | None:
    try:
        socket.socket(socket.AF_PACKET, socket.SOCK_RAW).close()
    except OSError as error:
        return f"could not open a packet socket: {error.strerror}"
    return None


@click.command("doctor")
@json_option
def command(as_json: bool) -> None:
    """Say what this machine can run, and how to get the rest.

    Exits 1 if it cannot build and serve a chain at all.

    Example: edgectl doctor
    """
    isolations = daemon.ask("probe")
    found = {
        "compiler": (_compiler_problem(), "Install edgectl again with pip."),
        "process": (isolations["process"], "Use Linux 5.9 or later, with seccomp allowed."),
        "kvm": (isolations["kvm"], _kvm_fix()),
        "packet mode": (_packet_problem(), "--interface needs root or CAP_NET_RAW."),
    }
    checks = {
        name: {"ok": not problem, "problem": problem, "fix": problem and fix}
        for name, (problem, fix) in found.items()
    }
    auto = next((name for name in ("kvm", "process") if checks[name]["ok"]), None)
    if as_json:
        print_json({"checks": checks, "auto": auto})
    else:
        rows: list[list[str]] = []
        for name, (problem, fix) in found.items():
            rows += [[name, "no", problem], ["", "", fix]] if problem else [[name, "ok", ""]]
        print_table(rows)
        click.echo(f"\n`isolation: auto` is {auto} here." if auto else "\nNo isolation works here.")
    if not (auto and checks["compiler"]["ok"]):
        raise click.exceptions.Exit(1)
