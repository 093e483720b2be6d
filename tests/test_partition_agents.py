"""How agents share out partitions, on a real etcd and with scripted daemons."""

import asyncio
import functools
import json
import urllib.request
from base64 import b64encode

import pytest
from hosts import etcd, loopback
from scripted_agents import MOVED, NEEDS, PER_KEY, Agents

from edgectl._internal.agent.api.pooled_keys import kept_data
from edgectl._internal.agent.api.pooled_keys.owners import Owners
from edgectl._internal.agent.api.tokens import LOCAL
from edgectl._internal.agent.partitions import mover
from edgectl._internal.agent.problems import Busy, Problem, Unavailable

APP = "default/app"
REFUSED = {"outcome": "refused", "instances": 0, "pause_ns": 0, "reason": "it has no AVX"}


@pytest.fixture(scope="module")
def etcd_url(tmp_path_factory):
    with etcd(tmp_path_factory.mktemp("etcd"), loopback()) as service:
        yield service.start().url


@pytest.fixture
def agents(tmp_path, etcd_url, monkeypatch):
    monkeypatch.setattr(mover, "_SETTLE", 0.05)
    monkeypatch.setattr(mover, "_FIRST_RETRY", 0.3)
    return Agents(tmp_path, etcd_url)


def in_a_loop(test):
    @functools.wraps(test)
    def run(agents, **fixtures):
        async def main():
            async with agents:
                await test(agents, **fixtures)

        asyncio.run(main())

    return run


def ask_etcd(url, route, body):
    with urllib.request.urlopen(f"{url}/v3/{route}", json.dumps(body).encode()) as answer:
        return json.load(answer)


async def serving(agents, names, **policy):
    hosts = [await agents.start(name) for name in names]
    await agents.deploy(APP, **policy)
    await agents.until(lambda: None not in agents.any.partitions.owners(APP))
    await agents.until(lambda: agents.any.store.get("chains", APP)["current"])
    return hosts


def entries(agents):
    return agents.any.partitions.link.table(APP)


@in_a_loop
async def test_writes_to_etcd_are_a_few_for_each_chain_and_none_at_rest(agents):
    a, _ = [await agents.start(name) for name in "ab"]
    chains = [f"default/app{n}" for n in range(100)]
    writes = []
    a.store.listeners.append(lambda kind, name: kind == "partitions" and writes.append(name))

    async def count_writes(*shares):
        for chain in chains:
            await agents.until_shares(chain, *shares)
        count = len(writes)
        writes.clear()
        return count / len(chains)

    for start in range(0, len(chains), 50):
        await agents.deploy(*chains[start : start + 50])
    assert await count_writes(32, 32) == 1
    assert not a.daemon.bodies("/move/keys")
    c = await agents.start("c")
    # Each of two sources marks its moves, and records them: once more if they took over a second.
    assert 4 <= await count_writes(22, 21, 21) < 5
    moves = [len(agents[name].daemon.bodies("/move/keys")) for name in "abc"]
    assert (sum(moves), moves[2]) == (21 * len(chains), 0)
    assert len(json.dumps(c.store.get("partitions", chains[0]), separators=",:")) < 600
    await agents.stop("c")
    assert await count_writes(32, 32) == 1
    await asyncio.sleep(0.5)
    assert not writes


@in_a_loop
async def test_a_refused_partition_stays_in_its_epoch_and_is_tried_again(agents):
    a, _ = await serving(agents, "ab")
    stuck = a.partitions.owners(APP).index("a")

    async def refuse_one(body):
        return REFUSED if body["partition"] == stuck else MOVED

    a.daemon.replies["/move/keys"] = refuse_one
    report = await agents.until(await agents.drain("a"))
    assert (report["partitions"], report["keys"], report["uncertain"]) == (31, 31, 0)
    why = {"chain": APP, "partitions": 1, "clients": 0, "reason": "to b: it has no AVX"}
    assert report["stayed"] == [why]
    assert (entries(agents)[stuck].owner.host, entries(agents)[stuck].epoch) == ("a", 1)
    for request in a.daemon.bodies("/keyspace")[1:]:
        assert request["owners"][stuck]["host"] == "a"

    a.daemon.replies["/move/keys"] = MOVED
    await agents.until(lambda: agents.shares(APP) == {"b": 64})
    await agents.until(lambda: a.store.get("drains", "a")["stayed"] == [])


