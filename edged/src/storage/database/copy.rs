//! A *working copy*: the database in which a host of a host pool keeps its partitions' data.
//!
//! It has a store's tables and a few more. The object store has the truth, so a copy is never
//! synced, and no start trusts one. Only a reload passes a copy on.

use super::rows::{self, key_bytes, key_in, unsigned};
use super::{Database, PAGE_SIZE};
use crate::keys::Key;
use crate::storage::Result;
use crate::storage::records::{KeyId, PARTITIONS, Partitions, Summary};
use rusqlite::{OptionalExtension, Row, params};
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// Not a store's, so that no single host would take a copy for its own store.
const APPLICATION_ID: [u8; 4] = *b"EdgC";
/// A daemon that takes over a copy of another version starts an empty one.
const VERSION: i64 = 1;

const SCHEMA: &str = "
    -- last_commit is null while the partition's rows are part of the way through a commit.
    CREATE TABLE partitions (number INTEGER PRIMARY KEY, last_commit, count, size);
    CREATE TABLE key_ids (id BLOB PRIMARY KEY, key BLOB) WITHOUT ROWID;
    -- These have rows only between one daemon's end and the next one's start.
    CREATE TABLE handed_over (store_id TEXT);
    CREATE TABLE open_logs (number INTEGER PRIMARY KEY, uses_lost_s, tag TEXT, head BLOB);";

/// How much of a partition's log a copy has, and the partition's totals at that point.
#[derive(Clone, Copy, Default, PartialEq)]
pub(in crate::storage) struct Position {
    pub commit: u64,
    pub count: u64,
    pub size: u64,
}

impl Position {
    pub(in crate::storage) fn summary(self) -> Summary {
        Summary { count: self.count, size: self.size, ..Summary::default() }
    }
}

/// A partition that was open when its daemon ended.
pub(in crate::storage) struct OpenLog {
    pub partition: u8,
    pub uses_lost_s: u64,
    pub tag: String,
    pub head: Vec<u8>,
}

/// The ranges of ids, and so of paths, that make up a partition. Each leaves out its end.
fn ranges(partition: u8) -> impl Iterator<Item = [Vec<u8>; 2]> {
    let end = |first: u8| first.checked_add(1).map_or(vec![u8::MAX; 2048], |next| vec![next]);
    (partition..=u8::MAX).step_by(PARTITIONS.into()).map(move |first| [vec![first], end(first)])
}

impl Database {
    fn open_copy(path: &Path) -> Result<Self> {
        let mut database = Self::open_writer(path)?;
        database.connection.execute_batch("PRAGMA synchronous = OFF")?;
        database.partitions = Some(Partitions::ALL);
        Ok(database)
    }

    /// Makes an empty copy, in place of any that is there.
    pub(in crate::storage) fn create_copy(path: &Path) -> anyhow::Result<Self> {
        Self::remove(path)?;
        File::options().write(true).create_new(true).mode(0o600).open(path)?;
        let database = Self::open_copy(path)?;
        database.connection.execute_batch(&format!(
            "PRAGMA page_size = {PAGE_SIZE}; PRAGMA auto_vacuum = INCREMENTAL;
             PRAGMA journal_mode = WAL; BEGIN;
             PRAGMA application_id = {}; PRAGMA user_version = {VERSION}; {} {SCHEMA} COMMIT",
            i32::from_be_bytes(APPLICATION_ID),
            rows::SCHEMA,
        ))?;
        Ok(database)
    }

    /// Leaves the copy to the next daemon.
    pub(in crate::storage) fn hand_over(&self, store_id: &str, logs: &[OpenLog]) -> Result<()> {
        self.transaction(|| {
            for OpenLog { partition, uses_lost_s, tag, head } in logs {
                let row = params![partition, *uses_lost_s as i64, tag, head];
                self.execute("INSERT INTO open_logs VALUES (?, ?, ?, ?)", row)?;
            }
            self.execute("INSERT INTO handed_over VALUES (?)", [store_id])
        })
    }

