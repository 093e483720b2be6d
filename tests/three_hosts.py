"""A host pool of three behind a router, and the ways in which its hosts can fail.

    clients ─ router ═ data ═══╦═ edge1, edge2, edge3     each in a network namespace of its own
                └─── control ──╩═ etcd, the registry and the object store's proxy, at ROUTER

All hosts serve at `SERVICE[4]`. A client's source address decides which host it meets: the one
that it named as `via`, or else the one to which `route` points.
"""

import functools
import itertools
import os
import secrets
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from ipaddress import IPv4Network
from pathlib import Path

from hosts import Node, certificate, cli, etcd, registry
from links import Link
from object_store import BUCKET, Proxy
from support import SERVICE, TIMEOUT, children, eventually, is_alive, need, tool

from edgectl.testing import Client

ROUTER = "10.0.0.254"
NUMBERS = {"edge1": 1, "edge2": 2, "edge3": 3}
NAMES = list(NUMBERS)
CLIENTS = IPv4Network("198.19.0.0/16")
# The clients' addresses, by the host to which the router always sends them.
SOURCES = dict(zip([None, *NAMES], CLIENTS.subnets(prefixlen_diff=2), strict=True))
DAY = 86_400


def control_address(name):
    return f"10.0.0.{NUMBERS[name]}"


def data_address(name):
    return f"198.18.{NUMBERS[name]}.1"


class Network(Link):
    """The namespaces and their routes. The link's `edge` is the router."""

    def __init__(self):
        need(os.geteuid() == 0, "network namespaces need root")
        super().__init__()
        self.router, self.namespaces = self.edge, {}
        self._addresses = {via: itertools.cycle(it.hosts()) for via, it in SOURCES.items()}
        self.ip("address flush dev near")
        self.ip("link set lo up")
        self.ip("address add 198.18.9.1/24 dev near")
        self.ip("route add default via 198.18.9.2")
        self.ip(f"route add local {CLIENTS} dev lo")
        for command in (
            "address add 198.18.9.2/24 dev far",
            f"route add {CLIENTS} via 198.18.9.1",
            "link add control up type bridge",
            f"address add {ROUTER}/24 dev control",
        ):
            self.ip(command, self.router)
        # A moved client's replies may come from another host than its requests go to.
        filters = [f"net.ipv4.conf.{it}.rp_filter=0" for it in ("all", "default")]
        tool(*self.prefix(self.router), "sysctl", "net.ipv4.ip_forward=1", *filters)
        for name in NAMES:
            self._plug(name)

    def _plug(self, name):
        n, own = NUMBERS[name], f"edgectl-{secrets.token_hex(4)}"
        tool("ip", "netns", "add", own)
        self.callback(tool, "ip", "netns", "delete", own)
        self.namespaces[name] = own
        for command in (
            f"link add control{n} up master control type veth peer name control netns {own}",
            f"link add data{n} up type veth peer name data netns {own}",
            f"address add 198.18.{n}.254/24 dev data{n}",
        ):
            self.ip(command, self.router)
        for device, address in (("control", control_address(name)), ("data", data_address(name))):
            self.ip(f"link set {device} up", own)
            self.ip(f"address add {address}/24 dev {device}", own)
        self.ip("link set lo up", own)

    def pin_sources(self):
        """Makes the router send each of `SOURCES` to its own host."""
        for name, n in NUMBERS.items():
            self.ip(f"route add {SERVICE[4]} via {data_address(name)} table {n}", self.router)
            self.ip(f"rule add from {SOURCES[name]} table {n}", self.router)

    def route(self, *names):
        """Points the operator's route at these hosts."""
        hops = " ".join(f"nexthop via {data_address(name)}" for name in names)
        self.ip(f"route replace {SERVICE[4]} {hops}", self.router)

    def dial(self, via=None, port=7000, kind=socket.SOCK_STREAM, timeout=TIMEOUT):
        """A new client's connected socket, for the caller to close. Any thread may call this."""
        with self.inside(self.clients):
            sock = socket.socket(type=kind)
        try:
            sock.settimeout(timeout)
            sock.bind((str(next(self._addresses[via])), 0))
            sock.connect((SERVICE[4], port))
        except OSError:
            sock.close()
            raise
        return sock

    def newcomer(self, via=None, port=7000):
        """A new client of a UDP chain."""
        return Client(self.enter_context(self.dial(via, port, socket.SOCK_DGRAM)))

    @contextmanager
    def dropping(self, rules):
        """Silently drops what matches. `rules` has an nftables match for each of some namespaces,
        which applies to the packets that arrive there.
        """
        table = f"cut_{secrets.token_hex(4)}"
        chain = f"add chain ip {table} in {{type filter hook input priority 0;}}"
        for namespace, match in rules.items():
            script = f"add table ip {table}; {chain}; add rule ip {table} in {match} drop"
            tool(*self.prefix(namespace), "nft", script)
        try:
            yield
        finally:
            for namespace in rules:
                tool(*self.prefix(namespace), "nft", f"delete table ip {table}")


