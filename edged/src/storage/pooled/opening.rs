//! Opens a partition: fences every earlier writer, and then brings the working copy up to the log.

use super::head::Head;
use super::log::Log;
use super::replay::Replay;
use super::{Partition, Turn};
use crate::keys;
use crate::storage::database::Position;
use crate::storage::gate::{Slot, Status, Tenure};
use crate::storage::threads::in_parallel;
use crate::storage::{Error, Result, lock};
use anyhow::anyhow;
use std::time::{Duration, Instant};

/// How long after a passing failure, and after a lasting one, a partition tries to open again.
const RETRY_AFTER: Duration = Duration::from_millis(if cfg!(test) { 0 } else { 250 });
const RETRY_REFUSED_AFTER: Duration = Duration::from_secs(if cfg!(test) { 0 } else { 2 });
const PARALLEL_DOWNLOADS: usize = 4;
/// The owner may compact the runs that a prefetch is reading.
const PREFETCH_ATTEMPTS: usize = 3;

impl Partition<'_> {
    /// Runs `body` on the partition's slot in the gate, unless that tenure is over.
    pub(super) fn during(self, tenure: Tenure, body: impl FnOnce(&mut Slot)) {
        self.store.with_claims(|claims| {
            let slot = &mut claims.executor.gate[self.number];
            if slot.tenure == Some(tenure) {
                body(slot);
                claims.retry_blocked();
            }
        });
    }

    pub(super) fn set_totals(self, slot: &mut Slot, position: Position) {
        self.pooled.allowance.change(slot.totals.cost(), position.summary().cost());
        slot.totals = position.summary();
    }

    /// The tenure in which the partition is open, if it is.
    pub(super) fn open_tenure(self) -> Option<Tenure> {
        let slot = &lock(&self.store.claims).executor.gate[self.number];
        slot.tenure.filter(|_| slot.status == Status::Open)
    }

    /// Opens the partition unless it is open.
    pub(super) fn open(self, turn: &mut Turn) -> Result<Tenure> {
        let claims = lock(&self.store.claims);
        let slot = &claims.executor.gate[self.number];
        let tenure = slot.tenure.ok_or(Error::NotOwned(self.number))?;
        if slot.status == Status::Open {
            return Ok(tenure);
        }
        if !slot.may_retry() {
            return Err(Error::Unavailable(slot.problem.clone().unwrap_or_default()));
        }
        drop(claims);
        let result = self.fence_and_load(turn, tenure);
        self.during(tenure, |slot| match &result {
            Ok(position) => {
                self.set_totals(slot, *position);
                (slot.status, slot.problem, slot.is_wanted) = (Status::Open, None, false);
                slot.is_vacant = false;
            }
            Err(error) => self.note_failure(slot, error),
        });
        result.map(|_| tenure)
    }

    pub(super) fn note_failure(self, slot: &mut Slot, error: &Error) {
        let problem = error.to_string();
        if slot.problem.as_ref() != Some(&problem) {
            let number = self.number;
            self.store.reporter.report(format_args!("cannot open partition {number}: {problem}"));
        }
        let (status, delay) = match error {
            Error::Unavailable(_) => (Status::Closed, RETRY_AFTER),
            _ => (Status::Refused(problem.clone()), RETRY_REFUSED_AFTER),
        };
        (slot.status, slot.problem, slot.is_wanted) = (status, Some(problem), false);
        (slot.retry_at, slot.is_vacant) = (Some(Instant::now() + delay), false);
    }

    /// Makes the partition's calls wait until it has been opened again.
    pub(super) fn close(self, turn: &mut Turn, tenure: Tenure, cause: &Error) {
        turn.stored = None;
        // The calls that are told of this have changed nothing themselves.
        let problem =
            if let Error::Uncertain(why) = cause { why.clone() } else { cause.to_string() };
        self.during(tenure, |slot| (slot.status, slot.problem) = (Status::Closed, Some(problem)));
    }

    fn fence_and_load(self, turn: &mut Turn, Tenure { epoch, .. }: Tenure) -> Result<Position> {
        let log = self.log()?;
        let is_handed_over = std::mem::take(&mut turn.is_handed_over);
        let stored = match turn.stored.take().filter(|it| is_handed_over && it.head.epoch == epoch)
        {
            Some(stored) => stored,
            None => {
                let stored = log.fence(epoch, turn.seen)?;
                turn.seen = Some(stored.head.position.commit);
                // The owner before may have had uses that it never recorded.
                turn.uses_lost_s = if stored.head.position.count > 0 { keys::now_s() } else { 0 };
                if stored.head.term > 1 {
                    lock(&self.pooled.schedule).want_compaction(self.number);
                }
                stored
            }
        };
        self.catch_up(&log, &stored.head)?;
        Ok(turn.stored.insert(stored).head.position)
    }

    /// Brings the copy up to this head. The partition's gate must not be open.
    fn catch_up(self, log: &Log, head: &Head) -> Result<()> {
        let checkpoint = head.checkpoint().map_or(0, |run| run.last_commit);
        let position = match self.with_copy(|copy| copy.position(self.number))? {
            Some(it) if (checkpoint..=head.position.commit).contains(&it.commit) => it,
            _ => {
                self.with_copy(|copy| copy.transaction(|| copy.clear_partition(self.number)))?;
                Position { commit: checkpoint.saturating_sub(1), ..Position::default() }
            }
        };
        let mut replay = Replay::new(self.number, position);
        let runs = head.runs.iter().filter(|run| run.last_commit > position.commit);
        let _buffers = self.charge_for(runs.clone().map(|run| run.size).sum());
        let mut parts =
            runs.flat_map(|run| (0..run.parts()).map(move |part| (run, part))).peekable();
        while parts.peek().is_some() {
            let some: Vec<_> = parts.by_ref().take(PARALLEL_DOWNLOADS).collect();
            let downloads = in_parallel(&some, |&(run, part)| log.download(run, part));
            for ((run, part), bytes) in some.into_iter().zip(downloads) {
                let last_commit = (part + 1 == run.parts()).then_some(run.last_commit);
                self.replay(&mut replay, &bytes?, last_commit)?;
            }
        }
        if replay.position.commit < head.position.commit {
            self.replay(&mut replay, &head.tail, Some(head.position.commit))?;
        }
        if replay.position != head.position {
            self.with_copy(|copy| copy.save_position(self.number, None))?;
            return Err(anyhow!("its log is damaged: it does not add up to its head").into());
        }
        Ok(())
    }

    /// One transaction for each part, so that other partitions' commits get in between.
    fn replay(self, replay: &mut Replay, bytes: &[u8], last_commit: Option<u64>) -> Result<()> {
        self.with_copy(|copy| {
            let result = copy.transaction(|| replay.feed(copy, bytes, last_commit));
            // The fault may be in the copy's own rows, so the next attempt starts without them.
            result.inspect_err(|_| drop(copy.save_position(self.number, None)))
        })
    }

    /// Brings the copy up to date, and disturbs no owner.
    pub(in crate::storage) fn prefetch(self) -> Result<()> {
        let mut turn = self.take_turn();
        if self.open_tenure().is_some() || !self.pooled.has_object_store() {
            return Ok(());
        }
        (turn.stored, turn.is_handed_over) = (None, false);
        let log = self.log()?;
        self.pooled.shared.objects()?.ensure_checked()?;
        let mut result = Ok(());
        for _ in 0..PREFETCH_ATTEMPTS {
            let Some(stored) = log.read_head(turn.seen)? else { break };
            turn.seen = Some(stored.head.position.commit);
            result = self.catch_up(&log, &stored.head);
            lock(&self.pooled.schedule).keep_copy(self.number);
            if !matches!(result, Err(Error::Other(_))) {
                break;
            }
        }
        result
    }
}
