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

    /// Gives a local partition to its next host, and returns the new epoch. Calls are forwarded from
    /// now on, the store disowns the partition, and any instance that is left gets no more turns.
    pub fn hand_to_next(&self, partition: Partition) -> Result<u64> {
        self.edit(partition, |entry| {
            ensure!(entry.stored.is_some(), "this host does not own it");
            entry.advance()
        })
    }

    /// Takes a partition whose next host is this one, and returns the new epoch.
    pub fn receive(&self, partition: Partition) -> Result<u64> {
        self.edit(partition, |entry| {
            let next = entry.owner().and_then(|owner| owner.next.as_deref());
            ensure!(next == Some(self.membership.name()), "it is not being moved to this host");
            entry.advance()
        })
    }
}

impl Entry {
    fn advance(&mut self) -> Result<u64> {
        let owner = self.owner().context("it has no owner")?;
        let (host, epoch) = (owner.next.clone().context("it is not being moved")?, owner.epoch + 1);
        self.moved = Some(Owner { host, epoch, next: None });
        Ok(epoch)
    }
}
