//! The ways in which a control thread reads and changes a store, on a single host or in a host pool.

use super::database::Database;
use super::edit::Edit;
use super::pooled::Pooled;
use super::records::{KeyId, Partitions};
use super::store::Store;
use super::threads::in_parallel;
use super::{Result, lock};
use crate::keys::Key;
use anyhow::Context;

impl Store {
    pub(crate) fn is_pooled(&self) -> bool {
        self.pooled.is_some()
    }

    /// On a single host, all.
    #[cfg(test)]
    pub(crate) fn owned_partitions(&self) -> Partitions {
        lock(&self.claims).executor.gate.select(|slot| slot.tenure.is_some() || !self.is_pooled())
    }

    /// The store's part in a host pool, unless the chain has no `storage` and the host has no object
    /// store. No key has data then, and no partition ever opens.
    fn logged(&self) -> Option<&Pooled> {
        let has_storage = !lock(&self.claims).ports.is_empty();
        self.pooled.as_ref().filter(|pooled| has_storage || pooled.has_object_store())
    }

    /// A `Database` of the caller's own, for one key.
    pub(super) fn reader(&self, key: &Key) -> Result<Database> {
        self.reader_of(Partitions::only(KeyId::of(key).partition()))
    }

    /// In a host pool, this waits for the partitions to open, and the reader's lists and totals have
    /// only them.
    pub(super) fn reader_of(&self, partitions: Partitions) -> Result<Database> {
        if !self.is_pooled() {
            return Database::open_reader(&self.path);
        }
        self.logged().map_or(Ok(()), |pooled| pooled.wait_until_open(self, partitions))?;
        Database::read_copy(&self.path, partitions)
    }

    /// Commits `body`. If that returns true, this fences the instances of `keys` before any of them
    /// can commit again. In a host pool, `body` may change only the first key's partition, and
    /// `Error::Uncertain` fences the instances too.
    pub(super) fn replace(
        &self,
        keys: &[&Key],
        body: impl FnMut(&mut Edit) -> Result<bool>,
    ) -> Result<bool> {
        if self.is_pooled() {
            let partition = KeyId::of(keys.first().context("an edit has no key")?).partition();
            return self.replace_in_pool(partition, Some(keys), body);
        }
        self.with_writer(|writer| {
            let has_replaced = writer.commit(body)?;
            if has_replaced {
                self.with_claims(|claims| {
                    self.take_calls(claims);
                    keys.iter().for_each(|key| claims.fence(KeyId::of(key)));
                });
            }
            Ok(has_replaced)
        })
    }

    /// The same for any keys of one partition in a host pool, all of whose instances are fenced. The
    /// edit's summary is the partition's.
    pub(super) fn replace_partition(
        &self,
        partition: u8,
        body: impl FnMut(&mut Edit) -> Result<bool>,
    ) -> Result<bool> {
        self.replace_in_pool(partition, None, body)
    }

    fn replace_in_pool(
        &self,
        partition: u8,
        keys: Option<&[&Key]>,
        body: impl FnMut(&mut Edit) -> Result<bool>,
    ) -> Result<bool> {
        let pooled = self.pooled.as_ref().context("the store is not a host pool's")?;
        match self.logged() {
            Some(_) => pooled.partition(self, partition).replace(keys, body),
            None => pooled.partition(self, partition).replace_nothing(body),
        }
    }

    /// Records the uses of keys that are waiting now.
    pub(super) fn flush_uses(&self) -> Result<()> {
        let Some(pooled) = &self.pooled else {
            return self.with_writer(|writer| self.record_all_uses(writer));
        };
        self.dispatch();
        let used: Partitions = lock(&self.claims).uses.keys().map(|id| id.partition()).collect();
        let flush = |&partition: &u8| pooled.partition(self, partition).flush_uses();
        in_parallel(&Vec::from_iter(used.iter()), flush).into_iter().collect()
    }
}
