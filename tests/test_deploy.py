"""One serving host: rollouts, history, secrets, and what it keeps."""

import json
import os
import random
import re
import signal
import socket
import sqlite3
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path

import pytest
from hosts import Traffic, certificate, cli, health, poke
from support import (
    ROOT,
    SERVICE,
    assert_silent,
    children,
    eventually,
    is_alive,
    need,
    repeats,
    there_and_back,
    tool,
)

from edgectl._internal.client.api import Refused
from edgectl._internal.client.api import deploy_form as form
from edgectl._internal.errors import Mistake
from edgectl.testing import Client

QUICK = ("--watch", "0")


def test_an_update_keeps_old_clients_until_the_drain_ends(isolation, node, version):
    has_kvm = isolation == "process" or os.access("/dev/kvm", os.W_OK)
    need(has_kvm, "without KVM a host does not offer microVMs", obtainable=False)
    node.cli("deploy", version("one", isolation=isolation, idle_timeout="10m"))
    old = node.client()
    assert old.request(b"") == b"one 1"
    said = node.cli("deploy", version("two", isolation=isolation, idle_timeout="10m"), *QUICK)
    assert said.endswith("default/test: revision 2 is live on edge\n")
    assert (node.word(), old.request(b"")) == ("two", b"one 2")
    assert Client(node.socket(source=old.address)).request(b"") == b"one 3"
    assert [it["instances"] for it in node.row()["older_versions"]] == [1]

    second = node.client()
    second.request(b"")
    node.cli(
        "deploy", version("three", isolation=isolation, idle_timeout="10m"), "--drain", "200ms"
    )
    eventually(lambda: len(node.row()["older_versions"]) == 1)
    assert (second.request(b""), old.request(b"")) == (b"three 1", b"one 4")
    assert node.row()["started"] == 4

    node.cli("remove", "test")
    eventually(lambda: not children(node.api.status()["pid"]) and not node.api.status()["memory"])
    with pytest.raises(ConnectionRefusedError):
        old.request(b"")
    assert node.api.status()["packet_path_allocations"] == 0


@pytest.mark.parametrize("instance", ["per-flow", "per-client", "shared"])
def test_connections_finish_on_the_old_version(nodes, version, mode, request, instance):
    link = request.getfixturevalue("link") if mode == "packets" else None
    node = nodes(**({"prefix": link.prefix(link.edge), "interface": "far"} if link else {})).start()
    keys = {"first": "tcp", "instance": instance, "address": SERVICE[4], "idle_timeout": "2s"}

    def connect(number):
        return link.connect(number=number) if link else node.socket(kind=socket.SOCK_STREAM)

    def ask(sock):
        sock.sendall(b"?")
        return sock.recv(100)

    node.cli("deploy", version("one", **keys))
    old = connect(1)
    with Traffic(lambda: ask(old)) as traffic:
        node.cli("deploy", version("two", **keys), *QUICK)
        assert ask(connect(2)) == b"two 1"
    assert traffic.answers == [b"one %d" % (n + 1) for n in range(len(traffic.answers))]
    old.close()
    eventually(lambda: not node.row()["older_versions"])


@pytest.mark.parametrize("kind", ["sockets", "packet:", "xdp:"])
def test_a_port_that_an_update_drops_serves_only_its_old_clients(nodes, version, request, kind):
    link = None if kind == "sockets" else request.getfixturevalue("link")
    node = nodes(
        **({"prefix": link.prefix(link.edge), "interface": f"{kind}far"} if link else {})
    ).start()

    def client(port, number):
        return link.client(number=number, port=port) if link else node.client(port)

    node.cli("deploy", version("one", address=SERVICE[4]))
    old = client(7000, 1)
    assert old.request(b"") == b"one 1"
    node.cli("deploy", version("two", address=SERVICE[4], listen="udp/7001"), *QUICK)
    assert (old.request(b""), client(7001, 2).request(b"")) == (b"one 2", b"two 1")
    (late := client(7000, 2)).send(b"")
    assert_silent(late)
    other = version("other", address=SERVICE[4], name="other")
    assert "both claim udp/7000" in node.cli("deploy", other, status=1)
    node.cli("remove", "test")
    node.cli("deploy", other)
    assert old.request(b"") == b"other 1"


