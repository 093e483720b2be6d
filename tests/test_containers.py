"""Hosts inside what a container or a hardened machine puts round them."""

import json
import os
import sys
from pathlib import Path

import container
import pytest
from probing import ONE_SANDBOX, PAGE, Probe, stage
from support import REUSED, exchange, need, row, under

from edgectl.testing import HostError

# Those that Podman leaves a container's root. Docker leaves a few more.
CAPABILITIES = (
    "-all,+chown,+dac_override,+fowner,+fsetid,+kill,+net_bind_service,"
    "+setfcap,+setgid,+setpcap,+setuid"
)


def inside(profile, *denied):
    need(container.PODMAN_PROFILE.exists(), "golang-github-containers-common is not installed")
    unprivileged = ["setpriv", f"--bounding-set={CAPABILITIES}"] if os.geteuid() == 0 else []
    return [*unprivileged, sys.executable, container.__file__, profile, *denied, "--"]


def process_check(edgectl, prefix):
    """What `doctor` says of `process`. It exits with 1 if `kvm` does not work either."""
    whatever_the_status = ["sh", "-c", '"$@" || true', "sh"]
    found = json.loads(edgectl("doctor", "--json", prefix=[*whatever_the_status, *prefix]))
    return found["checks"]["process"]


@under(*REUSED)
@pytest.mark.parametrize("profile", ["podman", "docker", "fatal"])
def test_a_sandbox_s_whole_life_under_a_default_profile(serve, chain, isolation, profile):
    one = {"warm": 1, "max": 1}
    parks = chain("udp", "api.c", pool=one)
    spins = chain("udp", "spin.c", name="spins", listen="udp/7001", cpu_limit="50ms")
    streams = chain("tcp", "echo", name="streams", listen="tcp/7002")
    loads = {"source": "load.c", "with": {"snapshot": 1 << 20}}
    shares = chain("udp", loads, name="shares", listen="udp/7003", memory="2M", pool=one)
    chains = (parks, spins, streams, shares)
    host = serve(*chains, isolation=isolation, workers=2, prefix=inside(profile))
    assert "Seccomp:\t2" in Path(f"/proc/{host.process.pid}/status").read_text()

    clients = [host.client(port) for port in (7000, 7003) * 4]
    for count in (b"1", b"2"):
        assert [client.request(b"fill 40") for client in clients] == [count] * 8
    assert exchange(host.connect(7002), b"x" * 200_000) == b"x" * 200_000

    spinner = host.client(7001)
    assert spinner.request(b"spin") == b"spinning"
    assert "spin.c" in host.wait_for_log("cpu_limit", timeout=60)["backtrace"][0]
    assert spinner.request(b"hi") == b"1"
    assert [it["crashed"] for it in host.status()["chains"] if it["name"] != "spins"] == [0] * 3


@under(*REUSED)
@pytest.mark.parametrize("profile", ["docker", "fatal"])
def test_a_program_s_whole_life_under_a_default_profile(serve, chain, isolation, profile):
    path = chain("tcp", stage(warm_up=["/table"]), listen="tcp/7000", pool=ONE_SANDBOX)
    host = serve(path, isolation=isolation, workers=1, prefix=inside(profile))
    probes = [Probe(host.connect(7000)) for _ in range(3)]
    for count in (2, 3):  # the warm-up was the first
        for probe in probes:
            probe.ask("work", 20)
            assert probe.ask("fill", probe.map(8 * PAGE), 8, PAGE, 1) == "0"
            assert probe.ask("peek", 8) == "fault"
            assert probe.number("count") == count
    assert (row(host)["woken"] > 0, row(host)["crashed"]) == (True, 0)


def test_serve_takes_a_deploy_under_a_default_profile(nodes, version):
    node = nodes(prefix=inside("docker")).start()
    node.cli("deploy", version("one"))
    assert node.client().request(b"hi").startswith(b"one")


@pytest.mark.parametrize(
    ("denied", "said"),
    [
        ("getppid", "a seccomp profile denies its yield, getppid"),
        ("capset", "failed: Operation not permitted"),
        ("seccomp", "install a seccomp filter"),
    ],
)
def test_a_stricter_profile_is_named(edgectl, serve, chain, denied, said):
    """A sandbox whose yield fails must end. If it ran its image instead, it would loop for ever."""
    with pytest.raises(HostError, match=said):
        serve(chain("udp", "echo"), isolation="process", prefix=inside("docker", denied))
    check = process_check(edgectl, inside("docker", denied))
    assert said in check["problem"]
    assert "seccomp profile" in check["fix"]


@pytest.mark.parametrize("level", [1, 2])
def test_memory_files_that_are_not_executable_by_default(edgectl, level):
    setting = "/proc/sys/vm/memfd_noexec"
    need(Path(setting).exists(), "this kernel has no vm.memfd_noexec", obtainable=False)
    need(os.geteuid() == 0, "a namespace for the setting needs root")
    script = f'echo {level} > {setting} && exec "$@"'
    check = process_check(edgectl, ["unshare", "--pid", "--fork", "sh", "-c", script, "sh"])
    assert check["ok"] if level == 1 else "vm.memfd_noexec is 2" in check["problem"]


@under(*REUSED)
def test_sandboxes_stop_short_of_the_limit_on_mappings(serve, chain, isolation, tmp_path):
    """The real setting is the whole machine's, so the host is shown a file in its place."""
    need(os.geteuid() == 0, "mounting needs root")
    (limit := tmp_path / "limit").write_text("65530")
    script = 'mount --bind "$0" /proc/sys/vm/max_map_count && exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", script, str(limit)]
    host = serve(chain("udp", "api.c", pool={"warm": 0}), isolation=isolation, prefix=prefix)
    limit.write_text("0")
    (client := host.client()).send(b"hi")
    host.wait_for_log("vm.max_map_count is 0, which allows no more sandboxes")
    assert row(host)["created"] == 0
    limit.write_text("65530")
    assert client.request(b"hi") in (b"1", b"2")
