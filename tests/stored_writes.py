"""Seeded writes for the tests of durability, their clients, and the check of what was kept.

The servers are stages/stored_writes.c and servers/stored_writes.py, which answer alike:

    POST /SERVER/KEY/NUMBER/PARTS/SIZE   stores that many parts of that size, in one transaction
    GET /SERVER/KEY                      a line for each stored part: NUMBER/PART SIZE ADLER-32

This module uses only the standard library, so that it starts quickly in the lab VM.
"""

import random
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from typing import NamedTuple

PORT = 7000
CLIENTS = 6  # more than there are keys, so that one key has several writes in flight
KEYS = ("a", "b", "c", "d")
LARGE_PART = 50_000  # two of these do not fit in one message to the host


class Write(NamedTuple):
    server: str
    key: str
    number: int
    parts: int
    size: int

    @property
    def path(self):
        return "/" + "/".join(map(str, self))

    def lines(self):
        """What a listing shows of this write. A part's content is its name, repeated."""
        names = (f"{self.number}/{part}" for part in range(self.parts))
        return {
            f"{name} {self.size} {zlib.adler32((name * self.size)[: self.size].encode())}"
            for name in names
        }


def plan(servers, count, seed):
    """That many writes, of which one in twenty is large."""
    rng = random.Random(seed)
    return [
        Write(
            rng.choice(servers),
            rng.choice(KEYS),
            number,
            parts=rng.randint(2, 5),
            size=LARGE_PART if rng.random() < 0.05 else rng.randint(1, 2000),
        )
        for number in range(count)
    ]


def _exchange(connection, method, path):
    connection.request(method, path)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


class Clients:
    """The clients of the host at `address`. `timeout` is in seconds."""

    def __init__(self, address, timeout):
        self.address, self.timeout = address, timeout

    def _connect(self):
        return closing(HTTPConnection(self.address, PORT, timeout=self.timeout))

    def request(self, method, path):
        """The response's status and body."""
        with self._connect() as connection:
            return _exchange(connection, method, path)

    def listings(self, servers):
        """The lines of each key's listing, by its path."""
        found = {}
        for path in (f"/{server}/{key}" for server in servers for key in KEYS):
            status, body = self.request("GET", path)
            assert status == 200, f"{path}: {status} {body}"
            found[path] = body.splitlines()
        return found

    def write(self, writes, acknowledge, is_killed=lambda: False):
        """Sends the iterator's writes from several clients, until it ends or the host is killed.

        Calls `acknowledge` with each write that has succeeded. Any other outcome is an error.
        """

        def client():
            with self._connect() as connection:
                for write in writes:
                    try:
                        status, body = _exchange(connection, "POST", write.path)
                        assert status == 200, f"{write}: {status} {body}"
                    except (OSError, HTTPException):
                        if is_killed():
                            return
                        raise
                    acknowledge(write)

        with ThreadPoolExecutor(CLIENTS) as pool:
            for running in [pool.submit(client) for _ in range(CLIENTS)]:
                running.result()


def kept(listings, writes):
    """The `writes` that the listings have. Fails if they have part of one, or anything else."""
    unexplained = {path: set(lines) for path, lines in listings.items()}
    found = set()
    for write in writes:
        stored, lines = unexplained[f"/{write.server}/{write.key}"], write.lines()
        if lines & stored:
            assert lines <= stored, f"{write} is half there"
            stored -= lines
            found.add(write)
    assert not any(unexplained.values()), f"no write made these: {unexplained}"
    return found
