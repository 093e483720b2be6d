//! A partition's *head*: the one object that says what the partition holds, and who may write it.
//!
//! The log's newest records are in the head itself, as its *tail*. The older ones are in *runs*,
//! whose objects never change. The first run may be a *checkpoint*, which stands for every commit
//! up to its own.

use crate::storage::database::Position;
use crate::storage::journal::{append_numbers, take_amounts, take_numbers};
use crate::storage::objects::MAX_OBJECT_SIZE;

/// A longer tail becomes a run. Each commit sends the whole tail again.
pub(super) const MAX_TAIL: u64 = if cfg!(test) { 512 } else { 32 << 10 };
/// With this many runs, a partition takes no more writes until it has been compacted.
pub(super) const MAX_RUNS: usize = 4096;
/// A checkpoint is due once the log is this much longer than twice the partition's data.
const SLACK: u64 = 4 * MAX_TAIL;
/// A checkpoint is also due past this many runs, whatever their sizes.
const MANY_RUNS: usize = 64;
/// A merge takes at least this many runs, and makes a run at least `MIN_GROWTH` times as long as any
/// of them. So a byte is copied only a logarithmic number of times.
const MIN_MERGED: usize = 8;
const MIN_GROWTH: u64 = 4;

/// Whole commits, in objects of up to `MAX_OBJECT_SIZE` bytes.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Run {
    /// The head's `term` when the run was written.
    pub term: u64,
    pub random: u64,
    pub size: u64,
    pub last_commit: u64,
    pub is_checkpoint: bool,
}

impl Run {
    pub(super) fn parts(&self) -> u64 {
        self.size.div_ceil(MAX_OBJECT_SIZE as u64)
    }

    pub(super) fn part_name(&self, part: u64) -> String {
        format!("{}-{:016x}-{part}", self.term, self.random)
    }
}

#[derive(Clone, Default)]
pub(super) struct Head {
    /// The owner's epoch, from the host pool's records.
    pub epoch: u64,
    /// Grows with each opening and each compaction. A run of an earlier term that this head does not
    /// list will never be listed, so it may be deleted.
    pub term: u64,
    pub position: Position,
    pub runs: Vec<Run>,
    pub tail: Vec<u8>,
}

pub(super) enum Compaction {
    Checkpoint,
    /// Joins these runs, which are neighbours.
    Merge(Vec<Run>),
}

impl Head {
    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let Position { commit, count, size } = self.position;
        let mut bytes = Vec::new();
        let runs = self.runs.len() as u64;
        append_numbers(&mut bytes, &[self.epoch, self.term, commit, count, size, runs]);
        for &Run { term, random, size, last_commit, is_checkpoint } in &self.runs {
            append_numbers(&mut bytes, &[term, random, size, last_commit, is_checkpoint.into()]);
        }
        bytes.extend_from_slice(&self.tail);
        bytes
    }

    pub(super) fn parse(mut bytes: &[u8]) -> Option<Self> {
        let [epoch] = take_numbers(&mut bytes)?;
        let [term, commit, count, size, runs] = take_amounts(&mut bytes)?;
        let take_run = |_| {
            let [term, random] = take_numbers(&mut bytes)?;
            let [size, last_commit, is_checkpoint] = take_amounts(&mut bytes)?;
            Some(Run { term, random, size, last_commit, is_checkpoint: is_checkpoint != 0 })
        };
        let runs = (0..runs).map(take_run).collect::<Option<_>>()?;
        Some(Self {
            epoch,
            term,
            position: Position { commit, count, size },
            runs,
            tail: bytes.into(),
        })
    }

    pub(super) fn checkpoint(&self) -> Option<&Run> {
        self.runs.first().filter(|run| run.is_checkpoint)
    }

    /// Whether no head from this one on can need the object of this name.
    pub(super) fn has_done_with(&self, name: &str) -> bool {
        let parse = || {
            let (term, rest) = name.split_once('-')?;
            Some((term.parse().ok()?, u64::from_str_radix(rest.split_once('-')?.0, 16).ok()?))
        };
        parse().is_some_and(|(term, random): (u64, u64)| {
            term < self.term
                && !self.runs.iter().any(|run| (run.term, run.random) == (term, random))
        })
    }

    /// The compaction that is due. A checkpoint comes only after as many bytes have been replaced or
    /// deleted as it will write, so its cost follows the change.
    pub(super) fn due_compaction(&self) -> Option<Compaction> {
        let logged = self.runs.iter().map(|run| run.size).sum::<u64>();
        if logged > 2 * self.position.summary().cost() + SLACK || self.runs.len() > MANY_RUNS {
            return Some(Compaction::Checkpoint);
        }
        let log = &self.runs[self.checkpoint().map_or(0, |_| 1)..];
        let mut newest = (0..log.len()).map(|first| &log[first..]);
        let is_worth_merging = |runs: &&[Run]| {
            let sizes = runs.iter().map(|run| run.size);
            runs.len() >= MIN_MERGED
                && sizes.clone().sum::<u64>() >= MIN_GROWTH * sizes.max().unwrap_or(0)
        };
        newest.find(is_worth_merging).map(|runs| Compaction::Merge(runs.into()))
    }

    /// Puts a compaction's run in place of the runs that it covers, and begins a term.
    pub(super) fn install(&mut self, compaction: &Compaction, new: Run) {
        match compaction {
            Compaction::Checkpoint => {
                self.runs.retain(|run| run.last_commit > new.last_commit);
                self.runs.insert(0, new);
                if self.position.commit == new.last_commit {
                    self.tail.clear();
                }
            }
            Compaction::Merge(merged) => {
                self.runs.retain(|run| !merged.contains(run));
                let index = self.runs.partition_point(|run| run.last_commit < new.last_commit);
                self.runs.insert(index, new);
            }
        }
        self.term += 1;
    }
}
