import functools
import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import programs
import pytest
from frames import read_pcap, write_pcap
from hosts import Node, bundled
from links import Link, Wire
from object_store import ObjectStore
from routing import HTTP
from support import BRIEF, ISOLATIONS, ON_ARM, SERVICE, STAGES, STAND_IN, copy_examples, need
from web import Origin

from edgectl._internal import daemon
from edgectl._internal.places import LIBS


def pytest_configure(config):
    config.pluginmanager.register(programs.Watch(config))


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """Each of xdist's workers has its own, but they share what is compiled."""
    given, own = os.environ.get("EDGECTL_HOME"), tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        if "PYTEST_XDIST_WORKER" in os.environ:
            shared = Path(given or own.parent.parent, "cache/objects").absolute()
            shared.mkdir(parents=True, exist_ok=True)
            (own / "cache").mkdir()
            (own / "cache/objects").symlink_to(shared)
            patch.setenv("EDGECTL_HOME", str(own))
        elif not given:
            patch.setenv("EDGECTL_HOME", str(own))
        yield


@functools.cache
def machine():
    return daemon.ask("probe")


def pytest_report_header():
    found = machine()
    firecracker = found["firecracker"]["using"] or "absent, so a stand-in runs its guests in QEMU"
    return [f"firecracker: {firecracker}", f"unikraft: {found['unikraft']['using'] or 'absent'}"]