@in_a_loop
async def test_a_silent_target_is_asked_only_a_few_times_and_busy_keys_hold_up_no_others(
    agents, monkeypatch
):
    monkeypatch.setattr(mover, "_SLOW", 0.05)
    a, _ = await serving(agents, "ab")
    slow = [it for it, owner in enumerate(a.partitions.owners(APP)) if owner == "a"]

    async def refuse_slowly(body):
        if body["partition"] not in slow:
            return MOVED
        await asyncio.sleep(0.06)
        return REFUSED

    a.daemon.replies["/move/keys"] = refuse_slowly
    report = await agents.until(await agents.drain("a"))
    assert [it["partitions"] for it in report["stayed"] if "not tried" in it["reason"]] == [29]
    del slow[3:]
    await agents.until(lambda: agents.shares(APP) == {"a": 3, "b": 61})


@in_a_loop
async def test_the_source_gives_an_uncertain_move_up_before_etcd_hears_of_it(agents):
    a, b = await serving(agents, "ab")
    first = a.partitions.owners(APP).index("a")
    source_when_told = []

    async def lose_one(body):
        if body["partition"] == first:
            raise Unavailable("this host's daemon does not answer")
        return MOVED

    async def take_a_while(_):
        await asyncio.sleep(0.1)

    async def note(body):
        if body["owners"][first]["host"] == "b":
            source_when_told.append(a.daemon.owners[APP][first])

    await agents.until(lambda: all(b.daemon.owners[APP]))
    a.daemon.replies |= {"/move/keys": lose_one, "/keyspace": take_a_while}
    b.daemon.replies["/keyspace"] = note
    assert (await agents.until(await agents.drain("a")))["uncertain"] == 1
    assert source_when_told[0] == {"host": "b", "epoch": 2}


@in_a_loop
async def test_after_a_lapse_the_daemon_gets_the_tables_before_a_lease(agents, etcd_url):
    agents.lease = "4s"
    _, b = await serving(agents, "ab")
    await agents.until(lambda: b.daemon.has_lease() and all(b.daemon.owners[APP]))
    is_slow, leases = asyncio.Event(), []

    async def hang(_):
        await is_slow.wait()

    async def note(body):
        owns = any(it["host"] == "b" and it["epoch"] == 1 for it in b.daemon.owners[APP])
        leases.append((body["until_ns"] > 0, owns))

    b.daemon.replies |= {"/keyspace": hang}
    # This is what etcd does to a host that is cut off. The host then rejoins with a new lease.
    ask_etcd(etcd_url, "lease/revoke", {"ID": b.store.hand_over()["lease"]})
    await agents.until(lambda: agents.shares(APP) == {"a": 64} and not b.daemon.has_lease())
    b.daemon.replies["/lease"] = note
    await agents.until(lambda: b.store.lease_deadline_ns)
    await asyncio.sleep(0.3)
    is_slow.set()
    await agents.until(b.daemon.has_lease)
    assert (True, True) not in leases
    await agents.until_shares(APP, 32, 32)


@in_a_loop
async def test_a_host_that_nobody_has_replaced_keeps_its_epochs(agents, etcd_url):
    agents.lease = "4s"
    (a,) = await serving(agents, "a")
    await agents.until(a.daemon.has_lease)
    before, told = entries(agents), len(a.daemon.bodies("/keyspace"))
    ask_etcd(etcd_url, "lease/revoke", {"ID": a.store.hand_over()["lease"]})
    await agents.until(lambda: not a.daemon.has_lease())
    await agents.until(a.daemon.has_lease)
    assert entries(agents) == before
    assert all(all(it["owners"]) for it in a.daemon.bodies("/keyspace")[told:])


