//! The changes of one commit. It keeps the keys' heads and the store's summary in step with their
//! entries, and holds each change to the chain's limit and the tenant's quota.

use super::database::{Database, Names};
use super::entries::{self, Change};
use super::journal::{Journal, Record};
use super::records::{Head, KeyId, Summary, Use};
use super::{Error, Result};
use crate::keys::{Key, KeyKind};
use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// A tenant's quota `storage`, and how much of it all of the tenant's stores take.
pub(super) struct Allowance {
    pub limit: u64,
    pub used: Arc<AtomicU64>,
}

impl Allowance {
    fn take(&self, bytes: u64) -> Result<()> {
        let add = |used: u64| used.checked_add(bytes).filter(|&sum| sum <= self.limit);
        self.used.fetch_update(SeqCst, SeqCst, add).or(Err(Error::OverQuota(self.limit)))?;
        Ok(())
    }

    /// Replaces a charge of `from` with a charge of `to`, whatever the limit.
    pub(super) fn change(&self, from: u64, to: u64) {
        // A decrease wraps around, and so does the addition.
        self.used.fetch_add(to.wrapping_sub(from), SeqCst);
    }
}

pub(super) struct Edit<'a> {
    pub database: &'a Database,
    pub summary: Summary,
    pub allowance: &'a Allowance,
    /// What the allowance counts for this store. It only grows until the commit is over.
    pub charged: u64,
    /// In a host pool, this gets a record of each change.
    pub journal: Option<&'a RefCell<Journal>>,
}

fn record(journal: Option<&RefCell<Journal>>, record: Record) -> Result<()> {
    journal.map_or(Ok(()), |journal| journal.borrow_mut().add(record))
}

/// Returns the cost of the entries that the change replaces or deletes.
pub(super) fn apply_change(database: &Database, id: KeyId, change: Change) -> Result<u64> {
    match change {
        Change::Put { name, value } => database.put(id, name, value),
        Change::Delete { name } => database.delete(&Names::exactly(id, name)),
        Change::DeletePrefix { prefix } => database.delete(&Names::with_prefix(id, prefix)),
    }
}

/// Changes the entries of one key, and follows their size.
pub(super) struct KeyEdit<'a> {
    database: &'a Database,
    journal: Option<&'a RefCell<Journal>>,
    id: KeyId,
    pub size: u64,
}

impl KeyEdit<'_> {
    pub(super) fn apply(&mut self, change: Change) -> Result<()> {
        record(self.journal, Record::Change(self.id, change))?;
        if let Change::Put { name, value } = change {
            self.size += entries::cost(name.len(), value.len());
        }
        self.size = self.size.saturating_sub(apply_change(self.database, self.id, change)?);
        Ok(())
    }

    pub(super) fn clear(&mut self) -> Result<()> {
        self.apply(Change::DeletePrefix { prefix: b"" })
    }
}

impl Edit<'_> {
    /// Runs `body`, and undoes its changes alone if it passes a limit or a quota. Any other error is
    /// for the whole commit.
    pub(super) fn attempt<T>(
        &mut self,
        body: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Result<T>> {
        let (database, mark) = (self.database, self.journal.map(|it| (it, it.borrow().len())));
        let result = database.attempt(|| body(self))?;
        if let (Err(_), Some((journal, len))) = (&result, mark) {
            journal.borrow_mut().truncate(len);
        }
        Ok(result)
    }

    /// Lets this commit grow the store by `bytes`, even if the tenant's quota has no room.
    pub(super) fn charge_past_quota(&mut self, bytes: u64) {
        self.allowance.change(0, bytes);
        self.charged += bytes;
    }

    /// Adds, changes or removes a key's head. The caller keeps the summary in step.
    pub(super) fn replace_head(
        &self,
        key: &Key,
        old: Option<Head>,
        new: Option<Head>,
    ) -> Result<()> {
        if old != new {
            record(self.journal, Record::head(key, new))?;
        }
        self.database.replace_head(key, old, new)
    }

    /// Has `body` change a key's entries, and returns their new size. A change that does not grow
    /// the key passes any limit. After an error, the caller must undo the database's changes.
    pub(super) fn change_key(
        &mut self,
        key: &Key,
        key_use: Use,
        limit: u64,
        body: impl FnOnce(&mut KeyEdit) -> Result<()>,
    ) -> Result<u64> {
        let (database, id) = (self.database, KeyId::of(key));
        let old = database.head(id)?;
        let old_size = old.map_or(0, |head| head.size);
        let mut edit = KeyEdit { database, journal: self.journal, id, size: old_size };
        body(&mut edit)?;
        let size = edit.size;
        if size > old_size.max(limit) {
            return Err(Error::OverLimit(limit));
        }

        let mut summary = self.summary;
        summary.size = (summary.size + size).saturating_sub(old_size);
        summary.count = (summary.count + u64::from(size > 0)).saturating_sub(old.is_some().into());
        if summary.cost() > self.charged {
            self.allowance.take(summary.cost() - self.charged)?;
            self.charged = summary.cost();
        }
        let is_session = key.kind() == KeyKind::Session;
        let queued_s = if is_session { key_use.expires_s } else { key_use.used_s };
        let head = old.unwrap_or(Head { queued_s, ..Head::default() }).with_use(key_use);
        self.replace_head(key, old, (size > 0).then_some(Head { size, ..head }))?;
        self.summary = summary;
        Ok(size)
    }

    /// Returns the size that the key had.
    pub(super) fn delete_key(&mut self, key: &Key) -> Result<u64> {
        let mut size = 0;
        self.change_key(key, Use::default(), 0, |edit| {
            size = edit.size;
            edit.clear()
        })?;
        Ok(size)
    }

    /// Gives one key's entries to another, if only the first has any. Returns whether it did.
    pub(super) fn move_key(&mut self, from: &Key, to: &Key, key_use: Use) -> Result<bool> {
        let (database, from_id, to_id) = (self.database, KeyId::of(from), KeyId::of(to));
        let (Some(Head { size, .. }), None) = (database.head(from_id)?, database.head(to_id)?)
        else {
            return Ok(false);
        };
        database.move_entries(from_id, to_id)?;
        if self.journal.is_some() {
            record(self.journal, Record::Change(from_id, Change::DeletePrefix { prefix: b"" }))?;
            database.scan(&Names::with_prefix(to_id, b""), true, |name, value| {
                record(self.journal, Record::Change(to_id, Change::Put { name, value }))?;
                Ok(true)
            })?;
        }
        for (key, size) in [(from, 0), (to, size)] {
            self.change_key(key, key_use, size, |edit| {
                edit.size = size;
                Ok(())
            })?;
        }
        Ok(true)
    }

    /// Records a use of a key, if the key has entries.
    pub(super) fn record_use(&mut self, id: KeyId, key_use: Use) -> Result<()> {
        match self.database.head(id)? {
            Some(head) if head.with_use(key_use) != head => {
                record(self.journal, Record::Use(id, key_use))?;
                self.database.update_head(id, &head.with_use(key_use))
            }
            _ => Ok(()),
        }
    }
}