@pytest.fixture
def stand_in(monkeypatch, tmp_path):
    """Has hosts use the stand-in for Firecracker, and gives the folder that steers it."""
    need(shutil.which("qemu-system-x86_64"), "the stand-in for Firecracker needs QEMU")
    need(os.access("/dev/net/tun", os.W_OK), "a microVM needs /dev/net/tun")
    for name, value in {**STAND_IN, "STAND_IN": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    return tmp_path


@pytest.fixture(params=ISOLATIONS)
def isolation(request):
    name = request.param
    need(name == "process" or not ON_ARM, f"{name} needs x86-64", obtainable=False)
    problem = machine()[name]["problem"]
    if problem and name == "firecracker":
        is_chosen = not BRIEF or request.node.get_closest_marker("on_stand_in")
        need(is_chosen, "a brief run gives the stand-in only some tests", obtainable=False)
        request.getfixturevalue("stand_in")
    else:
        obtainable = name == "process" or (name == "kvm" and Path("/dev/kvm").exists())
        need(not problem, f"{name}: {problem}".splitlines()[0], obtainable)
    return name


@pytest.fixture
def on_board():
    """The options that serve a chain as firmware."""
    need(shutil.which("qemu-system-arm"), "boards need qemu-system-arm")
    return ["--board", "mps2-an386"]


@pytest.fixture
def chain(tmp_path):
    """Writes a chain.yaml. A stage is a built-in's name, a file in stages/, or a whole entry."""
    count = iter(range(100))

    def entry(stage):
        if isinstance(stage, str):
            stage = {"source": stage} if stage.endswith(".c") else {"use": stage}
        if "source" in stage:
            include = [str(LIBS / "runtime"), str(LIBS / "stages")]
            stage = {**stage, "source": str(STAGES / stage["source"]), "include": include}
        return stage

    def write(*stages, **keys):
        keys = {"name": "test", "listen": "udp/7000", "pool": {"warm": 2}, **keys}
        keys = {key: value for key, value in keys.items() if value is not None}
        path = tmp_path / f"chain{next(count)}.yaml"
        path.write_text(json.dumps({**keys, "stages": [entry(stage) for stage in stages]}))
        return path

    return write


@pytest.fixture
def serve(serve, pytestconfig):
    """That of `edgectl.testing`, but quicker to start for what `chain` wrote."""

    def start(*paths, **settings):
        needs_sources = {"--board", "--debug", "--sanitize", "--watch"} & {
            *settings.get("options", ())
        }
        if not (needs_sources or pytestconfig.pluginmanager.has_plugin("prebuilt")):
            paths = (bundled(it, settings.get("isolation", "auto")) for it in paths)
        return serve(*paths, **settings)

    return start


@pytest.fixture
def start(serve, chain, isolation):
    """Serves `udp` and then these stages, under each isolation."""

    def start(*stages, workers=2, **keys):
        return serve(chain("udp", *stages, isolation=isolation, **keys), workers=workers)

    return start


@pytest.fixture
def edgectl(tmp_path):
    """Runs the command as a user would, and checks its exit status."""

    def run(*arguments, status=0, home=None, prefix=(), cwd=tmp_path):
        env = {**os.environ, "EDGECTL_HOME": str(home)} if home else None
        command = [*prefix, sys.executable, "-Pm", "edgectl", *map(str, arguments)]
        done = subprocess.run(
            command, capture_output=True, text=True, cwd=cwd, env=env, timeout=300
        )
        assert "Traceback" not in done.stderr
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    return run


@pytest.fixture
def link():
    need(os.geteuid() == 0, "network namespaces need root")
    with Link() as link:
        yield link


@pytest.fixture(params=["sockets", "packets"])
def mode(request):
    return request.param


@pytest.fixture
def edge(request, serve, chain, isolation, mode):
    """Serves a chain's file, or `tcp` and then these stages, in each mode and isolation.

    For clients, the host gets `dial`, `target` and a command `prefix`. `socket` is for a backend.
    """

    def start(*stages, workers=2, **keys):
        keys = {"listen": "tcp/7000", "address": list(SERVICE.values()), **keys}
        path = stages[0] if isinstance(stages[0], Path) else chain("tcp", *stages, **keys)
        host = serve(path, isolation=isolation, workers=workers, **(link.serving if link else {}))
        host.dial = (link or host).connect
        host.target, host.prefix = (SERVICE[4], link.prefix()) if link else (host.address, [])
        return host

    link = request.getfixturevalue("link") if mode == "packets" else None
    start.socket = (lambda: link.socket(namespace=link.edge)) if link else socket.socket
    return start


@pytest.fixture
def origin():
    with Origin() as origin:
        yield origin


@pytest.fixture
def front(serve, chain, origin):
    """Serves these routes, by default one for everything, in front of `origin`."""

    def start(*routes, before=(), after=(), group="main", keys=None, **settings):
        routes = [it if "redirect" in it else {"backend": "app", **it} for it in routes or [{}]]
        route = {"use": "route", "group": group, "with": {"routes": routes, **settings}}
        keys = {"listen": "tcp/7000", "backends": {"app": origin.url}, **(keys or {})}
        return serve(chain("tcp", HTTP, *before, route, *after, **keys), isolation="process")

    return start


@pytest.fixture
def example(tmp_path):
    """A copy of a chain in chains/, with a small pool, since microVMs take a while to make."""

    def copy(name):
        path = copy_examples(tmp_path / name) / name
        path.write_text(path.read_text() + "pool: {warm: 2}\n")
        return path

    return copy


@pytest.fixture
def wire():
    need(os.geteuid() == 0, "network namespaces need root")
    with Wire() as wire:
        yield wire


@pytest.fixture
def middlebox(chain):
    """Writes a chain.yaml with `match` in place of `listen`."""
    return lambda *stages, **keys: chain(*stages, **{"listen": None, "match": "all", **keys})


@pytest.fixture
def replay(edgectl, tmp_path):
    """Gives the frames that come out of a replay of these, and keeps its `report` and `times`."""

    def run(frames, *arguments, times=None, client="198.18.0.0/25,2001:db8:1::/48"):
        sides = ["--client", client] if client else []
        capture = write_pcap(tmp_path / "in.pcap", frames, times)
        run.report = json.loads(
            edgectl("replay", *arguments, capture, "-o", "out.pcap", "--json", *sides)
        )
        written = read_pcap(tmp_path / "out.pcap")
        run.times = [time for time, _ in written]
        return [frame for _, frame in written]

    return run


@pytest.fixture
def nodes(tmp_path):
    """Makes a `Node` that is not started yet."""
    with ExitStack() as stack:
        yield lambda *arguments, **settings: stack.enter_context(
            Node(tmp_path, *arguments, **settings)
        )


@pytest.fixture(scope="session")
def object_store(tmp_path_factory):
    """SeaweedFS on loopback. It is slow to start, so tests share it, each with its own prefix."""
    with ObjectStore(tmp_path_factory.mktemp("store")) as store:
        yield store.start()


@pytest.fixture
def node(nodes):
    return nodes().start()


@pytest.fixture
def version(chain):
    """Writes a chain that answers with this word."""

    def write(word, fault=None, first="udp", **keys):
        settings = {"word": word} | ({"fault": fault} if fault else {})
        return chain(
            first, {"source": "version.c", "with": settings}, **{"listen": f"{first}/7000", **keys}
        )

    return write
