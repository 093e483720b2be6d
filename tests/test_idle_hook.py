"""`on_idle`, which runs before the host ends an idle instance."""

import json
from concurrent.futures import ThreadPoolExecutor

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


def test_the_hook_may_call_a_backend_until_its_grace_is_over(serve, chain, origin):
    def reporter(name, grace):
        backends = {"origin": origin.url}
        return keyed(chain, farewell(idle="report"), name=name, backends=backends, stop_grace=grace)

    host = serve(front(chain, "app", "hasty"), reporter("app", "1m"), reporter("hasty", "500ms"))
    assert ask(host, "a", "/").body == ask(host, "a", "/", name="hasty").body == b"1"
    with ThreadPoolExecutor() as pool:
        ended = pool.submit(host.end_instance, "app", "a")
        for _ in range(2):  # a link is not kept, so each report comes on a new one
            backend = origin.accept()
            assert read_message(backend)[1] == b"1"
            backend.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")
            assert backend.recv(1) == b""
        assert ended.result()
    eventually(lambda: host.instances("app") == [])
    eventually(lambda: lines(host) == ["idle after 1", "reported: 204", "reported: 204"])

    assert host.end_instance("hasty", "a")
    read_message(origin.accept())
    eventually(lambda: not any(it["instances"] for it in host.status()["chains"]))
    assert lines(host)[3:] == ["idle after 1"]


def test_a_board_refuses_the_hook_by_name(chain, edgectl, tmp_path):
    (source := tmp_path / "idle.c").write_text(
        "#include <fwp.h>\nstatic void on_idle(void) {}\nFWP_STAGE(.on_idle = on_idle);"
    )
    said = edgectl("build", "--board", "mps2-an386", chain("udp", str(source)), status=1)
    assert "A board has no keys, no storage and no `on_idle`" in said


def test_only_a_chain_with_the_hook_needs_a_newer_host(chain, edgectl, tmp_path):
    for stage, version in (("through.c", "VERSION"), ("farewell.c", "CALLS_VERSION")):
        edgectl("build", chain("udp", stage, isolation="process"), "-o", "out.bundle")
        assert json.loads(edgectl("inspect", "out.bundle", "--json"))["abi"] == ABI[version]
