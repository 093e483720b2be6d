//! The steps of a partition's live move, by which a key space runs ahead of the agent's table.

use super::{Entry, KeySpace, Owner, Partition, lock};
use anyhow::{Context, Result, ensure};

impl KeySpace {
    /// The partition's owner, which is ahead of the table after a move.
    pub fn owner(&self, partition: Partition) -> Option<Owner> {
        lock(&self.table).entries.get(usize::from(partition))?.owner().cloned()
    }

    /// The host to which the partition is to be moved.
    pub fn next(&self, partition: Partition) -> Option<String> {
        self.owner(partition)?.next
    }

    fn edit<T>(
        &self,
        partition: Partition,
        edit: impl FnOnce(&mut Entry) -> Result<T>,
    ) -> Result<T> {
        let mut table = lock(&self.table);
        let entry = table.entries.get_mut(usize::from(partition));
        let result = entry.context("there is no such partition").and_then(edit);
        let result = result.with_context(|| format!("partition {partition} of {}", self.chain))?;
        self.publish(&mut table, partition);
        self.membership.announce_change();
        Ok(result)
    }

    /// Makes a local partition's new calls wait, and returns its epoch. Its instances still run.
    pub fn pause(&self, partition: Partition) -> Result<u64> {
        self.edit(partition, |entry| {
            let epoch = entry.stored.context("this host does not own it")?;
            ensure!(!entry.is_paused, "it is being moved already");
            entry.is_paused = true;
            Ok(epoch)
        })
    }

    pub fn resume(&self, partition: Partition) {
        let _ = self.edit(partition, |entry| Ok(std::mem::take(&mut entry.is_paused)));
    }

    /// Gives a partition that is local in `epoch` to its next host, and returns the new epoch. Calls are
    /// forwarded from now on, the store disowns the partition, and any instance that is left gets no
    /// more turns.
    pub fn hand_to_next(&self, partition: Partition, epoch: u64, next: &str) -> Result<u64> {
        self.edit(partition, |entry| {
            ensure!(entry.stored.is_some(), "this host does not own it");
            entry.advance(epoch, next)
        })
    }

    /// Takes a partition that is in `epoch`, and whose next host is this one. Returns the new epoch.
    pub fn receive(&self, partition: Partition, epoch: u64) -> Result<u64> {
        self.edit(partition, |entry| entry.advance(epoch, self.membership.name()))
    }
}

impl Entry {
    fn advance(&mut self, epoch: u64, next: &str) -> Result<u64> {
        let owner = self.owner().context("it has no owner")?;
        let is_expected = owner.epoch == epoch && owner.next.as_deref() == Some(next);
        ensure!(is_expected, "it is not being moved to {next} in epoch {epoch}");
        self.moved = Some(Owner { host: next.into(), epoch: epoch + 1, next: None });
        Ok(epoch + 1)
    }
}
