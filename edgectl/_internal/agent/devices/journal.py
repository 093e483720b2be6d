"""A hub's SQLite file: its devices, what waits for each, and their logs.

Every method that writes is one transaction, which is on the disk when it returns.
"""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from edgectl._internal.agent.logs import timestamp
from edgectl._internal.agent.store import sqlite

FORMAT = 1
MAX_LOG = 4 << 20  # bytes of JSON for each device
MAX_PAGE = 256 << 10
_COUNTERS_KEPT = 16_384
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

Entry = dict[str, Any]


class Registration(NamedTuple):
    name: str  # TENANT/NAME
    settings: dict[str, Any]
    descriptor: bytes
    token: str  # sealed


@dataclass(frozen=True)
class QueuedRequest:
    id: int
    about: Entry  # what its answer repeats; a reading has no `request`
    body: bytes
    counter: int | None  # its sequence number for `caplets`, once it may have been sent
    issues: int  # how many of those it has had


class Journal:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "devices.sqlite"
        with sqlite.opening(self.path, _SCHEMA, FORMAT) as self._sql, self._sql:
            if not self._one("SELECT identity FROM hub"):
                self._sql.execute("INSERT INTO hub VALUES (?)", (os.urandom(8).hex(),))
            self.identity: str = self._one("SELECT identity FROM hub")

    def _one(self, query: str, *values: object) -> Any:
        return (self._sql.execute(query, values).fetchone() or [None])[0]

    def devices(self) -> list[Registration]:
        rows = self._sql.execute("SELECT * FROM devices")
        return [Registration(name, json.loads(settings), *rest) for name, settings, *rest in rows]

    def register(self, it: Registration) -> None:
        with sqlite.writing(self._sql, self.path) as sql:
            row = it.name, json.dumps(it.settings), it.descriptor, it.token
            sql.execute("REPLACE INTO devices VALUES (?, ?, ?, ?)", row)

    def remove(self, device: str) -> None:
        """Its counter stays a while, since the same token may come back."""
        with sqlite.writing(self._sql, self.path) as sql:
            for table, column in (("devices", "name"), ("queue", "device"), ("log", "device")):
                sql.execute(f"DELETE FROM {table} WHERE {column} = ?", (device,))

    def _append(self, device: str, kind: str, about: Entry) -> Entry:
        last = "SELECT sequence + 1, total FROM log WHERE device = ? ORDER BY sequence DESC"
        sequence, total = self._sql.execute(last, (device,)).fetchone() or (1, 0)
        entry = {"sequence": sequence, "time": timestamp(precision="milliseconds"), "kind": kind}
        entry |= ({"request": sequence} if kind == "request" else {}) | about
        total += len(text := json.dumps(entry))
        row = device, sequence, total, entry.get("request"), entry.get("key"), text
        self._sql.execute("INSERT INTO log VALUES (?, ?, ?, ?, ?, ?)", row)
        self._sql.execute(
            "DELETE FROM log WHERE device = ?1 AND total <= ?2 AND NOT EXISTS"
            " (SELECT 1 FROM queue WHERE device = ?1 AND request = log.sequence)",
            (device, total - MAX_LOG),
        )
        return entry

    def enqueue(self, device: str, about: Entry, body: bytes, *, is_reading: bool = False) -> Entry:
        with sqlite.writing(self._sql, self.path) as sql:
            entry = about if is_reading else self._append(device, "request", about)
            about = about if is_reading else {"request": entry["request"], **about}
            row = device, json.dumps(about), body, about.get("request")
            sql.execute("INSERT INTO queue VALUES (NULL, ?, ?, ?, NULL, 0, ?)", row)
        return entry

    def queued(self, device: str) -> tuple[int, int]:
        """How many requests wait, and how many readings."""
        query = "SELECT count(request), count(*) - count(request) FROM queue WHERE device = ?"
        requests, readings = self._sql.execute(query, (device,)).fetchone()
        return requests, readings

    def first(self, device: str) -> QueuedRequest | None:
        query = "SELECT id, about, body, counter, issues FROM queue WHERE device = ? ORDER BY id"
        row = self._sql.execute(query, (device,)).fetchone()
        return QueuedRequest(row[0], json.loads(row[1]), *row[2:]) if row else None

    def issue(self, it: QueuedRequest, token: bytes, now: int) -> QueuedRequest:
        """Gives it a sequence number, above all that the token has had."""
        with sqlite.writing(self._sql, self.path) as sql:
            before = self._one("SELECT value FROM counters WHERE token = ?", token)
            value = max(now, (before or 0) + 1)
            sql.execute("REPLACE INTO counters VALUES (?, ?)", (token, value))
            if before is None:
                old = "SELECT rowid FROM counters ORDER BY 1 DESC LIMIT 1 OFFSET ?"
                sql.execute(f"DELETE FROM counters WHERE rowid <= ({old})", (_COUNTERS_KEPT,))
            update = "UPDATE queue SET counter = ?, issues = issues + 1 WHERE id = ?"
            sql.execute(update, (value, it.id))
        return QueuedRequest(it.id, it.about, it.body, value, it.issues + 1)

    def withdraw(self, it: QueuedRequest) -> None:
        """So that it is issued anew."""
        with sqlite.writing(self._sql, self.path) as sql:
            sql.execute("UPDATE queue SET counter = NULL WHERE id = ?", (it.id,))

    def drop_readings(self, device: str) -> None:
        with sqlite.writing(self._sql, self.path) as sql:
            sql.execute("DELETE FROM queue WHERE device = ? AND request IS NULL", (device,))

    def answer(self, device: str, it: QueuedRequest, outcome: Entry) -> None:
        with sqlite.writing(self._sql, self.path) as sql:
            sql.execute("DELETE FROM queue WHERE id = ?", (it.id,))
            self._append(
                device, "answer" if "request" in it.about else "reading", it.about | outcome
            )

    def latest(self, device: str, request: int | str) -> Entry | None:
        """A request's answer, or else the request: by its number, or by its key."""
        column = "key" if isinstance(request, str) else "request"
        query = f"SELECT entry FROM log WHERE device = ? AND {column} = ? ORDER BY sequence DESC"
        entry: Entry | None = json.loads(self._one(query, device, request) or "null")
        return entry

    def page(self, device: str, after: int) -> list[str]:
        """The next entries, as JSON."""
        query = "SELECT entry FROM log WHERE device = ? AND sequence > ? ORDER BY sequence"
        entries, size = [], 0
        for (entry,) in self._sql.execute(query, (device, after)):
            entries.append(entry)
            if (size := size + len(entry)) > MAX_PAGE:
                break
        return entries