@in_a_loop
async def test_a_takeover_fails_if_the_owner_is_back_before_it_is_written(agents, etcd_url):
    agents.lease = "4s"
    a, b = await serving(agents, "ab")
    before, commit, outcomes = entries(agents), a.store.commit, []

    async def commit_late(read, written):
        if ("partitions", APP) in written:
            await agents.until(lambda: not b.store.lease_deadline_ns)
            await agents.until(lambda: b.store.lease_deadline_ns)
            outcomes.append(await commit(read, written))
            return outcomes[-1]
        return await commit(read, written)

    a.store.commit = commit_late
    ask_etcd(etcd_url, "lease/revoke", {"ID": b.store.hand_over()["lease"]})
    assert await agents.until(lambda: outcomes) == [False]
    assert entries(agents) == before


@in_a_loop
async def test_a_late_write_cannot_bring_an_earlier_presence_back(agents, etcd_url):
    store = (await agents.start("a")).store
    held_up = []

    async def hold_up(route, body):
        held_up.append((route, body))
        await asyncio.Event().wait()

    store._client.call_repeatable = hold_up
    store.announce(("hosts", "a"), store.get("hosts", "a") | {"memory_used": 1})
    await agents.until(lambda: held_up)
    await agents.kill("a")
    await agents.start("a")
    assert not ask_etcd(etcd_url, *held_up[0]).get("succeeded")


@in_a_loop
async def test_a_restart_voids_a_host_s_partitions_and_a_reload_does_not(agents):
    a, b = await serving(agents, "ab")
    before, lapses = entries(agents), []
    a.store.listeners.append(lambda *_: a.store.get("hosts", "b") or lapses.append("b"))
    await agents.until(lambda: all(b.daemon.owners[APP]))

    state = json.loads(json.dumps(b.store.hand_over()))
    await agents.kill("b")
    b.daemon.requests.clear()
    b = await agents.start("b", b.daemon, state)
    await agents.until(lambda: b.daemon.bodies("/lease"))
    assert b.store.hand_over()["lease"] == state["lease"]
    assert all(it["until_ns"] for it in b.daemon.bodies("/lease"))
    assert all(all(it["owners"]) for it in b.daemon.bodies("/keyspace"))
    assert entries(agents) == before

    await agents.kill("b")
    b = await agents.start("b")
    await agents.until(
        lambda: all(it not in before or it.owner.host == "a" for it in entries(agents))
    )
    await agents.until_shares(APP, 32, 32)
    for request in b.daemon.bodies("/keyspace"):
        assert {"host": "b", "epoch": 1} not in request["owners"]
    assert not lapses, "the takeover has waited for the old lease"


@in_a_loop
async def test_a_stop_moves_keys_away_and_fences_before_it_revokes(agents):
    hosts = {it.name: it for it in await serving(agents, "ab", replicas=1)}
    owner = hosts.pop(agents.any.partitions.owners(APP)[0])
    ((other, survivor),) = hosts.items()

    async def refuse_at_first(_):
        return REFUSED if len(owner.daemon.bodies("/move/keys")) <= 10 else MOVED

    owner.daemon.replies["/move/keys"] = refuse_at_first
    await owner.partitions.leave()
    assert len(owner.daemon.bodies("/move/keys")) == 74
    await agents.stop(owner.name)
    await agents.until(lambda: agents.shares(APP) == {other: 64})

    await agents.until(lambda: survivor.daemon.has_lease() and all(survivor.daemon.owners[APP]))
    await survivor.partitions.leave()  # its keys have nowhere to go
    await agents.stop(other)
    assert not survivor.daemon.has_lease()