def test_updates_under_load_lose_no_request_and_leak_nothing(node, version):
    chains = [version(word, idle_timeout="100ms") for word in ("one", "two")]
    node.cli("deploy", chains[0], *QUICK)
    pid = node.api.status()["pid"]

    def held():
        return len(list(Path(f"/proc/{pid}/fd").iterdir())), len(children(pid))

    before = held()
    with Traffic(node.word) as traffic:
        for count in range(1, 21):
            node.cli("deploy", chains[count % 2])
    assert set(traffic.answers) == {"one", "two"}
    assert node.row()["started"] == len(traffic.answers)
    eventually(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
    assert node.api.status()["packet_path_allocations"] == 0


def test_the_same_thing_twice_and_a_dry_run_change_nothing(node, version):
    one = version("one")
    assert "would be on edge" in node.cli("deploy", one, "--dry-run")
    assert node.json("status")["deployments"] == []
    node.cli("deploy", one, "--drain", "1m")
    client = node.client()
    client.request(b"")
    assert node.cli("deploy", one).startswith("default/test: nothing changes\n")
    (planned,) = node.json("deploy", version("two"), "--dry-run", "--drain", "0")["chains"]
    assert re.fullmatch(r"bundle \S+ -> \S+,drain 60s -> 0s", ",".join(planned["changes"]))
    assert (node.deployment()["revision"], node.word()) == (1, "one")
    assert len(list(node.home.glob("state/bundles/*"))) == 1
    node.cli("deploy", one, "--drain", "0")  # a new setting alone starts nothing anew
    assert (node.deployment()["revision"], client.request(b"")) == (2, b"one 2")


def test_a_version_that_cannot_start_or_crashes_leaves_the_old_one(node, version):
    node.cli("deploy", version("one"))
    old = node.client()
    old.request(b"")
    node.cli("deploy", version("good"), *QUICK)
    said = node.cli("deploy", version("two", "init"), status=1)
    assert "in its init, stage version" in said
    assert "version.c:" in said
    assert len(node.deployment()["history"]) == 2

    with Traffic(lambda: poke(node.client()), 0.02):
        said = node.cli("deploy", version("two", "message"), "--watch", "1m", status=1)
    assert re.search(r"revision 3 of default/test failed on edge: it crashed on \d+ of", said)
    assert said.endswith("Revision 2 stays.\n")
    assert (old.request(b""), node.word()) == (b"one 2", "good")
    assert re.search(r"\n3 .* on edge: it crashed", node.cli("status", "test"))
    assert "crashed: it" in node.cli("logs", "test")


def test_rollback(node, version):
    node.cli("deploy", version("one"), *QUICK)
    assert "has no earlier bundle" in node.cli("rollback", "test", status=1)
    for word in ("two", "three"):
        node.cli("deploy", version(word))
    node.stop()
    node.start().cli("rollback", "test")
    assert node.word() == "two"
    node.cli("rollback", "test", "--to", "1")
    assert node.word() == "one"
    assert "no revision 9" in node.cli("rollback", "test", "--to", "9", status=1)
    assert "Did you mean `test`?" in node.cli("rollback", "tset", status=1)

    with node.background("deploy", version("slow"), "--watch", "5m") as deploying:
        eventually(lambda: node.word() == "slow")
        assert "the rollout of revision 6 stops" in node.cli("rollback", "test")
        assert "failed as it was rolled back" in deploying.stdout.read()
    assert (deploying.returncode, node.word()) == (1, "one")


def test_secrets_change_together_and_outlast_a_rollback(node, chain, tmp_path):
    first, second = (certificate(tmp_path, name) for name in ("first", "second"))

    def web(**keys):
        return chain("tcp", {"use": "tls", "with": first}, "echo", listen="tcp/7000", **keys)

    def is_served(pair):
        context = ssl.create_default_context(cafile=pair["cert"])
        with context.wrap_socket(
            node.socket(kind=socket.SOCK_STREAM), server_hostname=Path(pair["cert"]).stem
        ):
            return True

    assert "secret test.key1: new" in node.cli("deploy", web(), *QUICK)
    node.cli("deploy", web(max_clients=9))
    assert is_served(first)
    key, cert = f"test.key1={second['key']}", f"test.cert1={second['cert']}"
    assert "second.key): the key does not match the certificate" in node.cli(
        "secret", "set", key, status=1
    )
    assert "nothing changes" in node.cli("deploy", web(max_clients=9))
    assert "revision 3 is live" in node.cli("secret", "set", key, cert)
    assert is_served(second)
    assert "test.key1: stays as it was set" in node.cli("deploy", web(max_clients=9))
    assert "Did you mean `test.key1`?" in node.cli(
        "secret", "set", key.replace("1=", "="), "--dry-run"
    )
    node.cli("rollback", "test")
    node.kill()
    node.start()
    assert is_served(second)
    assert [it["chains"] for it in node.json("secret", "list")] == [["default/test"]] * 2
    assert "is used by default/test" in node.cli("secret", "remove", "test.key1", status=1)

    files = [node.log, *(it for it in node.home.glob("state/**/*") if it.is_file())]
    everything = (
        b"".join(map(Path.read_bytes, files)) + node.cli("status", "test", "--json").encode()
    )
    for pair in (first, second):
        assert Path(pair["key"]).read_bytes().splitlines()[2] not in everything
    node.cli("remove", "test")
    node.cli("secret", "remove", "test.key1", "test.cert1")
    assert node.json("secret", "list") == []


def test_a_secret_that_is_missing_unused_or_was_not_rolled_out(node, version, tmp_path):
    (file := tmp_path / "word").write_text("hidden")
    named = version({"secret": "word"})
    assert "needs the secret `word`" in node.cli("deploy", named, status=1)
    assert "does not use the secret `wrod`" in node.cli(
        "deploy", named, "--secret", f"wrod={file}", status=1
    )
    node.cli("secret", "set", f"word={file}")
    node.cli("deploy", named, "--watch", "5m")
    assert node.word() == "hidden"

    file.write_text("newer")
    with node.background("secret", "set", f"word={file}"):
        eventually(lambda: node.deployment()["target"])
        node.cli("rollback", "test")
    assert node.word() == "hidden"
    with node.background("secret", "set", f"word={file}") as again:
        eventually(lambda: node.word() == "newer")
        again.kill()


def test_subscribers_and_the_plugin_outlast_updates_and_restarts(node, version):
    node.cli("deploy", version("first", name="first", listen="udp/7001"))
    node.cli("deploy", version("one"), *QUICK)
    node.cli("remove", "first")
    node.cli("client", "set", "test", "shop", "127.9.0.0/16", "--with", "version.word=own")
    assert "both have" in node.cli("client", "set", "test", "other", "127.9.0.0/16", status=1)
    assert "Subscribers need" in node.cli("deploy", version("two", instance="shared"), status=1)
    node.cli("plugin", "load", "by-prefix")
    node.cli("plugin", "set", "prefixes", "127.8.0.0/16", "drop")
    node.cli("plugin", "set", "prefixes", "127.0.0.0/8", "test")
    node.cli("deploy", version("two"))
    node.kill()
    node.start()
    assert Client(node.socket(source="127.9.0.1")).request(b"") == b"own 1"
    assert Client(node.socket(source="127.7.0.1")).request(b"") == b"two 1"
    (dropped := Client(node.socket(source="127.8.0.1"))).send(b"")
    assert_silent(dropped)
    assert list(node.json("client", "list", "test")) == ["shop"]


def test_a_middlebox_is_updated_in_place_and_restored_before_any_frame_passes(
    nodes, middlebox, wire
):
    node = nodes(prefix=wire.prefix(wire.edge), interface="far", uplink="up0").start()
    server, old = wire.server(), wire.client()
    node.cli("deploy", middlebox("monitor"), *QUICK)
    there_and_back(old, server)
    node.cli("deploy", middlebox({"use": "firewall", "with": {"rules": [{"action": "drop"}]}}))
    there_and_back(old, server)
    with Traffic(lambda: poke(wire.client(number=2)), 0.02):
        node.stop()
        node.start()
    eventually(lambda: node.row()["drops"]["filtered"])
    server.settimeout(0.1)
    with pytest.raises(TimeoutError):
        server.recv(10)


def test_kill_at_random_points_of_a_deploy(node, version, tmp_path):
    """Each version has its word in a secret and its name in its port, so a mixture would show."""
    words, rng = ("one", "two"), random.Random(1)
    uploads = {}
    for number, word in enumerate(words):
        bundle = tmp_path / f"{word}.bundle"
        cli(
            "build",
            version({"secret": "word"}, listen=["udp/7000", f"udp/{7001 + number}"]),
            "-o",
            bundle,
        )
        uploads[word] = form(
            {"secrets": {"word": word}, "watch_ns": 10**7, "drain_ns": 0}, bundle.read_bytes()
        )

    def deploy(word):
        node.api.call("PUT", "/v1/chains/default/test", uploads[word])
        return eventually(lambda: node.deployment()["state"] == "live")

    deploy("one")
    start = time.monotonic()
    deploy("two")
    seconds, served, outcomes = time.monotonic() - start, "two", set()
    for _ in range(repeats(100)):
        wanted, engine = words[served == "one"], node.api.status()["pid"]
        victim = rng.choice([engine, node.agent_pid(), node.process.pid])
        with ThreadPoolExecutor(1) as thread:
            deploying = thread.submit(deploy, wanted)
            time.sleep(rng.uniform(0, 1.2 * seconds))
            os.kill(victim, signal.SIGKILL)
            node.process.wait()
            assert isinstance(deploying.exception(), Mistake | None)
        node.kill()
        assert node.start().word() in words
        assert not is_alive(engine)
        eventually(
            lambda: node.deployment()["state"] == "live" and not node.row()["older_versions"]
        )
        served = node.word()
        assert node.row()["listen"][1] == f"udp/{7001 + words.index(served)}"
        assert served == wanted or deploying.exception()
        outcomes.add(served == wanted)
    assert outcomes == {True, False}
    assert len(list(node.home.glob("state/bundles/*"))) == 2


def test_a_full_disk(nodes, version, tmp_path):
    need(os.geteuid() == 0, "mounting needs root")
    node = nodes()
    (state := node.home / "state").mkdir()
    tool("mount", "-t", "tmpfs", "-o", "size=8m", "edgectl", state)
    node.callback(tool, "umount", "--lazy", state)
    node.start().cli("deploy", version("one"), *QUICK)
    others = [f"other{n}" for n in range(3)]
    for port, name in enumerate(others, 7001):
        node.cli("deploy", version("other", name=name, listen=f"udp/{port}"))
    node.cli("client", "set", others[0], "shop", "127.9.0.0/16", "--with", "version.word=own")
    token = node.cli("token", "create", "--operator").strip()

    def fill():
        tool(
            "dd",
            "if=/dev/zero",
            f"of={state}/filler",
            "bs=4k",
            "oflag=append",
            "conv=notrunc",
            status=1,
        )

    for name in others:
        fill()
        for _ in range(10):  # none of these may spend the room that is kept for removals
            for method, path in (("PUT", "test"), ("DELETE", "unknown")):
                with pytest.raises(Refused) as refused:
                    node.api.call(method, f"/v1/chains/default/{path}", {})
            fill()
        assert refused.value.status == 507
        node.cli("remove", name)
    fill()
    node.cli("token", "revoke", token)
    assert (state / "reserve").stat().st_size > 3 << 20
    fill()
    assert re.search(
        "(No space left|disk is full).*\nNothing was changed",
        node.cli("deploy", version("two"), status=1),
    )
    assert node.word() == "one"
    node.kill()
    assert node.start().word() == "one"
    assert [it["name"] for it in node.json("status")["deployments"]] == ["test"]
    (state / "filler").unlink()
    node.cli("deploy", version("two"))
    assert node.word() == "two"


def test_health_and_a_damaged_bundle(nodes, version):
    node = nodes()
    address = node.settings["health"] = f"{node.address}:8080"
    node.start().cli("deploy", version("one"))
    assert (health(address), health(address, "/health/default/test")) == ("ready", "ready")
    assert health(address, "/health/other") == "not ready"
    assert "draining" in node.cli("hosts", "drain")
    node.stop()
    node.start()
    assert (health(address), health(address, "/health/test"), node.word()) == (
        "draining",
        "draining",
        "one",
    )
    node.cli("hosts", "resume", "edge")
    node.stop()

    (bundle,) = node.home.glob("state/bundles/*")
    bundle.write_bytes(bundle.read_bytes().replace(b"ELF", b"FLE"))
    node.start()
    assert health(address) == "not ready"
    eventually(lambda: "is damaged" in node.cli("status", "test"))
    assert "another try on edge" in node.cli("deploy", version("one"))
    assert (health(address), node.word()) == ("ready", "one")


def test_privileges_are_given_up(nodes, version):
    need(os.geteuid() == 0, "only root has them")
    node = nodes()
    node.env["EDGECTL_FIRECRACKER"] = ""
    node.start().cli("deploy", version("one", listen="udp/700"))
    assert node.word(700) == "one"
    check_privileges(node)
    node.cli("reload")
    node.cli("deploy", version("two", name="other", listen="udp/701"))
    assert node.word(701) == "two"
    check_privileges(node)


def check_privileges(node):
    bind_and_nice = 1 << 10 | 1 << 23
    for pid, kept in ((node.agent_pid(), 0), (node.api.status()["pid"], bind_and_nice)):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):
                facts = dict(
                    line.split(":") for line in (thread / "status").read_text().splitlines()
                )
                assert (int(facts["CapPrm"], 16) & ~kept, int(facts["NoNewPrivs"])) == (0, 1)


