//! Commits to an open partition: guests' transactions in groups, and edits from outside.

use super::replay::Replay;
use super::{Partition, Turn};
use crate::keys::Key;
use crate::storage::claim::Write;
use crate::storage::database::Position;
use crate::storage::edit::Edit;
use crate::storage::gate::Tenure;
use crate::storage::journal::Journal;
use crate::storage::records::{KeyId, Partitions, Summary};
use crate::storage::{Error, Result, lock};
use std::cell::RefCell;
use std::sync::atomic::Ordering::SeqCst;

impl Partition<'_> {
    /// Runs `body` on the copy, and undoes it. What it grows by is added to `reserved`, and counts
    /// against the tenant's quota until the caller gives it back.
    fn rehearse<T>(
        self,
        before: Summary,
        journal: &RefCell<Journal>,
        reserved: &mut u64,
        body: impl FnOnce(&mut Edit) -> Result<T>,
    ) -> Result<(T, Summary)> {
        self.with_copy(|database| {
            let (allowance, charged) = (&*self.pooled.allowance, before.cost());
            let mut edit =
                Edit { database, summary: before, allowance, charged, journal: Some(journal) };
            let result = database.rehearse(|| body(&mut edit));
            *reserved += edit.charged - charged;
            Ok((result?, edit.summary))
        })
    }

    /// Has `body` make changes, which are then in the log and in the copy. After any error but
    /// `Error::Uncertain`, nothing has changed.
    pub(super) fn commit<T>(
        self,
        turn: &mut Turn,
        tenure: Tenure,
        body: impl FnOnce(&mut Edit) -> Result<T>,
    ) -> Result<T> {
        let mut reserved = 0;
        let result = self.commit_reserving(turn, tenure, &mut reserved, body);
        self.pooled.allowance.change(reserved, 0);
        if let Err(error @ Error::Uncertain(_)) = &result {
            // No read may be answered until a fence has settled whether the write landed.
            self.close(turn, tenure, error);
        }
        result
    }

    fn commit_reserving<T>(
        self,
        turn: &mut Turn,
        tenure: Tenure,
        reserved: &mut u64,
        body: impl FnOnce(&mut Edit) -> Result<T>,
    ) -> Result<T> {
        let (log, stored) = (self.log()?, turn.stored.as_mut().ok_or_else(Error::closed)?);
        let before = stored.head.position;
        let journal = RefCell::new(log.begin_commit(&stored.head, self.scratch_folder())?);
        let empty_len = journal.borrow().len();
        let uses_lost_s = turn.uses_lost_s.max(self.pooled.uses_lost_s.load(SeqCst));
        let summary = Summary { uses_lost_s, ..before.summary() };
        let (value, summary) = self.rehearse(summary, &journal, reserved, body)?;
        let journal = journal.into_inner();
        if journal.len() == empty_len {
            return Ok(value);
        }

        let _buffers = self.charge_for(journal.len());
        let after =
            Position { commit: before.commit + 1, count: summary.count, size: summary.size };
        log.append(stored, &journal, after)?;
        (turn.seen, turn.uses_lost_s) = (Some(after.commit), summary.uses_lost_s);
        if stored.head.due_compaction().is_some() {
            lock(&self.pooled.schedule).want_compaction(self.number);
        }
        self.during(tenure, |slot| self.set_totals(slot, after));
        self.pooled.allowance.change(std::mem::take(reserved), 0);

        // The commit stands even if the copy cannot take it now.
        if let Err(error) = self.replay_commit(&journal, before) {
            self.close(turn, tenure, &error);
        }
        Ok(value)
    }

    fn replay_commit(self, journal: &Journal, before: Position) -> Result<()> {
        let mut replay = Replay::new(self.number, before);
        self.with_copy(|copy| {
            copy.transaction(|| {
                let mut parts = journal.parts().peekable();
                while let Some(part) = parts.next() {
                    replay.feed(
                        copy,
                        &part?,
                        parts.peek().is_none().then_some(before.commit + 1),
                    )?;
                }
                Ok(())
            })
        })
    }

    /// Opens the partition if need be, and commits the transactions that are waiting for it.
    pub(super) fn serve(self) {
        let mut turn = self.take_turn();
        let Ok(tenure) = self.open(&mut turn) else { return };
        let writes: Vec<Write> = self.store.with_claims(|claims| {
            if claims.executor.gate[self.number].tenure != Some(tenure) {
                return Vec::new();
            }
            claims.fail_hopeless_writes();
            claims.executor.writes.extract_if(.., |it| it.id.partition() == self.number).collect()
        });
        if writes.is_empty() {
            return;
        }
        let last_commit = turn.seen;
        let results = self.commit_group(&mut turn, tenure, &writes);
        self.store.with_claims(|claims| {
            claims.executor.unreported_commits += u64::from(turn.seen != last_commit);
            writes
                .into_iter()
                .zip(results)
                .for_each(|(write, result)| claims.finish(write, result));
        });
    }

    /// Returns each key's new size. A transaction's own fault does not fail the others.
    fn commit_group(self, turn: &mut Turn, tenure: Tenure, writes: &[Write]) -> Vec<Result<u64>> {
        let together = self.commit(turn, tenure, |edit| {
            writes
                .iter()
                .map(|write| edit.attempt(|edit| write.transaction().apply(edit)))
                .collect()
        });
        let for_each = |error: &dyn Fn() -> Error| writes.iter().map(|_| Err(error())).collect();
        match together {
            Ok(results) => results,
            Err(Error::Uncertain(why)) => for_each(&|| Error::Uncertain(why.clone())),
            Err(Error::Unavailable(why)) => for_each(&|| Error::Unavailable(why.clone())),
            Err(error) if writes.len() == 1 => vec![Err(error)],
            Err(_) => {
                let (first, second) = writes.split_at(writes.len() / 2);
                [first, second]
                    .iter()
                    .flat_map(|half| self.commit_group(turn, tenure, half))
                    .collect()
            }
        }
    }

    /// Commits `body` for a control thread. If that returns true, this fences the instances of
    /// `keys`, or with `None` all of the partition's, before any of them can commit again.
    pub(in crate::storage) fn replace(
        self,
        keys: Option<&[&Key]>,
        body: impl FnOnce(&mut Edit) -> Result<bool>,
    ) -> Result<bool> {
        self.pooled.wait_until_open(self.store, Partitions::only(self.number))?;
        let mut turn = self.take_turn();
        let tenure = self.open(&mut turn)?;
        let result = self.commit(&mut turn, tenure, body);
        if matches!(result, Ok(true) | Err(Error::Uncertain(_))) {
            self.store.with_claims(|claims| {
                self.store.take_calls(claims);
                match keys {
                    Some(keys) => keys.iter().for_each(|key| claims.fence(KeyId::of(key))),
                    None => claims.fence_all(Partitions::only(self.number)),
                }
            });
        }
        result
    }

    /// Without an object store no key has data, and an edit succeeds if it leaves that so.
    pub(in crate::storage) fn replace_nothing(
        self,
        body: impl FnOnce(&mut Edit) -> Result<bool>,
    ) -> Result<bool> {
        let journal = RefCell::new(Journal::new(self.number, self.scratch_folder()));
        let mut reserved = 0;
        let result = self.rehearse(Summary::default(), &journal, &mut reserved, body);
        self.pooled.allowance.change(reserved, 0);
        let (has_replaced, summary) = result?;
        if summary.count > 0 {
            self.log()?;
        }
        Ok(has_replaced)
    }
}