@in_a_loop
async def test_nothing_moves_for_balance_during_a_rollout(agents):
    a, b = await serving(agents, "ab")
    may_load = asyncio.Event()

    async def load_late(_):
        await may_load.wait()
        return {"slot": 1, "memory": 1}

    b.daemon.replies["/load"] = load_late
    await agents.deploy(APP, digest="sha256:2", batch=3)
    await agents.until(lambda: len(a.daemon.bodies("/switch")) == 2)
    c = await agents.start("c")
    await agents.until(lambda: c.store.get("reports", f"{APP}/c"))
    report = await agents.drain("b")
    await asyncio.sleep(0.5)
    assert agents.shares(APP) == {"a": 32, "b": 32}
    assert not report()
    may_load.set()
    assert (await agents.until(report))["partitions"] == 32
    await agents.until(lambda: agents.shares(APP) == {"a": 32, "c": 32})


@in_a_loop
async def test_a_drain_s_target_gets_the_replica_the_keys_and_later_clients(agents):
    await serving(agents, "abcd", replicas=2)
    source, other = sorted(agents.any.store.get("chains", APP)["seats"])
    await agents.deploy("default/front", needs=NEEDS)
    daemon = agents[source].daemon
    row = {"tenant": "default", "name": "front", "instance": "per-client"}

    async def move_clients(_):
        moved, row["instances"] = row["instances"], 0
        return {"moved": moved, "uncertain": 0, "pause_ns": 1, "stayed": {}}

    row |= {"instances": 3, "started": 3}
    daemon.replies["/v1/status"]["chains"] = [row]
    daemon.replies["/move/clients"] = move_clients
    to = max({*"abcd"} - {source, other})
    report = await agents.drain(source, to)
    assert (await agents.until(report))["clients"] == 3
    await agents.until(lambda: agents.shares(APP) == {other: 32, to: 32})
    row |= {"instances": 1, "started": 4}
    await agents.until(lambda: report()["clients"] == 4)
    assert daemon.bodies("/move/clients") == [{"chain": "default/front", "to": to}] * 2


@in_a_loop
async def test_a_removed_chain_loses_its_owners_and_keeps_its_epochs(agents):
    a, b = await serving(agents, "ab")
    await a.store.transact(lambda it: it.put("chains", APP, None))
    await agents.until(lambda: not any(it.owner for it in entries(agents)))
    await agents.until(lambda: b.daemon.bodies("/keyspace/remove"))
    await agents.deploy(APP)
    await agents.until_shares(APP, 32, 32)
    assert min(it.epoch for it in entries(agents)) > 1

    def purge(transaction):
        for kind in ("chains", "keyspaces"):
            transaction.put(kind, APP, None)

    await a.store.transact(purge)
    await agents.until(lambda: not a.store.get("partitions", APP))


@in_a_loop
async def test_a_restart_passes_the_epochs_that_a_backup_of_etcd_lacks(agents):
    await serving(agents, "a")
    backup = agents.any.store.get("partitions", APP)
    for _ in range(2):
        await agents.stop("a")
        a = await agents.start("a")
        await agents.until_shares(APP, 64)
    latest = max(it.epoch for it in entries(agents))
    await a.store.transact(lambda it: it.put("partitions", APP, backup))
    await agents.until_shares(APP, 64)
    assert min(it.epoch for it in entries(agents)) > latest


@in_a_loop
async def test_kept_data_outlasts_a_stale_count_and_is_not_left_unremarked(agents, tmp_path):
    (tmp_path / "s3.key").write_text("secret")
    login = {"access_key": "id", "secret_key_file": str(tmp_path / "s3.key")}
    a = await agents.start("a", pool={"storage": {"url": "https://s3.example/one", **login}})
    needs = PER_KEY | {"storage": 1024}

    async def deploy_and_remove():
        assert not (await agents.deploy(APP, needs=needs))["notes"]
        await agents.until_shares(APP, 64)
        await agents.until(lambda: a.store.get("chains", APP)["current"])
        await a.store.transact(lambda it: it.put("chains", APP, None))
        await agents.until(lambda: not any(it.owner for it in entries(agents)))
        await agents.until(lambda: not kept_data.is_still_served(a.store, APP))

    async def count_slowly(_):
        await deploy_and_remove()
        return {"count": 0, "size": 0, "cost": 0}

    await deploy_and_remove()
    a.daemon.replies["/keys/stored"] = count_slowly
    owners = Owners(a, LOCAL, APP, a.store.get("keyspaces", APP)["store_id"])
    with pytest.raises(Busy, match="deployed and removed meanwhile"):
        await kept_data.purge(owners, if_empty=True)
    assert not a.daemon.bodies("/keys/purge")

    await agents.stop("a")
    await agents.start("a", pool={"storage": {"url": "https://s3.example/two", **login}})
    (note,) = (await agents.deploy(APP, needs=needs))["notes"]
    assert "will have only the data that is in https://s3.example/two" in note


