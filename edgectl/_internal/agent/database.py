"""A host's own SQLite file. It holds what the host serves; and without a pool, all else too."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from edgectl._internal.agent import sqlite
from edgectl._internal.agent.logs import log, timestamp
from edgectl._internal.agent.problems import DiskError
from edgectl._internal.agent.records import FORMAT
from edgectl._internal.agent.store import Key

AUDIT_KEPT = 10_000  # for the operator, and for each tenant
_RESERVE = 4 << 20
_SCHEMA = """
CREATE TABLE desired (kind TEXT, name TEXT, value TEXT, PRIMARY KEY (kind, name));
CREATE TABLE own (kind TEXT, name TEXT, value TEXT, PRIMARY KEY (kind, name));
CREATE TABLE audit (sequence INTEGER PRIMARY KEY AUTOINCREMENT, actor TEXT, value TEXT);
CREATE INDEX audit_by_actor ON audit (actor, sequence);
"""

Statement = tuple[str, Sequence[object]]


class Database:
    def __init__(self, folder: Path) -> None:
        self.path, self._reserve = folder / "host.sqlite", folder / "reserve"
        with sqlite.opening(self.path, _SCHEMA, FORMAT) as self._sql:
            self.own = self.read("own")

    def read(self, table: str) -> dict[Key, Any]:
        rows = self._sql.execute(f"SELECT kind, name, value FROM {table}")
        return {(kind, name): json.loads(value) for kind, name, value in rows}

    def keep_reserve(self) -> None:
        """Room that is given up when the disk fills, so that a chain can still be removed."""
        with suppress(OSError), self._reserve.open("ab") as file:
            os.posix_fallocate(file.fileno(), 0, _RESERVE)

    def _execute(self, *statements: Statement) -> int:
        try:
            with sqlite.writing(self._sql, self.path) as sql:
                cursors = [sql.execute(*each) for each in statements]
        except DiskError:
            if not self._reserve.exists():
                raise
            self._reserve.unlink()
            return self._execute(*statements)
        return cursors[0].lastrowid or 0

    def write(self, table: str, values: dict[Key, Any]) -> None:
        """All or none. None deletes."""
        statements = (
            (f"DELETE FROM {table} WHERE kind = ? AND name = ?", key)
            if value is None
            else (f"REPLACE INTO {table} VALUES (?, ?, ?)", (*key, json.dumps(value)))
            for key, value in values.items()
        )
        self._execute(*statements)

    def keep(self, values: dict[Key, Any]) -> None:
        """Changes `own`."""
        if changed := {key: it for key, it in values.items() if self.own.get(key) != it}:
            self.write("own", changed)
            for key, value in changed.items():
                if value is None:
                    del self.own[key]
                else:
                    self.own[key] = value

    def all_own(self, kind: str) -> dict[str, Any]:
        return {name: it for (own, name), it in self.own.items() if own == kind}

    def begin_audit(self, actor: str, record: dict[str, Any]) -> dict[str, Any]:
        """Before the change, so that none goes without a trace. `actor` is a tenant, or empty."""
        record = {"time": timestamp(precision="milliseconds"), **record, "outcome": "unknown"}
        oldest = "SELECT sequence FROM audit WHERE actor = ?1 ORDER BY 1 DESC LIMIT 1 OFFSET ?2"
        sequence = self._execute(
            ("INSERT INTO audit VALUES (NULL, ?, ?)", (actor, json.dumps(record))),
            (f"DELETE FROM audit WHERE actor = ?1 AND sequence <= ({oldest})", (actor, AUDIT_KEPT)),
        )
        return record | {"sequence": sequence}

    def end_audit(self, record: dict[str, Any]) -> None:
        log("info", "audit", **{key: it for key, it in record.items() if key != "time"})
        with suppress(DiskError):
            update = "UPDATE audit SET value = ? WHERE sequence = ?"
            self._execute((update, (json.dumps(record), record["sequence"])))

    def audit(self, after: int, tenant: str | None) -> list[dict[str, Any]]:
        """For a tenant, what it asked for, and what the operator asked of its things."""
        own = (
            "actor IN ('', ?2) AND json_extract(value, '$.tenant') = ?2" if tenant else "?2 IS NULL"
        )
        query = f"SELECT sequence, value FROM audit WHERE {own} AND sequence > ?1 ORDER BY 1"
        rows = self._sql.execute(query, (after, tenant))
        return [json.loads(value) | {"sequence": sequence} for sequence, value in rows]
