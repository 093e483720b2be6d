"""A hub's SQLite file: its devices, the queue of requests for each, and their logs.

Every method that writes is one transaction, which is on the disk when it returns. A `device`
argument is TENANT/NAME.
"""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from edgectl._internal.agent.logs import timestamp
from edgectl._internal.agent.store import sqlite

FORMAT = 1
MAX_LOG = 4 << 20  # bytes of JSON for each device
MAX_PAGE = 256 << 10  # bytes of JSON, past which a page of the log takes no more entries
_COUNTERS_KEPT = 16_384  # those of the tokens that were used last
# `counters` has each token's latest sequence number on the wire. `log.sequence` is another thing:
# it numbers a device's log entries, and `request` refers to the entry that logged a request.
# `log.total` is the bytes of the device's entries up to and including that one.
_SCHEMA = """
CREATE TABLE hub (identity TEXT);
CREATE TABLE devices (name TEXT PRIMARY KEY, settings TEXT, descriptor BLOB, token TEXT);
CREATE TABLE counters (token BLOB PRIMARY KEY, value INTEGER);
CREATE TABLE queue (
    id INTEGER PRIMARY KEY AUTOINCREMENT, device TEXT, about TEXT, body BLOB,
    counter INTEGER, issues INTEGER, request INTEGER
);
CREATE INDEX queue_by_device ON queue (device);
CREATE TABLE log (
    device TEXT, sequence INTEGER, total INTEGER, request INTEGER, key TEXT, entry TEXT,
    PRIMARY KEY (device, sequence)
);
CREATE INDEX log_by_total ON log (device, total);
CREATE INDEX log_by_request ON log (device, request, sequence);
CREATE INDEX log_by_key ON log (device, key, sequence);
"""

Entry = dict[str, Any]  # an entry of a device's log, or some of its fields


class DeviceSettings(TypedDict):
    address: str | None  # None for a device that sleeps, and polls
    read: str | None  # the procedure that is called for a reading
    every_ns: int | None  # between readings
    granted: list[str] | None  # the allow-list of addresses; None allows any


class QueueLength(NamedTuple):
    requests: int
    readings: int


class Registration(NamedTuple):
    name: str  # TENANT/NAME
    settings: DeviceSettings
    descriptor: bytes  # the FileDescriptorSet of its service
    token: str  # sealed


@dataclass(frozen=True)
class QueuedRequest:
    id: int
    about: Entry  # the fields that its answer's entry repeats; a reading has no `request`
    body: bytes
    counter: int | None  # its sequence number for `caplets`, once it may have been sent
    issues: int  # how many sequence numbers it has had


