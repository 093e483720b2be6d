"""Opens and writes the agent's SQLite files. A transaction is durable once it has ended."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edgectl._internal.agent.problems import DiskError, Problem


@contextmanager
def opening(path: Path, schema: str, version: int) -> Iterator[sqlite3.Connection]:
    """Opens the file, and creates `schema` in it if it is new. The connection outlasts the block.

    Make the first reads in the block, so that a damaged file is reported as one that cannot be
    opened.
    """
    try:
        sql = sqlite3.connect(path)
        # With exclusive locking, WAL needs no shared-memory file, so this works on a full disk too.
        for pragma in ("locking_mode = EXCLUSIVE", "journal_mode = WAL", "synchronous = FULL"):
            sql.execute(f"PRAGMA {pragma}")
        (found,) = sql.execute("PRAGMA user_version").fetchone()
        if found == 0:
            sql.executescript(f"BEGIN; {schema} PRAGMA user_version = {version}; COMMIT;")
        elif 0 < found < version:
            # Formats differ only in their records, whose readers accept the older ones too.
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
    """Runs the block as one transaction. Raises DiskError if that fails."""
    try:
        with sql:
            yield sql
    except sqlite3.Error as error:
        raise DiskError(f"cannot write {path}: {error}\nNothing was changed.") from None
