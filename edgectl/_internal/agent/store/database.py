"""A host's own SQLite file. It holds what the host serves; and without a pool, all else too."""

import json
import sqlite3
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from edgectl._internal.agent.logs import log, timestamp
from edgectl._internal.agent.problems import DiskError
from edgectl._internal.agent.store import disk_reserve, sqlite
from edgectl._internal.agent.store.desired_state import Key
from edgectl._internal.agent.store.records import FORMAT

AUDIT_KEPT = 10_000  # for the operator, and for each tenant
_SCHEMA = """
CREATE TABLE desired (kind TEXT, name TEXT, value TEXT, PRIMARY KEY (kind, name));
CREATE TABLE own (kind TEXT, name TEXT, value TEXT, PRIMARY KEY (kind, name));
CREATE TABLE audit (sequence INTEGER PRIMARY KEY AUTOINCREMENT, actor TEXT, value TEXT);
CREATE INDEX audit_by_actor ON audit (actor, sequence);
"""

Statement = tuple[str, Sequence[object]]


class Database:
    def __init__(self, folder: Path) -> None:
        self.path, self.reserve = (
            folder / "host.sqlite",
            disk_reserve.DiskReserve(folder / "reserve"),
        )
        with sqlite.opening(self.path, _SCHEMA, FORMAT) as self._sql:
            # Some builds overwrite what is deleted, which takes as much room as it had.
            self._sql.execute("PRAGMA secure_delete = FAST")
            self.host_records = self.read("own")

    def read(self, table: str) -> dict[Key, Any]:
        rows = self._sql.execute(f"SELECT kind, name, value FROM {table}")
        return {(kind, name): json.loads(value) for kind, name, value in rows}

    def _transact(self, statements: Sequence[Statement]) -> int:
        with sqlite.writing(self._sql, self.path) as sql:
            cursors = [sql.execute(*each) for each in statements]
        return cursors[0].lastrowid or 0

    def _execute(self, *statements: Statement, is_removal: bool) -> int:
        """Only a removal may use the reserve. It is released a little at a time, since whatever
        filled the disk would take the rest.
        """
        step = disk_reserve.STEP
        try:
            while True:
                try:
                    return self._transact(statements)
                except DiskError:
                    if not is_removal or not self.reserve.release(step):
                        raise
                    step *= 2
        finally:
            if step > disk_reserve.STEP:  # emptying the write-ahead log wins the room back
                with suppress(sqlite3.Error):
                    self._sql.execute("PRAGMA wal_checkpoint(TRUNCATE)")
                self.reserve.refill()

    def write(self, table: str, values: dict[Key, Any]) -> None:
        """All or none. None deletes."""
        statements = (
            (f"DELETE FROM {table} WHERE kind = ? AND name = ?", key)
            if value is None
            else (f"REPLACE INTO {table} VALUES (?, ?, ?)", (*key, json.dumps(value)))
            for key, value in values.items()
        )
        self._execute(*statements, is_removal=all(it is None for it in values.values()))

    def update_host_records(self, values: dict[Key, Any]) -> None:
        """Changes `own`."""
        if changed := {key: it for key, it in values.items() if self.host_records.get(key) != it}:
            self.write("own", changed)
            for key, value in changed.items():
                if value is None:
                    del self.host_records[key]
                else:
                    self.host_records[key] = value

    def host_records_of(self, kind: str) -> dict[str, Any]:
        return {name: it for (own, name), it in self.host_records.items() if own == kind}

    def begin_audit(
        self, actor: str, record: dict[str, Any], *, is_removal: bool
    ) -> dict[str, Any]:
        """Before the change, so that none goes without a trace. `actor` is a tenant, or empty."""
        record = {"time": timestamp(precision="milliseconds"), **record, "outcome": "unknown"}
        oldest = "SELECT sequence FROM audit WHERE actor = ?1 ORDER BY 1 DESC LIMIT 1 OFFSET ?2"
        sequence = self._execute(
            ("INSERT INTO audit VALUES (NULL, ?, ?)", (actor, json.dumps(record))),
            (f"DELETE FROM audit WHERE actor = ?1 AND sequence <= ({oldest})", (actor, AUDIT_KEPT)),
            is_removal=is_removal,
        )
        return record | {"sequence": sequence}

    def end_audit(self, record: dict[str, Any], *, is_removal: bool) -> None:
        log("info", "audit", **{key: it for key, it in record.items() if key != "time"})
        with suppress(DiskError):
            update = "UPDATE audit SET value = ? WHERE sequence = ?"
            self._execute((update, (json.dumps(record), record["sequence"])), is_removal=is_removal)

    def audit(self, after: int, tenant: str | None) -> list[dict[str, Any]]:
        """For a tenant, what it asked for, and what the operator asked of its things."""
        own = (
            "actor IN ('', ?2) AND json_extract(value, '$.tenant') = ?2" if tenant else "?2 IS NULL"
        )
        query = f"SELECT sequence, value FROM audit WHERE {own} AND sequence > ?1 ORDER BY 1"
        rows = self._sql.execute(query, (after, tenant))
        return [json.loads(value) | {"sequence": sequence} for sequence, value in rows]
