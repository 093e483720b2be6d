"""The order in which work runs, what is shed, and what is counted. Benchmarks do the timing."""

import json
import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest
from support import MICRO_VMS, REUSED, children, eventually, row, spin, under

TWO_GROUPS = ["through.c", {"source": "load.c", "group": "app"}]


@pytest.fixture
def several(serve, chain, isolation):
    """Serves a chain for each set of keys on one worker, and gives a client that each has met."""

    def several(*all_keys, stages=("load.c",)):
        ports = range(7000, 7000 + len(all_keys))
        paths = [
            chain("udp", *stages, name=f"c{port}", listen=f"udp/{port}", cpu_limit="60s", **keys)
            for port, keys in zip(ports, all_keys, strict=True)
        ]
        host = serve(*paths, isolation=isolation, workers=1)
        clients = [host.client(port) for port in ports]
        assert all(client.request(b"hi") == b"1" for client in clients)
        return host, *clients

    return several


def send_and_wait(host, client, data):
    def arrived():
        return host.status()["tenants"][0]["messages_in"]

    before = arrived()
    client.send(data)
    eventually(lambda: arrived() > before)


@under(*REUSED)
@pytest.mark.parametrize("stages", [["load.c"], TWO_GROUPS])
def test_the_earliest_deadline_runs_first(several, stages):
    keys = {"deadline": "900ms"}, {}, {"deadline": "400ms"}, {"deadline": "50ms"}
    host, *clients = several(*keys, stages=stages)
    host.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, host.process.pid, os.WSTOPPED)
    for client in clients:
        client.send(b"now")
    host.process.send_signal(signal.SIGCONT)
    times = [int(client.receive()) for client in clients]
    assert sorted(range(4), key=times.__getitem__) == [3, 1, 2, 0]


@under(*REUSED)
@pytest.mark.parametrize("stages", [["load.c"], TWO_GROUPS])
def test_an_earlier_deadline_preempts_and_a_later_one_waits(several, stages):
    keys = {"deadline": "30s"}, {"deadline": "50ms"}, {"deadline": "30s"}
    host, working, urgent, later = several(*keys, stages=stages)
    send_and_wait(host, working, b"work 300")
    later.send(b"hi")
    assert urgent.request(b"hi") == b"2"
    assert (row(host, 0)["messages_out"], row(host, 2)["messages_out"]) == (1, 1)
    assert (working.receive(30), later.receive()) == (b"2", b"2")
    assert (row(host)["preemptions"] > 0, row(host)["overruns"]) == (True, 0)


@under(*REUSED)
def test_a_batch_joins_only_messages_whose_deadlines_are_close(several):
    host, working, first, second = several(*[{"deadline": "30s"}] * 3)
    send_and_wait(host, working, b"work 300")
    for client in (first, second, first):
        send_and_wait(host, client, b"now")
        time.sleep(0.02)
    assert int(first.receive(30)) < int(second.receive()) < int(first.receive())


def test_met_and_missed_deadlines_are_counted(several):
    host, easy, impossible, _ = several({"deadline": "60s"}, {"deadline": "1us"}, {})
    assert (easy.request(b"work 14"), impossible.request(b"hi")) == (b"2", b"2")

    def counts():
        status = host.status()
        rows = *status["chains"], *status["tenants"]
        return [(it["deadlines_met"], it["deadlines_missed"]) for it in rows]

    eventually(lambda: counts() == [(2, 0), (0, 2), (0, 0), (2, 2)])
    assert sum(bucket["count"] for bucket in row(host)["latency"]) == 2
    assert row(host)["latency"][-1]["under_ns"] > 20_000_000
    easy.send(b"crash")
    eventually(lambda: counts()[0] == (2, 1))


@under(*REUSED)
def test_one_that_overruns_is_in_the_background_until_it_is_idle(several):
    host, hog, patient = several({"deadline": "5ms"}, {"deadline": "30s"})
    for times in (1, 2):
        send_and_wait(host, hog, b"work 190")
        assert patient.request(b"work 32") == b"%d" % (times + 1)
        assert (row(host)["overruns"], row(host)["messages_out"]) == (times, times)
        assert hog.receive(30) == b"%d" % (times + 1)


@under(*MICRO_VMS)
def test_a_micro_vm_is_favoured_only_while_it_has_work_in_time(start):
    host = start("spin.c", deadline="2s", cpu_limit="60s", pool={"warm": 1, "max": 1}, workers=1)

    def niceness():
        return [os.getpriority(os.PRIO_PGRP, pid) for pid in children(host.process.pid)]

    own, client = os.getpriority(os.PRIO_PROCESS, host.process.pid), host.client()
    assert (client.request(b"hi"), niceness()) == (b"1", [19])
    spin(host, client)
    eventually(lambda: niceness() == [own])
    eventually(lambda: (row(host)["overruns"], niceness()) == (1, [19]))


@under("process")
def test_an_instance_that_is_late_in_the_background_is_fed_no_more(several):
    host, client = several({"deadline": "5ms"})
    client.send(b"work 20000")
    eventually(lambda: row(host)["overruns"] and row(host)["cpu_ns"] > 20_000_000)
    client.send(b"hi")
    eventually(lambda: row(host)["drops"]["overload"] == 1)


@under(*REUSED)
def test_overload_is_shed_at_the_gateway_and_starves_no_other_chain(several):
    host, _, unhurried = several({"deadline": "20ms"}, {}, stages=TWO_GROUPS)
    clients = [host.client(7000) for _ in range(10)]
    unhurried.send(b"work 5")
    for _ in range(3000):
        for client in clients:
            client.send(b"work 1")
        time.sleep(0.002)
        if row(host, 1)["messages_out"] == 2 and row(host)["drops"]["overload"]:
            break
    else:
        pytest.fail("nothing was shed, or the other chain never ran")

    def accounted():
        it = row(host)
        return it["messages_in"] == it["messages_out"] + it["drops"]["overload"]

    eventually(accounted)
    assert host.client(7000).request(b"hi") == b"1"
    assert host.status()["packet_path_allocations"] == 0


@under("process")
def test_top(several, edgectl, monkeypatch):
    host, client, *_ = several({"deadline": "30s"}, {}, {"tenant": "acme"})
    for _ in range(2000):
        client.send(b"work 14")
    lines = edgectl("top", "--interval", "0.5", home=host.home).splitlines()
    names = [line.split()[0] for line in lines[2:]]
    assert names == ["TENANT/CHAIN", "default", "default/c7000", "default/c7001", "acme/c7002"]
    assert lines[4].split()[10] == "100.0%"
    samples = edgectl("top", "--json", "-n", "2", "--interval", "0.5", home=host.home).splitlines()
    busy, idle, _ = json.loads(samples[1])["chains"]
    assert 0 < busy["deadlines_met"] < 60
    assert busy["cpu"] > 0.1
    assert busy["p50_ns"] > 20_000_000
    assert (idle["cpu"], idle["p99_ns"], idle["instances"]) == (0, None, 1)

    monkeypatch.setenv("EDGECTL_HOME", str(host.home))
    screen, terminal = pty.openpty()
    command = [sys.executable, "-Pm", "edgectl", "top", "--interval", "0.1"]
    with subprocess.Popen(command, stdout=terminal) as top, os.fdopen(screen, "rb", 0) as shown:
        os.close(terminal)
        text = b""
        while text.count(b"\x1b[2J") < 3:
            text += shown.read(1000)
        host.close()
        with suppress(OSError):
            shown.read()
    assert top.returncode == 1
