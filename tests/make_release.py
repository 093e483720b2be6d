"""Writes tests/releases/VERSION with the installed edgectl. It needs QEMU, etcd and a registry.

Every key and token in it is made here, and guards nothing else. It holds no code of others.
"""

import argparse
import base64
import importlib.metadata
import json
import os
import re
import shutil
import socket
import tarfile
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import surface
from devices import Relay, Sensor
from hosts import Node, cli, etcd, loopback, registry
from support import ROOT, STAGES, eventually, tool

from edgectl._internal.build import c_library, libraries
from edgectl._internal.build.compilers import c
from edgectl._internal.caplets import channel
from edgectl._internal.caplets.token import Token
from edgectl._internal.places import LIBS

GREETER = """\
name: test
tenant: acme
listen: udp/7000
pool: {warm: 1}
stages:
  - use: udp
  - {source: greeter.c, group: app, with: {word: %s}}
"""
# What the release printed for these. A later one must print at least that of the same state.
OF_A_POOL = ["status acme/test", "secret list --tenant acme", "token list"]
OF_A_HOST = [
    *OF_A_POOL,
    *("client list test", "plugin show prefixes", "logs --audit"),
    *("device list", "device log one"),
]


def own_libraries(target, usual=libraries.library_jobs):
    """The runtime, with own_libc.c in place of musl and Zig's libraries."""
    libc = partial(c.compile_text, target, (STAGES / "own_libc.c").read_text())
    runtime = (job for job in usual(target) if job.args[1].is_relative_to(LIBS))
    return [partial(libc, ["-fno-builtin"]), *runtime]


def write_sources(folder):
    folder.mkdir()
    shutil.copy(STAGES / "greeter.c", folder)
    for path in ROOT.glob("chains/sensor.*"):
        # Without `sleep` a board stays awake. Without imports, a hub stores no .proto of Google's.
        text = re.sub(r"(?m)^(sleep:|import) .*\n| \[\(edgectl.*\]", "", path.read_text())
        text += "\nmessage Empty {}\n" * (path.suffix == ".proto")
        (folder / path.name).write_text(text.replace("google.protobuf.", ""))
    (folder / "one.yaml").write_text(GREETER % "one")
    (folder / "two.yaml").write_text(GREETER % "{secret: word}")
    (folder / "word").write_text("hidden")


def deploy_both(node, sources):
    """Returns a tenant's token, which lasts as long as one can."""
    node.cli("deploy", sources / "one.yaml", "--watch", "0s")
    node.cli("deploy", sources / "two.yaml", "--secret", f"word={sources}/word")
    grants = ["--tenant", "acme", "--listen", "udp/7000", "--expires", "3650d"]
    return node.cli("token", "create", *grants).strip()


def answers(node, commands):
    found = {it: node.cli(*it.split(), "--json") for it in commands}
    return found | {"status": node.cli("status", "--json")}


def spend_and_revoke(sensor):
    """Returns the sequence number that `spent.cap` has used."""
    place = "{}:{}".format(*sensor.address)
    sensor.cli("cap", "revoke", sensor.owner, place, sensor.home / "revoked.cap")
    token, sequence = Token.parse((sensor.home / "spent.cap").read_text()), channel.sequence_now()
    assert sensor.send(channel.Request.make(token, "Sensor.Read", b"", sequence)).is_answer
    return sequence


def make_host_and_sensor(work, out):
    sources, facts = out / "sources", {}
    with Node(work) as node, Sensor(work, origin=sources) as sensor:
        node.settings["hub"] = f"{node.address}:7100"
        facts["token"] = deploy_both(node.start(), sources)
        node.cli("build", sources / "one.yaml", "-o", out / "one.bundle")
        facts["inspect"] = node.json("inspect", out / "one.bundle")
        node.cli("client", "set", "test", "shop", "127.9.0.0/16", "--with", "greeter.word=own")
        node.cli("plugin", "load", "by-prefix")
        node.cli("plugin", "set", "prefixes", "127.8.0.0/16", "drop")
        node.cli("plugin", "set", "prefixes", "127.0.0.0/8", "acme/test")

        for name in ("spent", "revoked"):
            sensor.cli("cap", "derive", sensor.owner, "-o", sensor.home / f"{name}.cap")
        sensor.start()
        facts["spent on host"] = spend_and_revoke(sensor)
        node.cli("device", "add", "one", sensor.chain, sensor.owner)
        watering = ["device", "call", "one", "Water", "--wait", "0s"]
        node.cli(*watering, '{"ml": 5}', "--key", "monday")
        with Relay((node.address, 7100), sensor) as relay:
            eventually(lambda: relay.poll() or not node.json("device", "list")[0]["queued"])
        node.cli(*watering, '{"ml": 7}', "--key", "tuesday")
        facts["host"], facts["metrics"] = answers(node, OF_A_HOST), node.metrics()
        node.stop()
    shutil.copytree(node.home / "state", out / "host/state")
    with Sensor(work / "board", "--board", "mps2-an386", origin=copied(sensor, work)) as board:
        board.start()
        facts["spent on board"] = spend_and_revoke(board)
    copied(board, out)
    return facts