def test_metrics_and_logs_are_for_machines(node, version):
    node.cli("deploy", version("one"))
    for _ in range(3):
        node.client().request(b"log")
    eventually(lambda: node.log.read_text().count("said by one") == 6)
    records = [json.loads(line) for line in node.log.read_text().splitlines()]
    assert all({"time", "level", "message"} <= it.keys() for it in records)
    with node.api.request("GET", "/v1/metrics") as response:
        text = response.read()
    assert tool("promtool", "check", "metrics", input=text) == ""
    samples, chain = node.samples(), ("test", "default")
    for name in ("started_total", "latency_seconds_count"):
        assert samples[f"edgectl_{name}", *chain] == 3
    # The sum lies between what the buckets' lower and upper ends allow.
    ends = sorted((float(key[2]), n) for key, n in samples.items() if key[0].endswith("_bucket"))
    spans = [(low, high, n - before) for (low, before), (high, n) in pairwise([(0, 0), *ends])]
    least, most = (sum(span[at] * span[2] for span in spans if span[2]) for at in (0, 1))
    assert least < samples["edgectl_latency_seconds_sum", *chain] <= most
    drops = {key[2]: n for key, n in samples.items() if key[0] == "edgectl_drops_total"}
    assert drops == node.row()["drops"]
    assert drops["filtered"] == 0
    labels = {b"tenant", b"chain", b"le", b"state", b"reason", b"class"}
    assert set(re.findall(rb'(\w+)="', text)) == labels


