"""Opens the agent's SQLite files, in which a transaction is on the disk when it ends."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edgectl._internal.agent.problems import DiskError, Problem


@contextmanager
def opening(path: Path, schema: str, version: int) -> Iterator[sqlite3.Connection]:
    """The block makes the first reads. The connection outlasts it."""
    try:
        sql = sqlite3.connect(path)
        # Being its only user, it needs no shared memory, so it opens on a full disk too.
        for pragma in ("locking_mode = EXCLUSIVE", "journal_mode = WAL", "synchronous = FULL"):
            sql.execute(f"PRAGMA {pragma}")
        (found,) = sql.execute("PRAGMA user_version").fetchone()
        if found == 0:
            sql.executescript(f"BEGIN; {schema} PRAGMA user_version = {version}; COMMIT;")
        elif 0 < found < version:  # only the records differ, and their readers know the older ones
            sql.execute(f"PRAGMA user_version = {version}")
        elif found != version:
            sql.close()
            cause = f"{path} has format {found}, and this edgectl knows {version}"
            raise Problem(f"{cause}\nUpgrade edgectl.")
        yield sql
    except (sqlite3.Error, ValueError) as error:
        raise DiskError(f"cannot open {path}: {error}") from None


@contextmanager
def writing(sql: sqlite3.Connection, path: Path) -> Iterator[sqlite3.Connection]:
    try:
        with sql:
            yield sql
    except sqlite3.Error as error:
        raise DiskError(f"cannot write {path}: {error}\nNothing was changed.") from None
