"""Daemons between which a test moves instances of traveller.c, through relays."""

import functools
import hashlib
import itertools
import json
import socket
from collections import namedtuple
from contextlib import ExitStack, closing, suppress

from daemons import Authority, Daemon, Refused
from hosts import bundled
from move_relay import Relay
from support import STAGES, TIMEOUT
from test_calls import NAME

from edgectl._internal.places import LIBS

Outcome = namedtuple("Outcome", "moved uncertain reason", defaults=(0, ""))
MOVED = Outcome(1)
PORT, FRONT = 7001, 7000
# Where some fields are in an image's record, and in a flow.
RECORD_SIZE, KEY_SIZE, FLOW_SIZE, LINE_SIZE = 168, 272, 152, 72
SLOT, ID, FLOW_COUNT, LINE_COUNT, CLIENT, SUBSCRIBER = 56, 64, 84, 88, 92, 136
CONN, TAGS_LEN, FLOW_KEY = 40, 92, 96


class Bundles:
    """Builds each chain once."""

    def __init__(self, folder):
        self.folder, self.numbers = folder, itertools.count()
        self.build = functools.cache(self._build)

    def _build(self, document):
        (path := self.folder / f"chain{next(self.numbers)}.yaml").write_text(document)
        return bundled(path, json.loads(document)["isolation"])

    def __call__(self, *stages, **keys):
        include = [str(LIBS / "runtime")]
        stages = [
            {"use": it} if isinstance(it, str) else {**it, "include": include} for it in stages
        ]
        defaults = {"isolation": "process", "pool": {"warm": 1}, "idle_timeout": "1h"}
        return self.build(json.dumps({**defaults, **keys, "stages": stages}, sort_keys=True))

    def traveller(self, *before, settings=None, **keys):
        stage = {"source": str(STAGES / "traveller.c"), "with": settings or {}}
        return self(*before, stage, **{"name": "app", "cpu_limit": "10s", **keys})

    def front(self):
        keys = {"listen": f"tcp/{FRONT}", "backends": {"app": "chain://app"}}
        return self("tcp", {"source": str(STAGES / "relay.c")}, name="front", **keys)


class Host(Daemon):
    def load(self, bundle, number=1, **secrets):
        """Serves a version of the chain with that number, and returns its slot."""
        request = {"bundle": str(bundle), "secrets": secrets, "number": number, "is_trial": False}
        slot = self.post("/load", **request)["slot"]
        self.post("/switch", slot=slot)
        return slot

    def versions(self):
        """How many instances each version has, by slot."""
        counts = {}
        for slot in range(8):
            with suppress(Refused):
                counts[slot] = self.post("/version", slot=slot)["instances"]
        return counts

    def instances(self):
        return self.row("app")["instances"]


class Hosts(ExitStack):
    """Each host reaches the others through their relays."""

    def __init__(self, folder, bundles):
        super().__init__()
        self.folder, self.bundles, self.authority, self.all = folder, bundles, Authority(), []
        self.addresses = (f"127.1.{n // 250}.{n % 250 + 1}" for n in itertools.count())

    def add(self, name, **options):
        """The address is the test's own, so tests can run side by side."""
        digest = hashlib.sha256(str(self.folder).encode()).digest()
        address = f"127.{2 + digest[0] % 250}.{digest[1]}.{len(self.all) + 1}"
        host = Host(self.folder, name, address, self.authority, **options)
        self.enter_context(closing(host))
        host.relay = self.enter_context(closing(Relay(host, self.authority)))
        self.all.append(host)
        self.introduce(*self.all)
        return host

    def introduce(self, *members):
        for host in self.all:
            host.post("/peers/addresses", **{it.name: it.relay.address for it in members})

    def check(self):
        for host in self.all:
            assert (host.status()["packet_path_allocations"], host.relay.errors) == (0, [])


class Visitor:
    def __init__(self, sock):
        self.sock = sock

    def receive(self):
        return self.sock.recv(999).decode()

    def ask(self, command):
        self.sock.send(command.encode())
        return self.receive()

    def count(self):
        return int(self.ask("count"))

    def clocks(self, command="clocks"):
        return tuple(map(int, self.ask(command).split()))


class Clients:
    """The chain `app` with an instance for each client, on UDP."""

    def __init__(self, hosts):
        self.hosts = hosts

    def bundle(self, **keys):
        return self.hosts.bundles.traveller("udp", listen=f"udp/{PORT}", **keys)

    def serve(self, *hosts, secrets=None, **keys):
        return [host.load(self.bundle(**keys), **secrets or {}) for host in hosts]

    def visitor(self, host, address=None):
        sock = self.hosts.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        sock.settimeout(TIMEOUT)
        sock.bind((address or next(self.hosts.addresses), 0))
        sock.connect((host.address, PORT))
        return Visitor(sock)

    def again(self, visitor, host):
        """The same client, as it reaches that host on a new flow."""
        return self.visitor(host, visitor.sock.getsockname()[0])

    def move(self, source, target):
        try:
            reply = source.post("/move/clients", chain="default/app", to=target.name)
        except Refused as error:
            return Outcome(0, 0, str(error))
        self.stayed = reply["stayed"]
        return Outcome(reply["moved"], reply["uncertain"], "; ".join(self.stayed))


class Keys:
    """The chain `app` with an instance for each key, behind a front. All visitors have one key."""

    PARTITION = hashlib.sha256(bytes([NAME]) + b"k").digest()[0] % 64

    def __init__(self, hosts):
        self.hosts, self.epoch, self.fronted = hosts, 0, set()

    def bundle(self, **keys):
        return self.hosts.bundles.traveller(instance="per-key", **keys)

    def define(self, owner, **more):
        for host in self.hosts.all:
            host.define("app", owner.name, self.epoch, **more)

    def serve(self, *hosts, secrets=None, **keys):
        """At first, the first of all hosts has every key."""
        if not self.epoch:
            self.epoch = 1
            self.define(self.hosts.all[0])
        for host in set(hosts) - self.fronted:
            host.load(self.hosts.bundles.front(), number=2)
            self.fronted.add(host)
        return [host.load(self.bundle(**keys), **secrets or {}) for host in hosts]

    def visitor(self, host):
        sock = self.hosts.enter_context(host.connect(FRONT, next(self.hosts.addresses)))
        sock.sendall(f"call app {NAME} k\n".encode())
        return Visitor(sock)

    def again(self, _visitor, host):
        return self.visitor(host)

    def move(self, source, target):
        """Changes the table before and after, as the agents do."""
        self.define(source, next=target.name)
        reply = source.post("/move/keys", chain="default/app", partition=self.PARTITION)
        if reply["outcome"] == "refused":
            self.define(source)
            return Outcome(0, 0, reply["reason"])
        self.epoch += 1
        self.define(target)
        counts = [
            reply["instances"] if reply["outcome"] == it else 0 for it in ("moved", "uncertain")
        ]
        return Outcome(*counts, reply["reason"])