def test_mistakes(nodes, serve, version, edgectl, tmp_path):
    node = nodes(labels={"site": "paris"}).start()
    assert "edge: it has no label site=rome" in node.cli(
        "deploy", version("one"), "--label", "site=rome", status=1
    )
    assert "it has no interface" in node.cli("deploy", ROOT / "chains/ping.yaml", status=1)
    assert "has no unit" in node.cli("deploy", version("one"), "--drain", "5", status=2)
    said = node.cli("deploy", version("one"), "--replicas", "2", status=1)
    assert "revision 1 of default/test reached 1 of 2 hosts: edge" in said
    assert "another host is running" in edgectl("serve", home=node.home, status=1)
    assert "`edgectl serve`" in cli(
        "deploy", version("one"), home=serve(version("one")).home, status=1
    )

    node.stop()
    (tmp_path / "other.key").write_text("x" * 40)
    node.file.write_text("secrets_key: other.key")
    assert "sealed with another key" in edgectl("serve", node.file, home=node.home, status=1)
    with closing(sqlite3.connect(node.home / "state/host.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    assert "has format 99" in edgectl("serve", home=node.home, status=1)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("name: a\nlables: {}", "2: error: unknown key `lables`\nDid you mean `labels`?"),
        ("secrets_key: host.yaml", "is shorter than 32 characters"),
        ("api: {listen: 0.0.0.0:7443, cert: host.yaml, key: host.yaml}", "They must be PEM"),
        ("health: 8080", "1: error: `health`: `8080` is not an address and a port"),
        ("api:\n  listen: 0.0.0.0:7443", "1: error: `cert` is missing"),
        ("\nquotas: nowhere.yaml", "2: error: `quotas`: there is no file"),
        (
            "pool:\n  etcd: {endpoints: etcd:2379}",
            "2: error: `endpoints`: `etcd:2379` cannot be used",
        ),
        (
            "pool:\n  etcd: {endpoints: 'http://a', compact: flase}",
            "2: error: `compact`: `flase` is not known\nDid you mean `false`?",
        ),
        (
            "pool: {etcd: {endpoints: 'http://a'}, registry: {url: 'http://b/c'}}",
            "needs `secrets_key",
        ),
    ],
)
def test_mistakes_in_the_host_s_file(tmp_path, text, said):
    (tmp_path / "host.yaml").write_text(text)
    assert said in cli("serve", tmp_path / "host.yaml", "--check", status=1)
