"""Per-key chains in a host pool, whose hosts do not share keys."""

import secrets

import pytest
from diaries import Visitor, app, files_in, front, tar_of
from hosts import certificate, cli, etcd, loopback, registry
from support import eventually

from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.rollout import homes
from edgectl._internal.agent.rollout.planner import PoolView


@pytest.fixture
def pair(nodes, tmp_path):
    address = loopback()
    with etcd(tmp_path, address) as store, registry(tmp_path, address) as bundles:
        pool = {"etcd": {"endpoints": store.start().url}, "registry": {"url": bundles.start().url}}
        (tmp_path / "secrets.key").write_text(secrets.token_hex(32))
        pair = [
            nodes(name, labels={"side": name}, workers=1, secrets_key="secrets.key", pool=pool)
            for name in ("east", "west")
        ]
        files = certificate(tmp_path, "pool", *(node.address for node in pair))
        for node in pair:
            node.settings["api"] = {"listen": f"{node.address}:7443", "ca": files["cert"], **files}
            node.spawn()
        for node in pair:
            node.await_ready()
        for node in pair:
            eventually(lambda: [it["state"] for it in node.json("hosts")] == ["live"] * 2)  # noqa: B023
        yield pair


def test_a_host_pool_with_a_leader_that_may_know_no_homes_is_refused():
    homes.check_members(PoolView({}, {"new": {"format": 2}}, {}, {}))
    with pytest.raises(Problem, match=r"host old runs release 0\.1\.0"):
        homes.check_members(PoolView({}, {"new": {"format": 2}, "old": {}}, {}, {}))


def test_a_per_key_chain_stays_with_its_data_and_any_host_reaches_that(pair, tmp_path):
    east, west = pair
    for options in ([], ["--replicas", 2]):
        assert "cannot be on 2 hosts" in east.cli("deploy", app(), *options, status=1)
    east.cli("deploy", app(), "--label", "side=west")
    assert "which is not on east" in east.cli("deploy", front())
    browser, room = Visitor(west), Visitor(west, "room")
    browser.put(b"mine")

    files = {str(n): secrets.token_bytes(60_000) for n in range(16)}
    east.cli("instances", "import", "app", "room", tar_of(tmp_path / "in.tar", files))
    assert room.get("7") == files["7"]
    east.cli("instances", "export", "app", "room", "-o", tmp_path / "out.tar")
    assert files_in(tmp_path / "out.tar") == files
    assert len(east.json("instances", "app")) == 2

    east.cli("deploy", app(), "--any-host", "--watch", 0)
    east.cli("hosts", "drain", "west")
    assert "default/app stays there" in cli.said
    assert [*east.deployment("default/app")["hosts"]] == ["west"]
    east.cli("hosts", "resume", "west")
    assert "2 keys" in east.cli("remove", "app", "--keep-data")
    move = ("deploy", app(), "--label", "side=east")
    assert "in the state folder of host west" in east.cli(*move, status=1)
    assert "is live on west\n" in east.cli("deploy", app())
    assert browser.get() == b"mine"

    east.cli("instances", "backup", "app", "-o", tmp_path / "backup")
    assert "is deleted" in east.cli("remove", "app", "--delete-data")
    east.cli(*move)
    west.cli("instances", "restore", "app", tmp_path / "backup")
    browser.address = east.address
    assert browser.get() == b"mine"

    # A lost host's chain waits for it, until the operator gives both up.
    east.stop()
    eventually(lambda: west.json("hosts")[0]["state"] == "lost")
    assert "which has the data of default/app, is lost" in west.cli("instances", "app", status=1)
    assert west.row("app") is None
    assert "is not deleted" in west.cli("remove", "app", "--delete-data", status=1)
    west.cli("hosts", "forget", "east")
    assert "is forgotten" in west.cli("remove", "app", "--delete-data")
    assert "is live on west\n" in west.cli("deploy", app())
