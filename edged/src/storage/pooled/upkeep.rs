//! The jobs for which no call waits: recording uses, expiry, compaction, and dropping unused copies.

use super::head::{Compaction, Head, Run};
use super::log::Log;
use super::replay::write_checkpoint;
use super::{Partition, Turn};
use crate::keys;
use crate::storage::database::Database;
use crate::storage::expiry::KEYS_PER_COMMIT;
use crate::storage::gate::{Status, Tenure};
use crate::storage::journal::Journal;
use crate::storage::records::Partitions;
use crate::storage::{Error, Result, lock};
use anyhow::anyhow;

impl Partition<'_> {
    pub(super) fn tidy(self) -> Result<()> {
        let mut turn = self.take_turn();
        let claims = lock(&self.store.claims);
        let slot = &claims.executor.gate[self.number];
        let Some(tenure) = slot.tenure else {
            drop(claims);
            return self.drop_copy(&mut turn);
        };
        let may_be_vacant = slot.status != Status::Open && turn.seen.is_none();
        drop(claims);
        // A partition that has never been written has nothing to tidy, and stays without objects.
        if may_be_vacant {
            match self.log().and_then(|log| log.read_head(None)) {
                Ok(Some(_)) => {}
                found => {
                    self.during(tenure, |slot| match found {
                        Err(error) => self.note_failure(slot, &error),
                        Ok(_) => {
                            (slot.status, slot.problem, slot.is_vacant) =
                                (Status::Closed, None, true)
                        }
                    });
                    return Ok(());
                }
            }
        }
        let Ok(tenure) = self.open(&mut turn) else { return Ok(()) };
        self.record_uses(&mut turn, tenure)?;
        if self.expire(&mut turn, tenure, keys::now_s())? {
            lock(&self.pooled.schedule).want_tidying(self.number);
        }
        self.with_copy(Database::shrink)
    }

    fn drop_copy(self, turn: &mut Turn) -> Result<()> {
        if !lock(&self.pooled.schedule).may_drop_copy(self.number) {
            return Ok(());
        }
        turn.stored = None;
        self.with_copy(|copy| {
            copy.transaction(|| copy.clear_partition(self.number))?;
            copy.shrink()
        })
    }

    fn record_uses(self, turn: &mut Turn, tenure: Tenure) -> Result<()> {
        let mut claims = lock(&self.store.claims);
        let uses: Vec<_> = claims.uses.extract_if(|id, _| id.partition() == self.number).collect();
        drop(claims);
        if uses.is_empty() {
            return Ok(());
        }
        self.commit(turn, tenure, |edit| {
            uses.iter().try_for_each(|&(id, it)| edit.record_use(id, it))
        })
        .inspect_err(|_| turn.uses_lost_s = keys::now_s())
    }

    /// Records the uses that are waiting, for a control thread.
    pub(in crate::storage) fn flush_uses(self) -> Result<()> {
        let mut turn = self.take_turn();
        self.open_tenure().map_or(Ok(()), |tenure| self.record_uses(&mut turn, tenure))
    }

    /// Deletes some expired keys, and returns whether there may be more.
    fn expire(self, turn: &mut Turn, tenure: Tenure, now_s: u64) -> Result<bool> {
        let Some(retention) = lock(&self.store.claims).retention() else { return Ok(false) };
        let only = Partitions::only(self.number);
        let keys = self.with_copy(|copy| retention.front_of_queue(copy, only, now_s))?;
        if keys.is_empty() {
            return Ok(false);
        }
        let has_more = keys.len() >= KEYS_PER_COMMIT;
        let candidates = self.store.with_claims(|claims| {
            self.store.take_calls(claims);
            if claims.has_lost_uses {
                turn.uses_lost_s = now_s;
            }
            claims.begin_expiry(keys)
        });
        let result = self.commit(turn, tenure, |edit| retention.expire(edit, &candidates, now_s));
        self.store.with_claims(|claims| claims.end_expiry(only));
        result.map(|()| has_more)
    }

    /// Does any compaction that is due, and deletes the objects that are no longer needed. Commits go
    /// on meanwhile: this takes the partition's turn only to read the head and to replace it.
    pub(super) fn compact(self) -> Result<()> {
        let turn = self.take_turn();
        let Some((tenure, stored)) = self.open_tenure().zip(turn.stored.as_ref()) else {
            return Ok(());
        };
        let (log, mut head) = (self.log()?, stored.head.clone());
        drop(turn);
        if let Some(compaction) = head.due_compaction() {
            let run = self.write_run(&log, &head, &compaction)?;
            let mut turn = self.take_turn();
            // In a later term, a sweep may have deleted the new run.
            let is_open = self.open_tenure() == Some(tenure);
            let stored = turn.stored.as_mut().filter(|it| is_open && it.head.term == head.term);
            let Some(stored) = stored else { return Ok(()) };
            head = stored.head.clone();
            head.install(&compaction, run);
            if let Err(error) = log.publish(stored, head.clone()) {
                if let Error::Uncertain(_) = error {
                    self.close(&mut turn, tenure, &error);
                }
                return Err(error);
            }
            if head.due_compaction().is_some() {
                lock(&self.pooled.schedule).want_compaction(self.number);
            }
        }
        log.sweep(&head)
    }

    fn write_run(self, log: &Log, head: &Head, compaction: &Compaction) -> Result<Run> {
        let _buffers = self.charge_for(head.runs.iter().map(|run| run.size).sum());
        let mut journal = Journal::new(self.number, self.scratch_folder());
        let mut last_commit = 0;
        match compaction {
            Compaction::Checkpoint => {
                // While the store has its copy, no other file can have taken the copy's name.
                let reader = self.with_copy(|_| Database::open_reader(&self.store.path))?;
                last_commit = write_checkpoint(&reader, self.number, &mut journal)?;
                if last_commit < head.position.commit {
                    return Err(anyhow!("the working copy is behind the log").into());
                }
            }
            Compaction::Merge(runs) => {
                for run in runs {
                    (0..run.parts())
                        .try_for_each(|part| journal.extend(&log.download(run, part)?))?;
                    last_commit = run.last_commit;
                }
            }
        }
        log.upload(head.term, &journal, last_commit, matches!(compaction, Compaction::Checkpoint))
    }
}