def copied(sensor, folder):
    return shutil.copytree(
        sensor.home, folder / "device", ignore=shutil.ignore_patterns("cache", "run")
    )


def make_pool(work, out):
    address, kept = loopback(), out / "pool"
    kept.mkdir()
    (kept / "secrets.key").write_text(os.urandom(32).hex())
    with etcd(work, address) as store, registry(kept, address) as bundles:
        pool = {"etcd": {"endpoints": store.start().url}, "registry": {"url": bundles.start().url}}
        with Node(work, "member", secrets_key=str(kept / "secrets.key"), pool=pool) as node:
            node.start()
            eventually(lambda: not node.api.status()["problem"])
            facts = {"pool token": deploy_both(node, out / "sources")}
            facts["pool"] = answers(node, OF_A_POOL)
            node.stop()
        listed = tool("etcdctl", "--endpoints", store.url, "get", "--prefix", "/", "-w", "json")
    pairs = (map(base64.b64decode, (it["key"], it["value"])) for it in json.loads(listed)["kvs"])
    records = {key.decode(): value.decode() for key, value in pairs}
    (kept / "etcd.json").write_text(json.dumps(records, indent=1))
    shutil.copytree(node.home / "state", kept / "member/state")
    for name in ("registry.yaml", "registry.log"):
        (kept / name).unlink()
    return facts


def save_run(out):
    options = ["--duration", "2s", "--isolation", "process", "--json"]
    run = json.loads(cli("bench", out / "one.bundle", *options))
    run["machine"] = dict.fromkeys(run["machine"], "")
    (out / "run.json").write_text(json.dumps(run))


def pack(folder, archive):
    def impersonal(member):
        if member.name.endswith("/reserve"):  # empty room, which a host makes again
            return None
        if member.isfile():
            content = (folder / member.name).read_bytes()
            for own in (folder.parent, ROOT, Path.home(), f'"{socket.gethostname()}"'):
                assert os.fsencode(own) not in content, f"{member.name} holds {own}"
            for others in (b"musl/src/", b"google/protobuf/"):
                assert others not in content, f"{member.name} holds code from {others}"
        member.mtime, member.uid, member.gid, member.uname, member.gname = 0, 0, 0, "", ""
        return member

    with tarfile.open(archive, "w:xz") as tar:
        tar.add(folder, ".", filter=impersonal)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replace", action="store_true", help="for a version not yet released")
    release = ROOT / "tests/releases" / importlib.metadata.version("edgectl")
    if not parser.parse_args().replace and release.exists():
        parser.error(f"{release} is there already")
    with (
        tempfile.TemporaryDirectory() as name,
        mock.patch.object(libraries, "library_jobs", own_libraries),
        mock.patch.object(c_library, "archives", return_value=[]),
    ):
        work, out = Path(name), Path(name, "out")
        os.environ["EDGECTL_HOME"] = str(work / "home")  # no other build may find these images
        out.mkdir()
        write_sources(out / "sources")
        facts = make_host_and_sensor(work, out) | make_pool(work, out)
        (out / "facts.json").write_text(json.dumps(facts, indent=1))
        save_run(out)
        pack(out, work / "stored.tar.xz")
        release.mkdir(parents=True, exist_ok=True)
        shutil.copy(work / "stored.tar.xz", release)
    (release / "surface.txt").write_text("".join(f"{it}\n" for it in sorted(surface.lines())))


if __name__ == "__main__":
    main()