@in_a_loop
async def test_a_chain_with_storage_needs_one_store_on_all_its_hosts(agents, tmp_path):
    (tmp_path / "s3.key").write_text("secret\n")
    needs = PER_KEY | {"storage": 1024}

    async def start(name, url=None):
        storage = {"url": url, "access_key": "id", "secret_key_file": str(tmp_path / "s3.key")}
        labels = {"side": "east" if name in "ab" else "west"}
        return await agents.start(name, labels=labels, pool={"storage": storage} if url else {})

    a = await start("a", "https://s3.example/bucket/some/prefix")
    (sent,) = a.daemon.bodies("/object-store")
    assert (sent["endpoint"], sent["bucket"]) == ("https://s3.example", "bucket")
    assert (sent["prefix"], sent["secret_key"]) == ("some/prefix", "secret")
    await start("b", "https://s3.example/other")
    await start("c")
    with pytest.raises(Problem, match=r"`pool\.storage` is not set on c"):
        await agents.deploy(APP, needs=needs)
    with pytest.raises(Problem, match=r"different stores: a has .*; b has .*/other"):
        await agents.deploy(APP, needs=needs, labels={"side": "east"})

    # Hosts that come later with another store, or with none, do not get the chain.
    for name in "bc":
        await agents.stop(name)
    await agents.until(lambda: len(a.store.values["hosts"]) == 1)
    await agents.deploy(APP, needs=needs)
    await start("b", "https://s3.example/other")
    await start("c")
    await agents.deploy("default/later")
    await agents.until_shares("default/later", 22, 21, 21)
    assert agents.shares(APP) == {"a": 64}
    assert len(a.daemon.bodies("/object-store/check")) == 1

    await agents.stop("a")
    a = await start("a", a.settings.pool.storage.url)
    await agents.until(lambda: agents.shares(APP) == {"a": 64})
    assert not a.daemon.bodies("/object-store/check")

    # Only a deploy takes a chain to another store.
    await agents.stop("a")
    a = await start("a", "https://s3.example/other")
    await agents.until(lambda: a.store.get("reports", f"{APP}/a"))
    await asyncio.sleep(0.2)
    assert agents.shares(APP) == {None: 64}
    plan = await agents.deploy(APP, needs=needs, labels={"side": "east"})
    assert "will have only the data that is in https://s3.example/other" in plan["notes"][0]
    await agents.until_shares(APP, 32, 32)


@in_a_loop
async def test_per_key_chains_wait_for_the_last_host_of_release_0_1_0(agents, etcd_url):
    store = (await agents.start("a")).store
    old = {key: it for key, it in store.get("members", "a").items() if key != "format"}
    pool = store.get("pool", "pool") | {"format": 1}
    await agents.stop("a")
    for key, value in (("members/old", old), ("pool/pool", pool)):
        pair = {"key": f"/edgectl/{agents.name}/{key}", "value": json.dumps(value)}
        ask_etcd(etcd_url, "kv/put", {k: b64encode(it.encode()).decode() for k, it in pair.items()})

    store = (await agents.start("a")).store
    with pytest.raises(Problem, match=r"host old runs release 0\.1\.0"):
        await agents.deploy(APP)
    await store.transact(lambda it: it.put("members", "old", None))
    assert store.get("pool", "pool")["format"] == 1
    await agents.deploy(APP)
    assert store.get("pool", "pool")["format"] == 2
