"""`route` with a tls:// backend whose bytes are damaged on their way.

EDGECTL_TEST_SEEDS raises the number of seeds from 1.
"""

import os
import random
import socket
import ssl
from contextlib import suppress

import pytest
from hosts import certificate
from support import row
from web import Http2

SEEDS = range(int(os.environ.get("EDGECTL_TEST_SEEDS", "1")))
CASES = 150  # for each seed and version
BODY = random.Random(1).randbytes(3000)
RESPONSE = [b"HTTP/1.1 200 OK\r\nContent-Length: 3000\r\n\r\n", BODY[:1000], BODY[1000:]]
RECORD_HEADER_LEN = 5
INTERNAL_ERROR = 2


def damaged(record, rng):
    """What is sent in place of a record, and whether the connection ends right after that."""
    at = rng.randrange(rng.choice([RECORD_HEADER_LEN, min(len(record), 50), len(record)]))
    before, after, noise = record[:at], record[at + 1 :], rng.randbytes(rng.randint(1, 40))
    short = record[RECORD_HEADER_LEN:at]
    return rng.choice([
        (before, True),
        (before + bytes([record[at] ^ 1 << rng.randrange(8)]) + after, False),
        (before + rng.choice([b"\0\0", b"\xff\xff"]) + after[1:], False),
        (before + after, False),
        (before + noise + record[at:], False),
        (record[:3] + len(short).to_bytes(2) + short, False),
        (bytes([rng.randint(20, 24), 3, 3, 0, len(noise)]) + noise + record, False),
        (record * 2, False),
    ])  # fmt: skip


class DamagedServer:
    """OpenSSL's end of one connection. It damages its record number `target`, counting from 0."""

    def __init__(self, sock, context, target=None, rng=None):
        self.sock, self.target, self.rng = sock, target, rng
        self.incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = context.wrap_bio(self.incoming, self.outgoing, server_side=True)
        self.records = 0
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def serve(self):
        """Ends after the flight with the damage, since the client may rightly wait for more."""
        with suppress(ssl.SSLError, ConnectionError):
            while not self._has_request():
                if not self._flush() or not (data := self.sock.recv(1 << 16)):
                    break
                self.incoming.write(data)
            else:
                for piece in RESPONSE:
                    self.tls.write(piece)
                self._flush()
        with suppress(OSError):  # the client may have reset the connection
            self.sock.shutdown(socket.SHUT_WR)

    def _has_request(self):
        with suppress(ssl.SSLWantReadError):
            return bool(self.tls.read(1 << 16))
        return False

    def _flush(self):
        """Sends a flight of records, and returns whether it was intact."""
        is_intact = True
        while header := self.outgoing.read(RECORD_HEADER_LEN):
            record, is_last = header + self.outgoing.read(int.from_bytes(header[3:])), False
            if self.records == self.target:
                record, is_last = damaged(record, self.rng)
                is_intact = False
            self.records += 1
            self.sock.sendall(record)
            if is_last:
                break
        return is_intact


@pytest.mark.parametrize("seed", SEEDS)
def test_damaged_records_give_a_502_or_a_cut_response(front, origin, tmp_path, seed):
    cert, key = certificate(tmp_path, "own.example").values()
    backend = {"url": origin.url.replace("tcp", "tls"), "ca": cert, "server_name": "own.example"}
    # The heap is small so that a leak after each failure would add up to an error.
    host = front(keys={"backends": {"app": backend}, "memory": "1MiB"})
    client, rng = Http2(host.connect()), random.Random(seed)

    def fetch(*arguments):
        stream = client.start()
        with origin.accept() as sock:
            server = DamagedServer(sock, *arguments)
            server.serve()
            got = client.result(stream)
            with suppress(ConnectionError):  # until `route` has let go of the connection
                while sock.recv(1 << 16):
                    pass
        return got, server.records

    for version in (ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(cert, key)
        context.maximum_version = version
        _, records = fetch(context)
        failures = 0
        for case in range(CASES):
            got, _ = fetch(context, case % records, rng)
            if got.reset is not None:
                assert got.reset == INTERNAL_ERROR, (version, case)
                assert BODY.startswith(got.body), (version, case)
            elif got.status != 502:  # TLS ignores a few bytes, such as a record's version
                assert (got.status, got.body) == (200, BODY), (version, case)
            failures += got.body != BODY
        assert failures > CASES * 0.8
        assert fetch(context)[0].body == BODY
    assert row(host)["crashed"] == 0
