"""The planner, against simulated hosts that fail, come back and answer in any order."""

import math
import random

import pytest

from edgectl._internal.agent.rollout.planner import PoolView as Pool
from edgectl._internal.agent.rollout.planner import why_unfit as misfit
from edgectl._internal.agent.store.records import placed_release as seated

NAME = "default/test"


def member(**own):
    common = {"labels": {}, "arch": "x86_64", "isolations": ["process"], "auto": "process"}
    return common | {"mode": "sockets", "memory": 100, "draining": False} | own


def release(revision, isolation="auto", memory=10, **policy):
    needs = {"platforms": ["x86_64-sandbox"], "isolation": isolation, "modes": ["sockets"]}
    return {
        **dict.fromkeys(("id", "digest", "time", "by"), str(revision)),
        "revision": revision,
        "needs": needs | {"memory": dict.fromkeys(("process", "kvm", "firecracker"), memory)},
        "policy": {"replicas": 0, "labels": {}, "batch": 0} | policy,
    }


class World:
    def __init__(self, members):
        self.members, self.chains, self.reports = members, {}, {}
        self.hosts = {name: {"memory_used": 0} for name in members}

    def deploy(self, target, name=NAME):
        empty = {"current": None, "seats": {}, "history": []}
        self.chains[name] = self.chains.get(name, empty) | {"target": target}

    def step(self):
        pool = Pool(self.chains, self.members, self.hosts, self.reports)
        for name in self.chains:
            self.chains[name] = pool.step(name)

    def answer(self, host, failing=None):
        for name, chain in self.chains.items():
            self.reports.pop(f"{name}/{host}", None)
            if host in self.hosts and (own := seated(chain, host)):
                error = "no" if own["revision"] == failing else None
                self.reports[f"{name}/{host}"] = {
                    "release": own["id"],
                    "error": error,
                    "memory": own["needs"]["memory"]["process"],
                }

    def settle(self, failing=None):
        for _ in range(3 * len(self.members) + 3):
            self.step()
            for host in self.members:
                self.answer(host, failing)
        return self.chains[NAME]


@pytest.mark.parametrize("seed", range(200))
def test_a_rollout_keeps_its_bounds_and_ends_in_one_version(seed):
    rng = random.Random(seed)
    world = World({f"h{n}": member() for n in range(rng.randint(1, 9))})
    policy = {"replicas": rng.randint(0, 4), "batch": rng.randint(0, 3)}
    world.deploy(release(1, **policy))
    world.settle()
    world.deploy(release(2, **policy))
    failing, is_calm = rng.choice([None, 2]), seed % 2
    count = min(policy["replicas"] or 99, len(world.members))
    for _ in range(60):
        host, before = rng.choice(list(world.members)), world.chains[NAME]
        if not is_calm and host != "h0" and rng.random() < 0.2 and not world.hosts.pop(host, None):
            world.hosts[host] = {"memory_used": 0}
        world.answer(host, failing)
        world.step()
        chain = world.chains[NAME]
        assert all(seated(chain, it) for it in chain["seats"])
        if is_calm:
            moving = [
                it
                for it, own in chain["seats"].items()
                if own == 2 and world.reports[f"{NAME}/{it}"]["release"] != "2"
            ]
            assert len(moving) <= (policy["batch"] or math.ceil(count / 4))
            assert chain["seats"].keys() == before["seats"].keys()
    chain = world.settle(failing)
    assert (chain["target"], chain["current"]["revision"]) == (None, 1 if failing else 2)
    assert set(chain["seats"].values()) == {chain["current"]["revision"]}
    assert len(chain["seats"].keys() & world.hosts) == min(
        policy["replicas"] or 99, len(world.hosts)
    )
    assert world.settle(failing) == chain


def test_a_host_must_fit():
    wanted = release(1, labels={"site": "a"})
    assert misfit(wanted, member(labels={"site": "a", "more": "b"})) is None
    assert "no label site=a" in misfit(wanted, member(labels={"site": "b"}))
    assert "no image for aarch64-sandbox" in misfit(release(1), member(arch="aarch64"))
    assert "kvm does not work" in misfit(release(1, "kvm"), member())
    assert "no image for x86_64-firecracker" in misfit(
        release(1), member(auto="firecracker", isolations=["firecracker"])
    )
    assert "needs `address`" in misfit(release(1), member(mode="endpoint"))


def test_chains_are_spread_and_never_overfill_a_host():
    world = World({"a": member(), "b": member(), "busy": member()})
    world.hosts["busy"]["memory_used"] = 80
    for name in (NAME, *"12345"):
        world.deploy(release(1, memory=40, replicas=1), name)
    world.settle()
    assert sorted(host for it in world.chains.values() for host in it["seats"]) == [*"aabb"]


@pytest.mark.parametrize("trouble", ["draining", "failing"])
def test_a_seat_is_given_up_only_once_another_host_serves(trouble):
    world = World({"a": member(), "b": member()})
    world.deploy(release(1, replicas=1))
    (first,) = world.settle()["seats"]
    world.members[first]["draining"] = trouble == "draining"
    world.answer(first, failing=int(trouble == "failing"))
    for _ in range(3):
        world.step()
    assert len(world.chains[NAME]["seats"]) == 2
    world.answer(other := "ab"[first == "a"])
    world.step()
    assert list(world.chains[NAME]["seats"]) == [other]
