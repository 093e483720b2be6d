"""`on_idle`, which runs before the host ends an idle instance."""

import json

from keyed import ask, front, keyed
from support import eventually, row
from web import read_message

from edgectl._internal.abi import ABI


def farewell(**settings):
    return {"source": "farewell.c", "with": settings}


def lines(host):
    return [it["message"] for it in host.logs() if it["stage"]]


def test_the_hook_runs_once_in_each_stage_of_any_chain(start):
    first = {"source": "farewell.c", "group": "early"}
    host = start("through.c", first, {**farewell(), "group": "late"}, idle_timeout="300ms")
    client = host.client()
    assert client.request(b"") == b"1"
    host.wait_for_log("idle after 0")
    eventually(lambda: row(host)["instances"] == 0)
    assert sorted(lines(host)) == ["idle after 0", "idle after 1"]
    assert client.request(b"") == b"1"


def test_what_the_hook_writes_is_there_for_the_next_instance(serve, chain):
    app = keyed(chain, farewell(idle="save"), storage="1MiB", idle_timeout="200ms")
    host = serve(front(chain, "app"), app)
    for count in (1, 2, 3):
        assert ask(host, "a", "/") == (200, b"%d" % count)
        host.wait_for_log(f"idle after {count}")


def test_the_hook_may_call_a_backend_and_its_link_is_not_kept(serve, chain, origin):
    keys = {"backends": {"origin": origin.url}, "idle_timeout": "200ms", "stop_grace": "1m"}
    host = serve(chain("udp", farewell(idle="report"), isolation="process", **keys))
    assert host.client().request(b"") == b"1"
    backend = origin.accept()
    assert read_message(backend)[1] == b"1"
    assert row(host)["instances"] == 1
    backend.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")
    host.wait_for_log("reported: 204")
    assert backend.recv(1) == b""
    eventually(lambda: row(host)["instances"] == 0)


def test_an_instance_that_is_not_done_ends_after_its_grace(serve, chain, origin):
    keys = {"backends": {"origin": origin.url}, "idle_timeout": "200ms", "stop_grace": "500ms"}
    host = serve(chain("udp", farewell(idle="report"), isolation="process", **keys))
    assert host.client().request(b"") == b"1"
    read_message(origin.accept())
    eventually(lambda: row(host)["instances"] == 0)
    assert lines(host) == ["idle after 1"]


def test_only_a_chain_with_the_hook_needs_a_newer_host(chain, edgectl, tmp_path):
    for stage, version in (("through.c", "VERSION"), ("farewell.c", "CALLS_VERSION")):
        edgectl("build", chain("udp", stage, isolation="process"), "-o", "out.bundle")
        assert json.loads(edgectl("inspect", "out.bundle", "--json"))["abi"] == ABI[version]
