"""`edgectl doctor`: probes what this machine can run, and says how to mend what it cannot."""

import os
import socket
from pathlib import Path
from typing import Any

import click

from edgectl._internal import daemon
from edgectl._internal.build import toolchain
from edgectl._internal.cli import link_checks
from edgectl._internal.cli.output import print_json, print_table
from edgectl._internal.cli.parameters import json_option
from edgectl._internal.config import isolations

PROC = Path("/proc")


def _sysctl(name: str) -> str | None:
    """A sysctl's value, or None if this kernel has no such setting."""
    try:
        return (PROC / "sys" / name.replace(".", "/")).read_text().strip()
    except OSError:
        return None


def _has_seccomp_filter() -> bool:
    """Whether this process is already under a seccomp filter, as in most containers."""
    return "Seccomp:\t2" in (PROC / "self/status").read_text()


def _process_fix() -> str:
    if _has_seccomp_filter():
        return (
            "A seccomp profile is in force here. It must allow what Docker's or Podman's default\n"
            "does, and must not intercept system calls with a listener of its own."
        )
    return "Use Linux 5.9 or later, with seccomp allowed."


def _kvm_fix() -> str:
    if not Path("/dev/kvm").exists():
        return (
            "Turn virtualisation on (nested, in a VM), and load kvm_intel or kvm_amd.\n"
            "A container needs `--device /dev/kvm`."
        )
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return "Get access to /dev/kvm: usually `sudo usermod -aG kvm $USER`, then log in again."
    return "See `dmesg` for what KVM objects to."


def _user_namespace_fix() -> str | None:
    """If a sysctl denies user namespaces to all but root, says how to change that."""
    if _sysctl("user.max_user_namespaces") == "0":
        return "User namespaces are off. Raise the sysctl user.max_user_namespaces, or run as root."
    if _sysctl("kernel.unprivileged_userns_clone") == "0":
        return (
            "User namespaces are off. Set the sysctl kernel.unprivileged_userns_clone to 1, "
            "or run as root."
        )
    if _sysctl("kernel.apparmor_restrict_unprivileged_userns") == "1":
        return (
            "AppArmor restricts user namespaces (kernel.apparmor_restrict_unprivileged_userns).\n"
            f"Give {daemon.program()} a profile with the rule `userns,`, or run as root."
        )
    return None


def _micro_vm_fix() -> str:
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return _kvm_fix()
    if os.geteuid() != 0 and (fix := _user_namespace_fix()):
        return fix
    if _has_seccomp_filter():
        return "A microVM needs namespaces and mounts, which a container has with `--privileged`."
    return "Run as root, or allow user namespaces and give this user /dev/net/tun."


def _isolation_fix(isolation: isolations.Isolation) -> str:
    if isolation.is_micro_vm:
        return _micro_vm_fix()
    fixes = {"process": _process_fix, "kvm": _kvm_fix}
    return fixes[isolation.name]()


def _check(problem: str | None, fix: str, using: str = "") -> dict[str, Any]:
    """One entry of the report. `fix` is the general advice, for when there is a `problem`.

    After its first line, a problem may have a fix of its own, which replaces the general one. Or
    it may have the end of a microVM's console, which goes before it.
    """
    cause, _, details = (problem or "").partition("\n")
    if details.startswith("The end of its console"):
        fix = f"{details}\n{fix}"
    elif details:
        fix = details
    return {"ok": not problem, "problem": cause or None, "fix": problem and fix, "using": using}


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
    probed = daemon.ask("probe")
    checks = {"compiler": _check(_compiler_problem(), "Install edgectl again with pip.")}
    for isolation in isolations.ALL:
        checks[isolation.name] = _check(fix=_isolation_fix(isolation), **probed[isolation.name])
    checks["packet mode"] = _check(_packet_problem(), "--interface needs root or CAP_NET_RAW.")
    auto = next((name for name in isolations.AUTO_ORDER if checks[name]["ok"]), None)
    links = link_checks.hazards()
    if as_json:
        print_json({"checks": checks, "auto": auto, "links": links})
    else:
        rows: list[list[str]] = []
        for name, check in checks.items():
            rows.append([name, "ok" if check["ok"] else "no", check["problem"] or check["using"]])
            rows += [["", "", line] for line in (check["fix"] or "").splitlines()]
        print_table(rows)
        link_checks.show(links)
        click.echo(f"\n`isolation: auto` is {auto} here." if auto else "\nNo isolation works here.")
    if not (auto and checks["compiler"]["ok"]):
        raise click.exceptions.Exit(1)
