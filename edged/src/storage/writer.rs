//! Commits a store's changes, many transactions to one sync, and copes with a full disk.
//!
//! Even a deletion needs room on the disk, for the log. So each store sets some room aside in a
//! file, its *reserve*, and gives that up when the disk is full. The database may then not grow
//! until the reserve has been made again, so the room goes only to writes that need no new pages.

use super::database::Database;
use super::edit::{Allowance, Edit};
use super::entries;
use super::records::{Summary, Use};
use super::{Error, Result};
use crate::keys::{Key, Logouts};
use nix::fcntl::posix_fallocate;
use std::fs::File;
use std::sync::Arc;

pub(super) const RESERVE_SIZE: u64 = 2 << 20;

/// A guest's transaction.
pub(super) struct Transaction<'a> {
    pub key: &'a Key,
    pub key_use: Use,
    /// The chain's `storage`.
    pub limit: u64,
    /// The entries of each part.
    pub parts: Vec<&'a [u8]>,
}

impl Transaction<'_> {
    pub(super) fn apply(&self, edit: &mut Edit) -> Result<u64> {
        edit.change_key(self.key, self.key_use, self.limit, |edit| {
            let mut changes = self.parts.iter().flat_map(|part| entries::changes(part));
            changes.try_for_each(|change| edit.apply(change?))
        })
    }
}

#[derive(PartialEq)]
enum Reserve {
    /// The disk has had no room for one, or the chain has no `storage`.
    Missing,
    Held,
    Spent,
}

pub(super) struct Writer {
    pub database: Database,
    /// As it is on the disk.
    pub summary: Summary,
    /// For the next commit to put in the summary.
    pub uses_lost_s: u64,
    pub is_closing: bool,
    /// How many syncs have stored guests' transactions.
    pub commits: u64,
    pub allowance: Arc<Allowance>,
    reserve: Reserve,
    /// Holds the reserve, and the lock that keeps other hosts from the store. It is closed last.
    lock_file: File,
}

impl Writer {
    /// The allowance must count the store already.
    pub(super) fn new(
        database: Database,
        allowance: Arc<Allowance>,
        lock_file: File,
        now_s: u64,
    ) -> Result<Self> {
        let summary = database.summary()?;
        let mut writer = Self {
            database,
            summary,
            uses_lost_s: if summary.is_open { now_s } else { summary.uses_lost_s },
            is_closing: false,
            commits: 0,
            allowance,
            reserve: Reserve::Missing,
            lock_file,
        };
        if writer.lock_file.metadata().is_ok_and(|file| file.len() >= RESERVE_SIZE) {
            writer.reserve = Reserve::Held;
        }
        // Marks the store as open. On a full disk the store still serves reads.
        let oldest_s = now_s.saturating_sub(Logouts::KEPT_S);
        match writer.commit(|edit| edit.database.delete_logouts_before(oldest_s)) {
            Ok(()) | Err(Error::DiskFull) => Ok(writer),
            Err(error) => Err(error),
        }
    }

    fn make_reserve(&mut self) {
        if self.reserve == Reserve::Held {
            return;
        }
        if posix_fallocate(&self.lock_file, 0, RESERVE_SIZE as i64).is_ok() {
            self.reserve = Reserve::Held;
            self.database.allow_growth(true);
        } else {
            let _ = self.lock_file.set_len(0);
        }
    }

    /// Has `body` make changes, which are then all on the disk, or have all been undone. If the
    /// disk is full, `body` is run a second time.
    pub(super) fn commit<T>(&mut self, mut body: impl FnMut(&mut Edit) -> Result<T>) -> Result<T> {
        if self.summary.count > 0 {
            self.make_reserve();
        }
        match self.commit_once(&mut body) {
            Err(Error::DiskFull) => {}
            result => return result,
        }
        if self.reserve == Reserve::Held {
            let _ = self.lock_file.set_len(0);
            self.reserve = Reserve::Spent;
            self.database.allow_growth(false);
        }
        self.database.checkpoint();
        self.commit_once(&mut body)
    }

    fn commit_once<T>(&mut self, body: &mut impl FnMut(&mut Edit) -> Result<T>) -> Result<T> {
        let (database, before) = (&self.database, self.summary);
        let summary =
            Summary { is_open: !self.is_closing, uses_lost_s: self.uses_lost_s, ..before };
        let mut edit = Edit {
            database,
            summary,
            allowance: &self.allowance,
            charged: before.cost(),
            journal: None,
        };
        let result = database.transaction(|| {
            let value = body(&mut edit)?;
            if edit.summary != before {
                database.save_summary(&edit.summary)?;
            }
            Ok(value)
        });
        if result.is_ok() {
            self.summary = edit.summary;
        }
        self.allowance.change(edit.charged, self.summary.cost());
        result
    }

    /// Commits the transactions together, and returns each key's new size. One that fails does not
    /// fail the others.
    pub(super) fn commit_group(&mut self, group: &[Transaction]) -> Vec<Result<u64>> {
        if group.len() > 1 {
            let together = self.commit(|edit| {
                group.iter().map(|it| edit.attempt(|edit| it.apply(edit))).collect()
            });
            if let Ok(results) = together {
                self.commits += 1;
                return results;
            }
        }
        let commit_alone = |transaction: &Transaction| {
            let size = self.commit(|edit| transaction.apply(edit))?;
            self.commits += 1;
            Ok(size)
        };
        group.iter().map(commit_alone).collect()
    }
}
