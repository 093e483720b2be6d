"""Chains of stages/lists.c on `ThreeHosts`, and clients that record what they get in a history."""

import hashlib
import http.client
import itertools
import json
import random
import shutil
import threading
from collections import Counter
from contextlib import ExitStack, closing

from histories import Answer, History
from support import SERVICE, STAGES, TIMEOUT, eventually
from three_hosts import NAMES

PORT, PARTITIONS = 7000, 64
# Two per-key chains. A key of a history is "CHAIN/NAME".
STORED, IN_MEMORY = "stored", "memory"
_key_numbers = itertools.count()


def chain_of(key):
    return key.partition("/")[0]


def partition_of(key):
    """As the daemon works it out, from the key's kind and text."""
    return hashlib.sha256(b"\1" + key.partition("/")[2].encode()).digest()[0] % PARTITIONS


def partition_owners(pool, chain, seen_by=NAMES[-1]):
    """For each partition, its owner's name, or None while it has none."""
    return pool.nodes[seen_by].deployment(f"default/{chain}")["owners"]


def owners(pool, keys, seen_by=NAMES[-1]):
    tables = {it: partition_owners(pool, it, seen_by) for it in set(map(chain_of, keys))}
    return {key: tables[chain_of(key)][partition_of(key)] for key in keys}


def new_keys(pool, owner, chain, count=1):
    """Keys that have not been used, and that this host owns now."""
    table = partition_owners(pool, chain)
    assert owner in table
    keys = (f"{chain}/{number}" for number in _key_numbers)
    return list(itertools.islice((it for it in keys if table[partition_of(it)] == owner), count))


def await_balance(pool, chains=(STORED, IN_MEMORY)):
    """Waits until each host sees that each has a third of the partitions, so that none moves."""

    def is_balanced(chain, seen_by):
        counts = Counter(partition_owners(pool, chain, seen_by))
        return sorted(counts[name] for name in NAMES) == [21, 21, 22]

    pool.wait(lambda: all(itertools.starmap(is_balanced, itertools.product(chains, NAMES))))


def restart_from_the_object_store(pool):
    """Kills every host, and deletes its copies of the keys' data before it starts again."""
    for name in NAMES:
        pool.kill(name)
    for node in pool.nodes.values():
        shutil.rmtree(node.home / "state/storage")
        node.spawn()
    for node in pool.nodes.values():
        node.await_ready()


def write_chain(folder, name, *stages, **keys):
    """A stage is a built-in's name or a whole entry."""
    entries = [{"use": it} if isinstance(it, str) else it for it in stages]
    keys = {"name": name, "isolation": "process", "pool": {"warm": 2}, **keys}
    (path := folder / f"{name}.yaml").write_text(json.dumps({**keys, "stages": entries}))
    return path


def deploy_lists(pool, chains=(STORED, IN_MEMORY)):
    """Deploys these chains to all hosts, and a front that takes /CHAIN/NAME to a key's list."""
    for name in chains:
        stage, keys = {"source": str(STAGES / "lists.c")}, {"idle_timeout": "1h"}
        if name == STORED:
            stage["define"], keys["storage"] = ["STORED"], "1MiB"
        pool.deploy(write_chain(pool.folder, name, "http", stage, instance="per-key", **keys))
    routes = [{"path": f"/{it}", "backend": it, "key": {"segment": 2}} for it in chains]
    route = {"use": "route", "with": {"routes": routes}}
    keys = {"listen": f"tcp/{PORT}", "address": SERVICE[4]}
    backends = {it: f"chain://{it}" for it in chains}
    pool.deploy(write_chain(pool.folder, "front", "tcp", "http", route, backends=backends, **keys))


class Caller:
    """A client of one host, which keeps its connection until a request fails."""

    def __init__(self, pool, history, via, timeout=8 * TIMEOUT):
        self.pool, self.history, self.via, self.timeout = pool, history, via, timeout
        self._connection = http.client.HTTPConnection("lists")
        self._connection.auto_open = False

    def close(self):
        self._connection.close()

    def send(self, key, is_append=False):
        """Starts an operation, which `receive` ends. Neither raises for a failure."""
        operation = self._pending = self.history.begin(key, is_append, self.via)
        try:
            if not self._connection.sock:
                self._connection.sock = self.pool.dial(self.via, PORT, timeout=self.timeout)
            # As bytes, the body leaves in one segment with the head.
            self._connection.request("POST", f"/{key}", (operation.value or "").encode())
        except OSError as error:
            self._fail(repr(error))
        return self

    def receive(self):
        if self._pending.error:
            return self._pending
        try:
            response = self._connection.getresponse()
            body = response.read().decode()
        except (OSError, http.client.HTTPException) as error:
            return self._fail(repr(error))
        if response.status != 200:
            return self._fail(f"status {response.status}")
        instance, count = response.headers["Instance"], int(response.headers["Count"])
        return self.history.finish(self._pending, Answer(tuple(body.split()), instance, count))

    def ask(self, key, is_append=False):
        return self.send(key, is_append).receive()

    def _fail(self, error):
        self.close()
        return self.history.finish(self._pending, error=error)


class Clients(ExitStack):
    """Live traffic for a `with` block: each host in `through` has `each` clients, which read and
    append at random `keys`. A client gives a request up after `patience` seconds.

    At the block's end, every key is read once more, and the whole history is checked.
    """

    def __init__(self, pool, keys, through=NAMES, each=2, patience=8 * TIMEOUT, pause=0.02):
        super().__init__()
        self.pool, self.keys, self.history = pool, keys, History()
        self._pause, self._done = pause, threading.Event()
        callers = [Caller(pool, self.history, via, patience) for via in through * each]
        self._threads = [threading.Thread(target=self._run, args=it) for it in enumerate(callers)]
        self._through = through

    def _run(self, seed, caller):
        chance = random.Random(seed)
        with closing(caller):
            for _ in range(100_000):
                operation = caller.ask(chance.choice(self.keys), chance.random() < 0.5)
                if self._done.wait(0.1 if operation.error else chance.uniform(0, 2 * self._pause)):
                    return

    def __enter__(self):
        self.write_each_key()
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, kind, *details):
        self._done.set()
        for thread in self._threads:
            thread.join()
        super().__exit__(kind, *details)
        if not kind:
            self.read_each_key()
        self.history.check(volatile=[it for it in self.keys if chain_of(it) == IN_MEMORY])

    def caller(self, via, **more):
        """One more client, which the test itself drives."""
        return self.enter_context(closing(Caller(self.pool, self.history, via, **more)))

    def _ask_each_key(self, via, is_append):
        def succeeds(key):
            return (operation := caller.ask(key, is_append)).answer and operation

        with closing(Caller(self.pool, self.history, via or self._through[0], TIMEOUT)) as caller:
            return {key: self.pool.wait(lambda key=key: succeeds(key)) for key in self.keys}

    def write_each_key(self, via=None):
        """Appends to each key until that is acknowledged. Returns those operations, by key."""
        return self._ask_each_key(via, is_append=True)

    def read_each_key(self, via=None):
        return self._ask_each_key(via, is_append=False)

    def await_answers(self, count=30):
        """Waits until the live traffic has had that many more answers."""
        first, operations = len(self.history.operations), self.history.operations
        eventually(lambda: sum(bool(it.answer) for it in operations[first:]) >= count)
