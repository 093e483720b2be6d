"""How long a new client waits while many idle connections close at once, beside nginx."""

from collections.abc import Iterator

from bench_web import SITE
from rig import CLIENT_NETWORK, HERE, SERVICE, Rig, Server

from edgectl._internal.bench.results import Results
from edgectl.testing import Measurement

NGINX = """
daemon off; master_process off; pid nginx.pid;
events { worker_connections 16000; }
http { access_log off; server { listen 7000 backlog=4096; root .; } }
"""


def bench_closes(rig: Rig, results: Results) -> None:
    """10,000 HTTP connections have had one reply each and have been idle for 3 s, when the process
    that holds them exits. From then on new clients send a request each, one 2 ms after the reply
    to the last. A round's figure is the longest wait for a reply.
    """
    load = rig.compile("closing_crowd", HERE / "loads/closing_crowd.c")
    (rig.folder / "index.html").write_bytes((SITE / "index.html").read_bytes())
    (rig.folder / "nginx.conf").write_text(NGINX)
    static = {"use": "static", "with": {"root": str(SITE)}}
    nginx = [
        "prlimit",
        "--nofile=16384",
        "nginx",
        "-p",
        rig.folder,
        "-c",
        "nginx.conf",
        "-e",
        "stderr",
    ]
    edgectl_hosts = rig.in_both_modes(rig.chain("tcp", "http", static, listen="tcp/7000"))
    servers: dict[str, Server] = {"nginx": lambda: rig.peer_servers(nginx), **edgectl_hosts}

    # Each run takes a new source address, since a run leaves its address's ports in TIME_WAIT.
    sources = CLIENT_NETWORK.hosts()

    def measure(_: object) -> Iterator[Measurement]:
        idle_ms = int(1000 * rig.seconds(3))
        waits = rig.run_on_client(load, next(sources), SERVICE, 7000, rig.count(10_000), idle_ms)
        yield Measurement("longest wait", "us", [max(waits)])

    results.in_turns(servers, measure, rig.rounds())
    for name in edgectl_hosts:
        results.target(f"{name} / nginx", results.ratio(name, "nginx", "longest wait"), at_most=5)