@functools.cache
def has_time_namespaces():
    return not subprocess.run(["unshare", "--time", "true"], capture_output=True).returncode


def _own_clocks(name):
    """A command prefix that gives a host its own clocks. Among the three hosts, the monotonic
    clocks are in one order and the boot clocks in another, and all are days apart.
    """
    if not has_time_namespaces():
        return []
    monotonic, boot = {"edge1": (20, 50), "edge2": (0, 70), "edge3": (40, 45)}[name]
    return ["unshare", "--time", f"--monotonic={monotonic * DAY}", f"--boottime={boot * DAY}"]


def _is_daemon(pid):
    with suppress(OSError):  # the process has ended
        return Path(f"/proc/{pid}/exe").readlink().name.startswith("edged")


def _processes(pid):
    """A host's own processes, parents first, without the daemon's sandboxes."""
    below = [] if _is_daemon(pid) else children(pid)
    return [pid, *(it for child in below for it in _processes(child))]


def _signal_all(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


class ThreeHosts(Network):
    """`mode` is "sockets" or "packets". `store` is an `ObjectStore` on loopback, which the hosts
    reach through `proxy`. `lease` is in seconds, and `settings` are further keys of host.yaml.

    Use it as `with ThreeHosts(...) as pool: pool.start()`. Until then, `nodes` may be changed.
    """

    def __init__(self, folder, mode="sockets", store=None, lease=5, **settings):
        super().__init__()
        self.folder, self.mode, self.store, self.lease = folder, mode, store, lease
        try:
            self._set_up(settings)
        except BaseException:
            self.close()
            raise

    def _set_up(self, settings):
        folder, at_router = self.folder, self.prefix(self.router)
        self.pin_sources()
        self.route(NAMES[0])
        self.etcd = self.enter_context(etcd(folder, ROUTER, at_router))
        self.registry = self.enter_context(registry(folder, ROUTER, at_router))
        (folder / "secrets.key").write_text(secrets.token_hex(32))
        pool = {
            "lease": f"{self.lease}s",
            "etcd": {"endpoints": self.etcd.url},
            "registry": {"url": self.registry.url},
        }
        self.proxy = None
        if self.store:
            self.proxy = self.enter_context(Proxy(self.store, ROUTER, self.inside(self.router)))
            pool["storage"] = self._storage_settings()
        pair = certificate(folder, "pool", *map(control_address, NAMES))
        self._ca, self.nodes = pair["cert"], {}
        for name, namespace in self.namespaces.items():
            own = {
                "workers": 1,
                "labels": {"host": name},
                "health": f"{control_address(name)}:8080",
                "api": {"listen": f"{control_address(name)}:7443", "ca": self._ca, **pair},
                "secrets_key": "secrets.key",
                "pool": dict(pool),
            }
            if self.mode == "packets":
                own["interface"] = "data"
            else:
                own["bind"] = SERVICE[4]
                self.ip(f"address add {SERVICE[4]} dev lo", namespace)
                self.ip(f"route add default via 198.18.{NUMBERS[name]}.254", namespace)
            prefix = [*self.prefix(namespace), *_own_clocks(name)]
            self.nodes[name] = self.enter_context(Node(folder, name, prefix, **own | settings))
            self.callback(self.kill, name)

    def _storage_settings(self):
        (self.folder / "s3.key").write_text(self.store.secret_key)
        url = f"{self.proxy.url}/{BUCKET}/{secrets.token_hex(4)}"
        return {"url": url, "access_key": self.store.access_key, "secret_key_file": "s3.key"}

    def start(self):
        with self.inside(self.router):
            for service in (self.etcd, self.registry):
                service.spawn()
            for service in (self.etcd, self.registry):
                service.await_ready()
        for node in self.nodes.values():
            node.spawn()
        for node in self.nodes.values():
            node.await_ready()
        self.await_live()
        return self

    @functools.cached_property
    def _token(self):
        return self.nodes[NAMES[0]].cli("token", "create", "--operator").strip()

    def cli(self, *arguments, **more):
        """Runs a command as an operator on another machine would, with `--pool` and a token."""
        env = {"pool": ",".join(map(control_address, NAMES)), "token": self._token, "ca": self._ca}
        with self.inside(self.router):
            return cli(*arguments, **env, **more)

    def deploy(self, path, *options):
        """Deploys to all hosts at once, unless `options` say otherwise."""
        return self.cli("deploy", path, "--watch", "0", "--batch", "3", *options)

    def states(self, seen_by):
        """Each host's state, by its name."""
        return {it["name"]: it["state"] for it in self.nodes[seen_by].api.get("/v1/hosts")}

    def await_live(self):
        """Waits until each host is in touch with etcd, and sees all three live."""

        def sees_all(name):
            is_in_touch = not self.nodes[name].api.status()["problem"]
            return is_in_touch and self.states(name) == dict.fromkeys(NAMES, "live")

        self.wait(lambda: all(map(sees_all, NAMES)))

    def wait(self, condition):
        """`eventually`, for a condition that is costly to check, or that takes a few leases."""

        def slowly():
            return condition() or time.sleep(0.1)

        return eventually(slowly, timeout=20 + 2 * self.lease)

    @contextmanager
    def cut(self, name, *parts):
        """Cuts a host off for a `with` block, both ways: from "etcd", "peers" or the "store"."""
        address, own = control_address(name), self.namespaces[name]
        services = {"etcd": self.etcd, "store": self.proxy}
        from_services, from_peers = {}, {}
        if ports := [services[it].address[1] for it in parts if it != "peers"]:
            listed = ", ".join(map(str, ports))
            from_services[self.router] = f"ip saddr {address} tcp dport {{{listed}}}"
            from_services[own] = f"ip saddr {ROUTER} tcp sport {{{listed}}}"
        if "peers" in parts:
            others = [it for it in NAMES if it != name]
            from_peers = {self.namespaces[it]: f"ip saddr {address}" for it in others}
            from_peers[own] = f"ip saddr {{{', '.join(map(control_address, others))}}}"
        with self.dropping(from_services), self.dropping(from_peers):
            yield

    def processes(self, name):
        process = self.nodes[name].process
        return _processes(process.pid) if process and process.poll() is None else []

    @contextmanager
    def frozen(self, name, pids=None):
        """Stops a host's processes for a `with` block. `pids` is as for `kill`.

        The block gets a function that thaws the daemon ahead of the agent.
        """
        pids = pids or self.processes(name)
        _signal_all(pids, signal.SIGSTOP)
        try:
            yield lambda: _signal_all(filter(_is_daemon, pids), signal.SIGCONT)
        finally:
            _signal_all(pids, signal.SIGCONT)

    def kill(self, name, pids=None):
        """Kills a host so that none of its processes can react. Finding them takes a moment, so
        a caller who aims at an instant passes what `processes` gave earlier.
        """
        pids = pids or self.processes(name)
        _signal_all(reversed(pids), signal.SIGSTOP)
        _signal_all(pids, signal.SIGKILL)
        self.nodes[name].kill()
        eventually(lambda: not any(map(is_alive, pids)))

    def restart(self, name):
        """Starts a host that has been killed or stopped, with its state folder as it was."""
        return self.nodes[name].start()
