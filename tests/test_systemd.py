"""The unit in systemd/, as it is shipped, under a real systemd."""

import os
import shutil
import signal
import socket
import sys
import sysconfig
import time
from pathlib import Path

import pytest
from hosts import bundled, cli
from in_lab import only_in_lab
from support import ROOT, children, eventually, is_alive, need, tool

from edgectl._internal import daemon
from edgectl._internal.client.api import Api
from edgectl.testing import Client

pytestmark = only_in_lab

PREFIX, HOME = Path("/opt/edgectl"), Path("/var/lib/edgectl")
PROGRAM = PREFIX / "bin/edgectl"
PRIVILEGED_PORT = 700


def install():
    """As docs/deploying.md says, but with the packages that are here already in place of pip's."""
    python = Path(f"/usr/bin/python3.{sys.version_info.minor}")
    need(python.exists(), "the unit hides home folders, so it needs the system's own Python")
    packages = PREFIX / "lib" / python.name / "site-packages"
    for folder in (packages, PREFIX / "bin", Path("/etc/edgectl")):
        folder.mkdir(parents=True, exist_ok=True)
    tool("mount", "--bind", sysconfig.get_path("purelib"), packages)
    (PREFIX / "pyvenv.cfg").write_text(f"home = {python.parent}\n")
    (PREFIX / "bin/python").symlink_to(python)
    shutil.copy(daemon.program(), PREFIX / "bin")
    _, _, script = Path(sysconfig.get_path("scripts"), "edgectl").read_text().partition("\n")
    PROGRAM.write_text(f"#!{PREFIX}/bin/python\n{script}")
    PROGRAM.chmod(0o755)

    tool("groupadd", "--system", "--force", "kvm")
    tool("useradd", "--system", "edgectl")
    shutil.chown("/dev/kvm", group="kvm")  # as udev would
    Path("/dev/kvm").chmod(0o660)
    Path("/etc/edgectl/host.yaml").write_text("bind: 127.0.0.1\n")
    shutil.copy(ROOT / "systemd/edgectl.service", "/run/systemd/system")
    tool("systemctl", "daemon-reload")


@pytest.fixture
def unit():
    need(Path("/run/systemd/system").exists(), "it needs ci/lab.py --systemd", obtainable=False)
    install()
    yield
    tool("systemctl", "stop", "edgectl")
    print(journal())


def journal():
    return tool("journalctl", "--unit", "edgectl")


def show(name):
    return tool("systemctl", "show", "--value", "--property", name, "edgectl").strip()


def slowly(condition):
    """Like `eventually`, but its questions leave the VM's one processor to the unit."""
    eventually(lambda: time.sleep(2) or condition(), timeout=50)


def ask(port, source, to="127.0.0.1"):
    """The counter's answer to one datagram from this address."""
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.bind((source, 0))
        sock.connect((to, port))
        return Client(sock).request(b"hi")


def test_the_unit_starts_serves_reloads_survives_and_stops(unit, chain):
    ports = {"process": PRIVILEGED_PORT, "kvm": 7000}
    tool("systemctl", "start", "edgectl")
    assert show("ActiveState") == "active"
    for isolation, port in ports.items():
        keys = {"name": isolation, "listen": f"udp/{port}", "idle_timeout": "1h"}
        bundle = bundled(chain("udp", "api.c", isolation=isolation, **keys), isolation)
        cli("deploy", bundle, home=HOME)
        assert ask(port, "127.1.0.1") == b"1"
    slowly(lambda: '"message": "serving"' in journal())

    # The kernel's own choice of a victim must be a sandbox, and the host must go on.
    supervisor = int(show("MainPID"))
    (agent,) = children(supervisor)
    (edged,) = children(agent)
    sandboxes = children(edged)
    Path("/proc/sysrq-trigger").write_text("f")
    slowly(lambda: "OOM killer" in journal())
    eventually(lambda: not all(map(is_alive, sandboxes)))
    assert ask(ports["kvm"], "127.1.0.1") == b"2"
    assert ask(ports["process"], "127.1.0.2") == b"1"
    assert (show("ActiveState"), show("MainPID")) == ("active", str(supervisor))

    # A reload keeps the clients, and the new daemon gets the capability for a low port again.
    settings = Path("/etc/edgectl/host.yaml")
    settings.write_text("bind: 127.0.0.1\nworkers: none\n")
    tool("systemctl", "reload", "edgectl", status=1)
    slowly(lambda: "host.yaml:2" in journal())
    settings.write_text("bind: 127.0.0.1,127.0.0.2\n")
    tool("systemctl", "reload", "edgectl")
    assert ask(ports["kvm"], "127.1.0.1") == b"3"
    assert ask(ports["process"], "127.1.0.3", to="127.0.0.2") == b"1"
    assert (show("ActiveState"), show("MainPID")) == ("active", str(supervisor))
    slowly(lambda: not is_alive(agent) and not is_alive(edged))
    edged = Api(HOME / "run").status()["pid"]

    # It comes back with its chains, even after more failed starts than systemd allows by default.
    # A slow VM may not fail that often within the default interval, so the setting is read too.
    assert show("StartLimitIntervalUSec") == "0"
    PROGRAM.chmod(0o644)
    os.kill(edged, signal.SIGKILL)
    slowly(lambda: int(show("NRestarts")) > 6)
    PROGRAM.chmod(0o755)
    slowly(lambda: show("ActiveState") == "active")
    assert [ask(port, "127.1.0.1") for port in ports.values()] == [b"1", b"1"]

    processes = Path(f"/sys/fs/cgroup{show('ControlGroup')}/cgroup.procs").read_text().split()
    tool("systemctl", "stop", "edgectl")
    assert (show("ActiveState"), show("Result")) == ("inactive", "success")
    assert not any(map(is_alive, processes))
