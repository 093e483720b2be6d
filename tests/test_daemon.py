"""The daemon as a process: its health, its log, and its own memory."""

import ctypes
import os
import re
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from hosts import bundled
from support import eventually, need, row

from edgectl._internal.client.api import Api, Refused

PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT = 17, 0x4206, 0x4207
ALL_THREADS = 0x40000000


def test_health_shows_that_every_worker_is_turning(serve, chain):
    host = serve(chain("udp", "echo"), isolation="process", workers=2)
    api, ptrace = Api(host.home / "run"), ctypes.CDLL(None).ptrace
    threads = Path(f"/proc/{host.process.pid}/task").iterdir()
    worker = max(int(it.name) for it in threads if (it / "comm").read_text() == "worker\n")
    assert api.get("/health") is None
    need(ptrace(PTRACE_SEIZE, worker, None, None) == 0, "ptrace is forbidden", obtainable=False)
    try:
        assert ptrace(PTRACE_INTERRUPT, worker, None, None) == 0
        os.waitpid(worker, ALL_THREADS)
        with pytest.raises(Refused, match=r"worker \d has not answered"):
            api.get("/health")
    finally:
        ptrace(PTRACE_DETACH, worker, None, None)
    assert api.get("/health") is None


def test_a_log_that_cannot_be_written_is_counted_and_ends_nothing(serve, chain):
    full_disk = ["sh", "-c", 'exec "$@" 2>/dev/full', "sh"]
    host = serve(chain("udp", "load.c"), isolation="process", prefix=full_disk)
    client = host.client()
    for _ in range(5):
        client.request(b"log")
    eventually(lambda: host.status()["log_lines_lost"] == 5)
    assert (len(host.logs()), row(host)["crashed"]) == (5, 0)


def test_deploys_leave_no_memory_behind(nodes, chain, tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "large.bin").write_bytes(os.urandom(4 << 20))
    static = {"use": "static", "with": {"root": str(site)}}
    versions = [
        bundled(chain("tcp", "http", static, listen="tcp/7000", max_clients=count), "process")
        for count in (100_000, 100_001)
    ]
    node = nodes().start()
    status = Path(f"/proc/{node.api.status()['pid']}/status")

    def heap():
        return int(re.findall(r"RssAnon:\s+(\d+)", status.read_text())[0]) << 10

    sizes = []
    for number in range(14):
        node.cli("deploy", versions[number % 2], "--watch", "0")
        sizes.append(heap())
    eventually(lambda: heap() < sizes[1] + (8 << 20))


def test_no_thread_of_a_serving_daemon_takes_a_stop_before_it_has_cleaned_up(node):
    threads = Path(f"/proc/{node.api.status()['pid']}/task").iterdir()
    for thread in threads:
        with suppress(FileNotFoundError, ProcessLookupError):  # a request's thread may have ended
            status = (thread / "status").read_text()
            blocked = int(re.findall(r"SigBlk:\s+(\w+)", status)[0], 16)
            assert blocked >> (signal.SIGTERM - 1) & 1 or "Name:\tsignals" in status, status
    node.stop()
