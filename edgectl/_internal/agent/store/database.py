"""host.sqlite: what one host keeps on its own disk.

| Table | Contents |
| --- | --- |
| desired | A standalone host's desired state (see local_store.py). In a host pool, etcd has that. |
| own | The host records: what this host serves, its subscribers, its plugin and its identity |
| audit | The changes that this host's API was asked for |
"""

import json
import sqlite3
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from edgectl._internal.agent.logs import log, timestamp
from edgectl._internal.agent.problems import DiskError
from edgectl._internal.agent.store import disk_reserve, sqlite
from edgectl._internal.agent.store.desired_state import Key
from edgectl._internal.agent.store.records import FORMAT

AUDIT_KEPT = 10_000  # audit records for the operator, and as many for each tenant
_SCHEMA = """
CREATE TABLE desired (kind TEXT, name TEXT, value TEXT, PRIMARY KEY (kind, name));
CREATE TABLE own (kind TEXT, name TEXT, value TEXT, PRIMARY KEY (kind, name));
CREATE TABLE audit (sequence INTEGER PRIMARY KEY AUTOINCREMENT, actor TEXT, value TEXT);
CREATE INDEX audit_by_actor ON audit (actor, sequence);
"""


class Statement(NamedTuple):
    sql: str
    parameters: Sequence[object]


class Database:
    """The open file. Its writes raise DiskError if they fail, and then change nothing."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "host.sqlite"
        self.reserve = disk_reserve.DiskReserve(folder / "reserve")
        with sqlite.opening(self.path, _SCHEMA, FORMAT) as self._sql:
            # Some builds of SQLite overwrite deleted data, which takes as much free space as the
            # data had. A removal has to work on a full disk.
            self._sql.execute("PRAGMA secure_delete = FAST")
            # A copy of the table `own`. Change it only through `update_host_records`.
            self.host_records = self.read("own")

    def close(self) -> None:
        """Lets another process open the file. `host_records` can still be read."""
        self._sql.close()

    def read(self, table: str) -> dict[Key, Any]:
        rows = self._sql.execute(f"SELECT kind, name, value FROM {table}")
        return {(kind, name): json.loads(value) for kind, name, value in rows}

    def _transact(self, statements: Sequence[Statement]) -> int:
        with sqlite.writing(self._sql, self.path) as sql:
            cursors = [sql.execute(each.sql, each.parameters) for each in statements]
        return cursors[0].lastrowid or 0

    def _execute(self, *statements: Statement, is_removal: bool) -> int:
        """Runs the statements as one transaction, and returns the row id that the first inserted.

        On a full disk, a removal may use the disk reserve. The reserve is released a little at a
        time, since whatever filled the disk would take the rest.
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
            has_used_reserve = step > disk_reserve.STEP
            if has_used_reserve:  # emptying the write-ahead log wins the space back
                with suppress(sqlite3.Error):
                    self._sql.execute("PRAGMA wal_checkpoint(TRUNCATE)")
                self.reserve.refill()

    def write(self, table: str, values: dict[Key, Any]) -> None:
        """Writes the records atomically. A value of None deletes its record."""
        delete = f"DELETE FROM {table} WHERE kind = ? AND name = ?"
        replace = f"REPLACE INTO {table} VALUES (?, ?, ?)"
        statements = []
        for key, value in values.items():
            if value is None:
                statements.append(Statement(delete, key))
            else:
                statements.append(Statement(replace, (*key, json.dumps(value))))
        self._execute(*statements, is_removal=all(value is None for value in values.values()))

    def update_host_records(self, values: dict[Key, Any]) -> None:
        """Changes `host_records` atomically, on disk and in memory. None deletes a record."""
        changed = {
            key: value for key, value in values.items() if self.host_records.get(key) != value
        }
        if not changed:
            return
        self.write("own", changed)
        for key, value in changed.items():
            if value is None:
                del self.host_records[key]
            else:
                self.host_records[key] = value

    def host_records_of(self, wanted_kind: str) -> dict[str, Any]:
        """The host records of one kind, by name."""
        records = self.host_records.items()
        return {name: value for (kind, name), value in records if kind == wanted_kind}

    def begin_audit(
        self, actor: str, record: dict[str, Any], *, is_removal: bool
    ) -> dict[str, Any]:
        """Stores an audit record with an unknown outcome, and returns it for `end_audit`.

        Call this before making the change, so that no change goes without a trace. `actor` is the
        tenant that asked, or "" for the operator.
        """
        record = {"time": timestamp(precision="milliseconds"), **record, "outcome": "unknown"}
        cutoff = "SELECT sequence FROM audit WHERE actor = ?1 ORDER BY 1 DESC LIMIT 1 OFFSET ?2"
        trim = f"DELETE FROM audit WHERE actor = ?1 AND sequence <= ({cutoff})"
        sequence = self._execute(
            Statement("INSERT INTO audit VALUES (NULL, ?, ?)", (actor, json.dumps(record))),
            Statement(trim, (actor, AUDIT_KEPT)),
            is_removal=is_removal,
        )
        return record | {"sequence": sequence}

    def end_audit(self, record: dict[str, Any], *, is_removal: bool) -> None:
        """Logs the record, with the outcome that the caller has set, and stores it if it can."""
        log("info", "audit", **{key: value for key, value in record.items() if key != "time"})
        self.save_audit(record, is_removal=is_removal)

    def save_audit(self, record: dict[str, Any], *, is_removal: bool = False) -> None:
        """Stores the record's outcome, unless the disk is full or the file has been closed."""
        update = Statement(
            "UPDATE audit SET value = ? WHERE sequence = ?",
            (json.dumps(record), record["sequence"]),
        )
        with suppress(DiskError):
            self._execute(update, is_removal=is_removal)

    def audit(self, after: int, tenant: str | None) -> list[dict[str, Any]]:
        """The audit records whose sequence number is above `after`.

        A tenant sees its own requests, and the operator's requests that concern it. The operator,
        whose `tenant` is None, sees all.
        """
        if tenant:
            visible = "actor IN ('', ?2) AND json_extract(value, '$.tenant') = ?2"
        else:
            visible = "?2 IS NULL"  # always true; the query must use both of its parameters
        query = f"SELECT sequence, value FROM audit WHERE {visible} AND sequence > ?1 ORDER BY 1"
        rows = self._sql.execute(query, (after, tenant))
        return [json.loads(value) | {"sequence": sequence} for sequence, value in rows]