class Journal:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "devices.sqlite"
        with sqlite.opening(self.path, _SCHEMA, FORMAT) as self._sql, self._sql:
            if not self._scalar("SELECT identity FROM hub"):
                self._sql.execute("INSERT INTO hub VALUES (?)", (os.urandom(8).hex(),))
            self.identity: str = self._scalar("SELECT identity FROM hub")

    def close(self) -> None:
        self._sql.close()

    def _scalar(self, query: str, *values: object) -> Any:
        """The first column of the query's first row, or None if it has no rows."""
        row = self._sql.execute(query, values).fetchone()
        return row[0] if row else None

    def devices(self) -> list[Registration]:
        rows = self._sql.execute("SELECT name, settings, descriptor, token FROM devices")
        return [
            Registration(name, json.loads(settings), descriptor, token)
            for name, settings, descriptor, token in rows
        ]

    def register(self, registration: Registration) -> None:
        settings = json.dumps(registration.settings)
        row = registration.name, settings, registration.descriptor, registration.token
        with sqlite.writing(self._sql, self.path) as sql:
            sql.execute("REPLACE INTO devices VALUES (?, ?, ?, ?)", row)

    def remove(self, device: str) -> None:
        """Forgets a device. Its token's counter stays, since the token may be registered again."""
        with sqlite.writing(self._sql, self.path) as sql:
            for table, column in (("devices", "name"), ("queue", "device"), ("log", "device")):
                sql.execute(f"DELETE FROM {table} WHERE {column} = ?", (device,))

    def _append(self, device: str, kind: str, about: Entry) -> Entry:
        """Adds an entry to the log, and trims that to MAX_LOG but for requests still queued."""
        last = "SELECT sequence + 1, total FROM log WHERE device = ? ORDER BY sequence DESC"
        sequence, total = self._sql.execute(last, (device,)).fetchone() or (1, 0)
        entry = {"sequence": sequence, "time": timestamp(precision="milliseconds"), "kind": kind}
        if kind == "request":
            entry["request"] = sequence
        entry |= about
        text = json.dumps(entry)
        total += len(text)
        row = device, sequence, total, entry.get("request"), entry.get("key"), text
        self._sql.execute("INSERT INTO log VALUES (?, ?, ?, ?, ?, ?)", row)
        self._sql.execute(
            "DELETE FROM log WHERE device = ?1 AND total <= ?2 AND NOT EXISTS"
            " (SELECT 1 FROM queue WHERE device = ?1 AND request = log.sequence)",
            (device, total - MAX_LOG),
        )
        return entry

    def enqueue(self, device: str, about: Entry, body: bytes, *, is_reading: bool = False) -> Entry:
        """Queues a request, and returns its log entry. A reading is logged only when answered."""
        with sqlite.writing(self._sql, self.path) as sql:
            if is_reading:
                entry = about
            else:
                entry = self._append(device, "request", about)
                about = {"request": entry["request"], **about}
            row = device, json.dumps(about), body, about.get("request")
            sql.execute("INSERT INTO queue VALUES (NULL, ?, ?, ?, NULL, 0, ?)", row)
        return entry

    def queued(self, device: str) -> QueueLength:
        query = "SELECT count(request), count(*) - count(request) FROM queue WHERE device = ?"
        requests, readings = self._sql.execute(query, (device,)).fetchone()
        return QueueLength(requests, readings)

    def first(self, device: str) -> QueuedRequest | None:
        """The request or reading at the head of the device's queue."""
        query = "SELECT id, about, body, counter, issues FROM queue WHERE device = ? ORDER BY id"
        row = self._sql.execute(query, (device,)).fetchone()
        if not row:
            return None
        row_id, about, body, counter, issues = row
        return QueuedRequest(row_id, json.loads(about), body, counter, issues)

    def issue(self, request: QueuedRequest, token: bytes, now: int) -> QueuedRequest:
        """Gives the request a sequence number: at least `now`, and above the token's last."""
        with sqlite.writing(self._sql, self.path) as sql:
            before = self._scalar("SELECT value FROM counters WHERE token = ?", token)
            value = max(now, (before or 0) + 1)
            sql.execute("REPLACE INTO counters VALUES (?, ?)", (token, value))
            if before is None:
                old = "SELECT rowid FROM counters ORDER BY 1 DESC LIMIT 1 OFFSET ?"
                sql.execute(f"DELETE FROM counters WHERE rowid <= ({old})", (_COUNTERS_KEPT,))
            update = "UPDATE queue SET counter = ?, issues = issues + 1 WHERE id = ?"
            sql.execute(update, (value, request.id))
        return QueuedRequest(request.id, request.about, request.body, value, request.issues + 1)

    def withdraw(self, request: QueuedRequest) -> None:
        """Takes back the request's sequence number, so that it is issued again."""
        with sqlite.writing(self._sql, self.path) as sql:
            sql.execute("UPDATE queue SET counter = NULL WHERE id = ?", (request.id,))

    def drop_readings(self, device: str) -> None:
        with sqlite.writing(self._sql, self.path) as sql:
            sql.execute("DELETE FROM queue WHERE device = ? AND request IS NULL", (device,))

    def answer(self, device: str, request: QueuedRequest, outcome: Entry) -> None:
        """Takes the request off the queue, and logs its outcome."""
        with sqlite.writing(self._sql, self.path) as sql:
            sql.execute("DELETE FROM queue WHERE id = ?", (request.id,))
            kind = "answer" if "request" in request.about else "reading"
            self._append(device, kind, request.about | outcome)

    def latest(self, device: str, request: int | str) -> Entry | None:
        """The entry of a request's answer, or else of the request. A str is its idempotency key."""
        column = "key" if isinstance(request, str) else "request"
        query = f"SELECT entry FROM log WHERE device = ? AND {column} = ? ORDER BY sequence DESC"
        entry: Entry | None = json.loads(self._scalar(query, device, request) or "null")
        return entry

    def page(self, device: str, after: int) -> list[str]:
        """The entries whose `sequence` is above `after`, as JSON, up to about MAX_PAGE bytes."""
        query = "SELECT entry FROM log WHERE device = ? AND sequence > ? ORDER BY sequence"
        entries = []
        size = 0
        for (entry,) in self._sql.execute(query, (device, after)):
            entries.append(entry)
            size += len(entry)
            if size > MAX_PAGE:
                break
        return entries
