//! The tables of a store.
//!
//! A key's head and its small entries are neighbours in one B-tree. So a read or a small write
//! touches one leaf page, however many keys there are.

use super::Database;
use crate::keys::{Key, KeyKind, Logout};
use crate::storage::records::{Head, KeyId, Partitions, Summary};
use crate::storage::{Result, entries};
use anyhow::Context;
use mma::abi;
use rusqlite::types::ValueRef;
use rusqlite::{OptionalExtension, Row, params};

pub(super) const SCHEMA: &str = "
    CREATE TABLE summary (id INTEGER PRIMARY KEY, secret BLOB, count, size, is_open, uses_lost_s);
    -- A path is a key's id and then a name. The row with no name has the key's head. A value is
    -- its bytes, or the id of a row of long_values.
    CREATE TABLE entries (path BLOB PRIMARY KEY, len INTEGER, value) WITHOUT ROWID;
    CREATE TABLE long_values (id INTEGER PRIMARY KEY, value BLOB);
    -- A key is a byte for its kind, and then its text.
    CREATE TABLE keys (key BLOB PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE expiry_queue (is_session, queued_s, key BLOB, PRIMARY KEY (is_session, queued_s, key))
        WITHOUT ROWID;
    CREATE TABLE logouts (id INTEGER PRIMARY KEY, until_s);";

/// The longest value that is kept in `entries`. SQLite reads all of a row to compare its path.
const MAX_INLINE_VALUE: usize = 400;

/// A range of the names of one key's entries, as the first and the last path.
pub(in crate::storage) struct Names {
    first: Vec<u8>,
    last: Vec<u8>,
}

fn path(id: KeyId, name: &[u8]) -> Vec<u8> {
    [&id.0, name].concat()
}

impl Names {
    pub(in crate::storage) fn exactly(id: KeyId, name: &[u8]) -> Self {
        Self { first: path(id, name), last: path(id, name) }.after(id, b"")
    }

    pub(in crate::storage) fn with_prefix(id: KeyId, prefix: &[u8]) -> Self {
        let mut last = path(id, prefix);
        last.resize(id.0.len() + abi::MAX_NAME, u8::MAX);
        Self { first: path(id, prefix), last }.after(id, b"")
    }

    /// Leaves out `name` and the names before it. No range has the empty name, which is the head's.
    pub(in crate::storage) fn after(self, id: KeyId, name: &[u8]) -> Self {
        Self { first: self.first.max([&id.0, name, &[0]].concat()), ..self }
    }
}

pub(super) fn key_bytes(kind: KeyKind, text: &[u8]) -> Vec<u8> {
    [&[kind as u8], text].concat()
}

pub(super) fn key_in(row: &Row) -> Result<Key> {
    let parse = |bytes: &[u8]| Key::new(KeyKind::from_repr(*bytes.first()?)?, &bytes[1..]);
    Ok(row.get_ref(0)?.as_blob().ok().and_then(parse).context("a stored key is damaged")?)
}

/// The first `limit` of the keys that are in these partitions.
fn first_in(
    partitions: Partitions,
    limit: usize,
    keys: impl Iterator<Item = Result<Key>>,
) -> Result<Vec<Key>> {
    let is_in = |key: &Key| {
        partitions == Partitions::ALL || partitions.contains(KeyId::of(key).partition())
    };
    keys.filter(|key| key.as_ref().map_or(true, is_in)).take(limit).collect()
}

pub(super) fn unsigned(row: &Row, column: usize) -> rusqlite::Result<u64> {
    row.get::<_, i64>(column).map(|number| number.max(0) as u64)
}

impl Database {
    pub(in crate::storage) fn summary(&self) -> Result<Summary> {
        if let Some(partitions) = self.partitions {
            return self.summary_of(partitions);
        }
        let sql = "SELECT secret, count, size, is_open, uses_lost_s FROM summary";
        Ok(self.connection.query_row(sql, [], |row| {
            Ok(Summary {
                secret: row.get(0)?,
                count: unsigned(row, 1)?,
                size: unsigned(row, 2)?,
                is_open: row.get(3)?,
                uses_lost_s: unsigned(row, 4)?,
            })
        })?)
    }

    pub(in crate::storage) fn save_summary(&self, summary: &Summary) -> Result<()> {
        let &Summary { secret, count, size, is_open, uses_lost_s } = summary;
        self.execute(
            "REPLACE INTO summary VALUES (1, ?, ?, ?, ?, ?)",
            params![secret, count as i64, size as i64, is_open, uses_lost_s as i64],
        )
    }

    pub(in crate::storage) fn logouts(&self) -> Result<Vec<Logout>> {
        let mut query = self.connection.prepare_cached("SELECT id, until_s FROM logouts")?;
        let parse =
            |row: &Row| Ok(Logout { id: row.get::<_, i64>(0)? as u64, until_s: unsigned(row, 1)? });
        query.query_and_then([], parse)?.collect()
    }

    pub(in crate::storage) fn count_logouts(&self) -> Result<usize> {
        Ok(self.number("SELECT count(*) FROM logouts")? as usize)
    }

    pub(in crate::storage) fn save_logout(&self, Logout { id, until_s }: Logout) -> Result<()> {
        self.execute(
            "INSERT INTO logouts VALUES (?1, ?2) ON CONFLICT DO UPDATE SET until_s = max(until_s, ?2)",
            [id as i64, until_s as i64],
        )
    }

    pub(in crate::storage) fn delete_logouts_before(&self, time_s: u64) -> Result<()> {
        self.execute("DELETE FROM logouts WHERE until_s < ?", [time_s as i64])
    }

    pub(in crate::storage) fn head(&self, id: KeyId) -> Result<Option<Head>> {
        let mut query =
            self.connection.prepare_cached("SELECT value FROM entries WHERE path = ?")?;
        let bytes: Option<[u8; 40]> = query.query_row([id.0], |row| row.get(0)).optional()?;
        Ok(bytes.map(|bytes| {
            let [size, used_s, expires_s, spared_s, queued_s] =
                bytemuck::cast::<_, [[u8; 8]; 5]>(bytes).map(u64::from_le_bytes);
            Head { size, used_s, expires_s, spared_s, queued_s }
        }))
    }

    /// Replaces a head with one that has the same `queued_s`.
    pub(in crate::storage) fn update_head(&self, id: KeyId, head: &Head) -> Result<()> {
        let fields = [head.size, head.used_s, head.expires_s, head.spared_s, head.queued_s];
        let bytes: [u8; 40] = bytemuck::cast(fields.map(u64::to_le_bytes));
        self.save_row(&id.0, 0, &bytes)
    }

    /// Adds, changes or removes a key's head, with its rows in `keys` and `expiry_queue`.
    pub(in crate::storage) fn replace_head(
        &self,
        key: &Key,
        old: Option<Head>,
        new: Option<Head>,
    ) -> Result<()> {
        let (id, bytes) = (KeyId::of(key), key_bytes(key.kind(), key.text().as_bytes()));
        match new {
            _ if new == old => return Ok(()),
            Some(head) => self.update_head(id, &head)?,
            None => {
                self.execute("DELETE FROM entries WHERE path = ?", [id.0])?;
                self.execute("DELETE FROM keys WHERE key = ?", [&bytes])?;
            }
        }
        if old.is_none() {
            self.execute("INSERT INTO keys VALUES (?)", [&bytes])?;
        }
        let [from, to] = [old, new].map(|head| head.map(|head| head.queued_s as i64));
        let is_session = key.kind() == KeyKind::Session;
        if from != to && from.is_some() {
            let sql = "DELETE FROM expiry_queue WHERE is_session = ? AND queued_s = ? AND key = ?";
            self.execute(sql, params![is_session, from, bytes])?;
        }
        if from != to && to.is_some() {
            let sql = "INSERT INTO expiry_queue VALUES (?, ?, ?)";
            self.execute(sql, params![is_session, to, bytes])?;
        }
        Ok(())
    }

    /// Up to `limit` keys, in the order of kind and text, from this kind and text on.
    pub(in crate::storage) fn keys_from(
        &self,
        kind: KeyKind,
        text: &[u8],
        limit: usize,
    ) -> Result<Vec<Key>> {
        let sql = "SELECT key FROM keys WHERE key >= ? ORDER BY key";
        let mut query = self.connection.prepare_cached(sql)?;
        let keys = query.query_and_then([key_bytes(kind, text)], key_in)?;
        first_in(self.partitions.unwrap_or(Partitions::ALL), limit, keys)
    }

    /// Up to `limit` of the sessions, or of the other keys, whose `queued_s` is before `before_s`.
    pub(in crate::storage) fn queued_keys(
        &self,
        partitions: Partitions,
        is_session: bool,
        before_s: u64,
        limit: usize,
    ) -> Result<Vec<Key>> {
        let sql = "SELECT key FROM expiry_queue WHERE is_session = ? AND queued_s < ?
                   ORDER BY queued_s";
        let mut query = self.connection.prepare_cached(sql)?;
        first_in(
            partitions,
            limit,
            query.query_and_then(params![is_session, before_s as i64], key_in)?,
        )
    }

    /// Gives `visit` each entry's name and value in order, until it returns false. Without
    /// `wants_values`, every value is empty.
    pub(in crate::storage) fn scan(
        &self,
        names: &Names,
        wants_values: bool,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<bool>,
    ) -> Result<()> {
        let mut query = self.connection.prepare_cached(
            "SELECT path, CASE WHEN NOT ?3 THEN x'' WHEN typeof(value) = 'blob' THEN value
                 ELSE (SELECT value FROM long_values WHERE id = entries.value) END
             FROM entries WHERE path BETWEEN ?1 AND ?2 ORDER BY path",
        )?;
        let mut rows = query.query(params![names.first, names.last, wants_values])?;
        while let Some(row) = rows.next()? {
            let name = row.get_ref(0)?.as_blob().ok().and_then(|it| it.get(size_of::<KeyId>()..));
            let entry = Option::zip(name, row.get_ref(1)?.as_blob().ok());
            let (name, value) = entry.context("a stored entry is damaged")?;
            if !visit(name, value)? {
                break;
            }
        }
        Ok(())
    }

    fn save_row(&self, path: &[u8], len: usize, value: &dyn rusqlite::ToSql) -> Result<()> {
        self.execute(
            "INSERT INTO entries VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET len = ?2, value = ?3",
            params![path, len as i64, value],
        )
    }

    /// Returns the cost of the entry that this one replaces, or 0.
    pub(in crate::storage) fn put(&self, id: KeyId, name: &[u8], value: &[u8]) -> Result<u64> {
        let path = path(id, name);
        let sql = "SELECT len, value FROM entries WHERE path = ?";
        let old = self.connection.prepare_cached(sql)?.query_row([&path], |row| {
            let long_id = if let ValueRef::Integer(id) = row.get_ref(1)? { Some(id) } else { None };
            Ok((entries::cost(name.len(), unsigned(row, 0)? as usize), long_id))
        });
        let (old_cost, old_long_id) = old.optional()?.unwrap_or_default();
        if value.len() <= MAX_INLINE_VALUE {
            if let Some(long_id) = old_long_id {
                self.execute("DELETE FROM long_values WHERE id = ?", [long_id])?;
            }
            self.save_row(&path, value.len(), &value)?;
        } else if let Some(long_id) = old_long_id {
            self.execute("UPDATE long_values SET value = ? WHERE id = ?", params![value, long_id])?;
            self.save_row(&path, value.len(), &long_id)?;
        } else {
            self.execute("INSERT INTO long_values (value) VALUES (?)", [value])?;
            self.save_row(&path, value.len(), &self.connection.last_insert_rowid())?;
        }
        Ok(old_cost)
    }

    /// Returns the cost of the entries that were deleted.
    pub(in crate::storage) fn delete(&self, names: &Names) -> Result<u64> {
        let range = [&names.first, &names.last];
        let sql = "SELECT count(*), coalesce(sum(length(path) + len), 0)
                   FROM entries WHERE path BETWEEN ? AND ?";
        let mut query = self.connection.prepare_cached(sql)?;
        let (count, bytes) =
            query.query_row(range, |row| Ok((unsigned(row, 0)?, unsigned(row, 1)?)))?;
        if count > 0 {
            self.execute(
                "DELETE FROM long_values WHERE id IN (SELECT value FROM entries
                     WHERE path BETWEEN ? AND ? AND typeof(value) = 'integer')",
                range,
            )?;
            self.execute("DELETE FROM entries WHERE path BETWEEN ? AND ?", range)?;
        }
        Ok(bytes + count * (abi::ENTRY_COST - size_of::<KeyId>()) as u64)
    }

    /// Moves all entries of a key to a key that has none. The heads stay as they are.
    pub(in crate::storage) fn move_entries(&self, from: KeyId, to: KeyId) -> Result<()> {
        let names = Names::with_prefix(from, b"");
        self.execute(
            "UPDATE entries SET path = CAST(?3 || substr(path, length(?3) + 1) AS BLOB)
             WHERE path BETWEEN ?1 AND ?2",
            params![names.first, names.last, to.0],
        )
    }
}
