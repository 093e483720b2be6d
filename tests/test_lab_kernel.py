"""What only the lab VM's kernel shows: it is older than 6.13, and its settings may be changed."""

import re

import pytest
from in_lab import only_in_lab
from support import eventually, row, tool, under

pytestmark = only_in_lab

# KVM_RUN calls the first for a processor that its thread has not run last, and then the second if
# any other thread has run that processor. A worker has no other cause to call either.
THREAD_CHANGE, GRACE_PERIOD = "get_task_pid", "synchronize_rcu"


@pytest.fixture
def calls_by_workers(tmp_path):
    """Counts the calls that worker threads have made to each of those two kernel functions."""
    (tracing := tmp_path / "tracing").mkdir()
    tool("mount", "-t", "tracefs", "tracefs", tracing)
    probes = "".join(f"p:lab/{name} {name}\n" for name in (THREAD_CHANGE, GRACE_PERIOD))
    (tracing / "kprobe_events").write_text(probes)
    (tracing / "trace").write_text("")
    (tracing / "events/lab/enable").write_text("1")
    yield lambda name: len(re.findall(rf" worker-\d+ .* {name}:", (tracing / "trace").read_text()))
    (tracing / "events/lab/enable").write_text("0")
    (tracing / "kprobe_events").write_text("")
    tool("umount", tracing)


@under("kvm")
def test_no_worker_waits_for_a_grace_period(calls_by_workers, start):
    host = start("api.c", workers=1, pool={"warm": 3, "max": 3})
    assert [host.client().request(b"hi") for _ in range(3)] == [b"1"] * 3
    assert calls_by_workers(THREAD_CHANGE) > 0, "the probes saw nothing"
    assert calls_by_workers(GRACE_PERIOD) == 0


@under("kvm")
def test_spare_machines_have_run_before_their_clients_come(calls_by_workers, start):
    host = start("api.c", workers=1, pool={"warm": 3})
    eventually(lambda: calls_by_workers(THREAD_CHANGE) == 3)
    assert host.client().request(b"hi") == b"1"
    eventually(lambda: calls_by_workers(THREAD_CHANGE) == row(host)["created"])