    /// Opens the copy, if it was handed over for this `store_id`.
    pub(in crate::storage) fn take_over(
        path: &Path,
        store_id: &str,
    ) -> Result<Option<(Self, Vec<OpenLog>)>> {
        let database = Self::open_copy(path)?;
        if database.number("PRAGMA user_version")? != VERSION {
            return Ok(None);
        }
        let logs = database.transaction(|| {
            let sql = "DELETE FROM handed_over WHERE store_id = ?";
            if database.connection.execute(sql, [store_id])? == 0 {
                return Ok(None);
            }
            let sql = "DELETE FROM open_logs RETURNING number, uses_lost_s, tag, head";
            let parse = |row: &Row| -> Result<_> {
                let (partition, uses_lost_s) = (row.get(0)?, unsigned(row, 1)?);
                Ok(OpenLog { partition, uses_lost_s, tag: row.get(2)?, head: row.get(3)? })
            };
            let mut query = database.connection.prepare(sql)?;
            query.query_and_then([], parse)?.collect::<Result<_>>().map(Some)
        })?;
        Ok(logs.map(|logs| (database, logs)))
    }

    /// A reader whose lists and totals have only these partitions. The others' rows may be stale.
    pub(in crate::storage) fn read_copy(path: &Path, partitions: Partitions) -> Result<Self> {
        let mut database = Self::open_reader(path)?;
        database.partitions = Some(partitions);
        Ok(database)
    }

    /// `None` if the partition's rows are those of no commit.
    pub(in crate::storage) fn position(&self, partition: u8) -> Result<Option<Position>> {
        let sql = "SELECT last_commit, count, size FROM partitions WHERE number = ?";
        let row = self.connection.prepare_cached(sql)?.query_row([partition], |row| {
            let Some(commit) = row.get::<_, Option<i64>>(0)? else { return Ok(None) };
            let (count, size) = (unsigned(row, 1)?, unsigned(row, 2)?);
            Ok(Some(Position { commit: commit as u64, count, size }))
        });
        Ok(row.optional()?.unwrap_or(Some(Position::default())))
    }

    pub(in crate::storage) fn save_position(
        &self,
        partition: u8,
        position: Option<Position>,
    ) -> Result<()> {
        let Position { commit, count, size } = position.unwrap_or_default();
        let row = params![partition, position.map(|_| commit as i64), count as i64, size as i64];
        self.execute("REPLACE INTO partitions VALUES (?, ?, ?, ?)", row)
    }

    pub(super) fn summary_of(&self, partitions: Partitions) -> Result<Summary> {
        let sql = "SELECT coalesce(sum(count), 0), coalesce(sum(size), 0) FROM partitions
                   WHERE (? >> number) & 1";
        Ok(self.connection.query_row(sql, [partitions.0 as i64], |row| {
            Ok(Summary { count: unsigned(row, 0)?, size: unsigned(row, 1)?, ..Summary::default() })
        })?)
    }

    /// Adds a key to its partition's index, or removes it.
    pub(in crate::storage) fn index_key(&self, key: &Key, exists: bool) -> Result<()> {
        let id = KeyId::of(key).0;
        if exists {
            let bytes = key_bytes(key.kind(), key.text().as_bytes());
            self.execute("INSERT INTO key_ids VALUES (?, ?)", params![id, bytes])
        } else {
            self.execute("DELETE FROM key_ids WHERE id = ?", [id])
        }
    }

    /// Calls `visit` with each of a partition's keys.
    pub(in crate::storage) fn each_key_of(
        &self,
        partition: u8,
        mut visit: impl FnMut(&Key) -> Result<()>,
    ) -> Result<()> {
        let mut query =
            self.connection.prepare("SELECT key FROM key_ids WHERE id >= ? AND id < ?")?;
        for range in ranges(partition) {
            query.query_and_then(range, key_in)?.try_for_each(|key| visit(&key?))?;
        }
        Ok(())
    }

    /// Deletes all of a partition's rows, within a transaction.
    pub(in crate::storage) fn clear_partition(&self, partition: u8) -> Result<()> {
        self.each_key_of(partition, |key| {
            self.replace_head(key, self.head(KeyId::of(key))?, None)
        })?;
        for [first, end] in ranges(partition) {
            for sql in [
                "DELETE FROM key_ids WHERE id >= ? AND id < ?",
                "DELETE FROM long_values WHERE id IN (SELECT value FROM entries
                     WHERE path >= ? AND path < ? AND typeof(value) = 'integer')",
                "DELETE FROM entries WHERE path >= ? AND path < ?",
            ] {
                self.execute(sql, [&first, &end])?;
            }
        }
        self.execute("DELETE FROM partitions WHERE number = ?", [partition])
    }
}
