//! One partition's objects: its head, and its runs.
//!
//! Every change is a compare-and-swap of the head, which only a purge deletes. So once another host
//! has written the head, the owner before can commit nothing, whatever has been compacted since.

use super::head::{Head, MAX_RUNS, MAX_TAIL, Run};
use crate::keys;
use crate::storage::database::Position;
use crate::storage::journal::{Journal, Record};
use crate::storage::objects::{MAX_OBJECT_SIZE, Object, ObjectStore, Tag};
use crate::storage::{Error, Result};
use anyhow::{Context, anyhow};
use std::path::Path;
use std::sync::Arc;

const HEAD: &str = "head";
/// How often a new owner tries to fence an owner that keeps writing.
const FENCE_ATTEMPTS: usize = 20;

/// A head as the object store had it.
pub(super) struct Stored {
    pub head: Head,
    pub tag: Tag,
}

pub(super) struct Log {
    objects: Arc<ObjectStore>,
    partition: u8,
    /// `TENANT/CHAIN/STORE_ID/PARTITION/`
    folder: String,
}

impl Log {
    pub(super) fn new(objects: Arc<ObjectStore>, store_folder: &str, partition: u8) -> Self {
        Self { objects, partition, folder: format!("{store_folder}{partition:02}/") }
    }

    fn name(&self, object: &str) -> String {
        format!("{}{object}", self.folder)
    }

    fn unusable(&self, object: &str, problem: &str) -> Error {
        anyhow!("{}: {problem}", self.objects.describe(&self.name(object))).into()
    }

    /// `seen` is the newest commit of which this host knows, if it has met the head before.
    pub(super) fn read_head(&self, seen: Option<u64>) -> Result<Option<Stored>> {
        let Some(Object { bytes, tag }) = self.objects.read(&self.name(HEAD))? else {
            return if seen.is_some() { Err(self.unusable(HEAD, "it is gone")) } else { Ok(None) };
        };
        let head = Head::parse(&bytes).ok_or_else(|| self.unusable(HEAD, "it is damaged"))?;
        if seen.is_some_and(|seen| head.position.commit < seen) {
            return Err(self.unusable(HEAD, "it is older than it was, so it has lost writes"));
        }
        Ok(Some(Stored { head, tag }))
    }

    /// Writes this host's epoch into the head. After that, no write that was sent before can land.
    pub(super) fn fence(&self, epoch: u64, seen: Option<u64>) -> Result<Stored> {
        self.objects.ensure_checked()?;
        for _ in 0..FENCE_ATTEMPTS {
            let mut old = self.read_head(seen)?;
            if old.is_none() && self.objects.has_any(&self.folder)? {
                // Another host has just made the head, or the head has been lost.
                old = self.read_head(Some(0))?;
            }
            let (head, tag) = old.map_or((Head::default(), None), |it| (it.head, Some(it.tag)));
            if head.epoch > epoch {
                let (partition, later) = (self.partition, head.epoch);
                return Err(anyhow!(
                    "partition {partition} has had an owner with epoch {later}, and this host's is {epoch}"
                )
                .into());
            }
            let head = Head { epoch, term: head.term + 1, ..head };
            if let Some(tag) =
                self.objects.swap(&self.name(HEAD), &head.to_bytes(), tag.as_ref())?
            {
                return Ok(Stored { head, tag });
            }
        }
        Err(Error::Unavailable(format!("another host keeps writing partition {}", self.partition)))
    }

    /// Replaces the head. After `Error::Uncertain`, only `fence` can say what the head is.
    pub(super) fn publish(&self, stored: &mut Stored, head: Head) -> Result<()> {
        self.objects.ensure_checked()?;
        let swapped = self.objects.swap(&self.name(HEAD), &head.to_bytes(), Some(&stored.tag));
        let lost = || Error::Uncertain(format!("partition {} has another owner", self.partition));
        let tag = swapped.map_err(|error| Error::Uncertain(error.to_string()))?.ok_or_else(lost)?;
        *stored = Stored { head, tag };
        Ok(())
    }

    /// A journal for the records of the commit after `head`'s last. It starts with the tail.
    pub(super) fn begin_commit(&self, head: &Head, scratch_folder: &Path) -> Result<Journal> {
        let mut journal = Journal::new(self.partition, scratch_folder);
        journal.extend(&head.tail)?;
        journal.add(Record::Commit(head.position.commit + 1))?;
        Ok(journal)
    }

    /// Commits a journal from `begin_commit`, which leaves the partition at `position`.
    pub(super) fn append(
        &self,
        stored: &mut Stored,
        journal: &Journal,
        position: Position,
    ) -> Result<()> {
        let Head { epoch, term, ref runs, .. } = stored.head;
        let mut head = Head { epoch, term, position, runs: runs.clone(), tail: Vec::new() };
        if journal.len() <= MAX_TAIL {
            head.tail = journal.parts().next().context("a commit is empty")??;
        } else if runs.len() < MAX_RUNS {
            head.runs.push(self.upload(term, journal, position.commit, false)?);
        } else {
            return Err(Error::Unavailable("the partition's log has yet to be compacted".into()));
        }
        self.publish(stored, head)
    }

    /// Writes a run's objects, which count for nothing until a head lists the run.
    pub(super) fn upload(
        &self,
        term: u64,
        journal: &Journal,
        last_commit: u64,
        is_checkpoint: bool,
    ) -> Result<Run> {
        let random = u64::from_le_bytes(keys::random()?);
        let run = Run { term, random, size: journal.len(), last_commit, is_checkpoint };
        for (part, bytes) in (0..).zip(journal.parts()) {
            self.objects.write(&self.name(&run.part_name(part)), &bytes?)?;
        }
        Ok(run)
    }

    pub(super) fn download(&self, run: &Run, part: u64) -> Result<Vec<u8>> {
        let name = run.part_name(part);
        let object = self.objects.read(&self.name(&name))?;
        let bytes = object.ok_or_else(|| self.unusable(&name, "it is gone"))?.bytes;
        let most = MAX_OBJECT_SIZE as u64;
        if bytes.len() as u64 != most.min(run.size - part * most) {
            return Err(self.unusable(&name, "its length is wrong"));
        }
        Ok(bytes)
    }

    /// Deletes the runs that have been compacted, and those of commits that never happened. It is
    /// safe with any head that was once committed, so also for a host that has lost the partition.
    pub(super) fn sweep(&self, head: &Head) -> Result<()> {
        self.objects.delete_all(&self.folder, |name| head.has_done_with(name))
    }
}
