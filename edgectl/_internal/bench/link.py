"""Makes veth links between network namespaces, to measure chains that take raw packets.

    clients (near) --- (far) host (up0) --- (back) echo server, only for a middlebox

For a user other than root, the network namespaces are in a new user namespace.
"""

import os
import subprocess
from contextlib import ExitStack
from dataclasses import dataclass
from ipaddress import IPv4Network

from edgectl._internal.bench import generator
from edgectl._internal.errors import Mistake

_NEAR = "192.0.2.1"  # the address of the interface `near`
_DEFAULT_ECHO_PORT = 7000  # for ping, which has no port
# Prints a line once it is in its namespace, and keeps that alive until its input closes.
_NEW_NAMESPACE = ["--net", "sh", "-c", "echo; exec cat"]
_FIX = "This chain takes raw packets, so it needs `ip`, and root or leave to make user namespaces."


@dataclass(frozen=True)
class Link:
    clients_prefix: list[str]  # runs a command in the clients' namespace
    host_prefix: list[str]  # runs a command in the host's namespace
    host_options: list[str]  # name the interfaces to `edgectl run`


def _hold(stack: ExitStack, *command: str) -> int:
    """Starts a command that lasts as long as `stack`. Returns its pid once it prints a line."""
    pipe = subprocess.PIPE
    process = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe))
    assert process.stdout
    assert process.stderr
    if not process.stdout.readline():
        cause = process.stderr.read().decode(errors="replace").strip()
        raise Mistake(f"cannot make a link: {cause}", fix=_FIX)
    return process.pid


def _run(*command: str, stdin: str = "") -> None:
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise Mistake(f"cannot make a link: {done.stderr.strip()}", fix=_FIX)


def _inside(pid: int) -> list[str]:
    """The prefix that runs a command in this process's namespaces."""
    prefix = ["nsenter", f"--target={pid}", "--net"]
    if os.geteuid() != 0:
        prefix += ["--user", "--preserve-credentials"]
    return prefix


def _configure(pid: int, *ip_commands: str) -> None:
    script = "\n".join(["link set lo up", *ip_commands, ""])
    _run(*_inside(pid), "ip", "-batch", "-", stdin=script)


def make(stack: ExitStack, sources: IPv4Network, echo: tuple[str, int] | None) -> Link:
    """Makes a link whose clients' side owns the addresses `sources`. It lasts as long as `stack`.

    With `echo`, an address and a port, there is also an uplink to an echo server there.
    """
    is_root = os.geteuid() == 0
    new_user_namespace = [] if is_root else ["--map-root-user"]
    clients = _hold(stack, "unshare", *new_user_namespace, *_NEW_NAMESPACE)
    host = _hold(stack, *_inside(clients), "unshare", *_NEW_NAMESPACE)
    _configure(
        clients,
        f"link add near up type veth peer name far netns {host}",
        f"address add {_NEAR}/32 dev near",
        "route add default dev near",
        f"route add local {sources} dev lo",
    )
    _configure(host, "link set far up")
    # Let the generator open ping sockets.
    group = os.getegid() if is_root else 0
    _run(*_inside(clients), "tee", "/proc/sys/net/ipv4/ping_group_range", stdin=f"{group} {group}")
    options = ["--interface", "packet:far"]
    if echo:
        echo_address, echo_port = echo
        remote = _hold(stack, *_inside(clients), "unshare", *_NEW_NAMESPACE)
        _configure(
            remote,
            f"link add back up type veth peer name up0 netns {host}",
            f"address add {echo_address}/32 dev back",
            f"route add default via {_NEAR} dev back onlink",
        )
        _configure(host, "link set up0 up")
        # Given a port, the generator's program is an echo server.
        port = str(echo_port or _DEFAULT_ECHO_PORT)
        _hold(stack, *_inside(remote), str(generator.program()), port)
        options += ["--uplink", "packet:up0"]
    return Link(_inside(clients), _inside(host), options)
