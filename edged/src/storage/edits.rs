//! The ways in which a control thread reads and changes a store, on a single host or in a host pool.

use super::Result;
use super::database::Database;
use super::edit::Edit;
use super::records::KeyId;
use super::store::Store;
use crate::keys::Key;

impl Store {
    /// A `Database` of the caller's own.
    pub(super) fn reader(&self, _key: Option<&Key>) -> Result<Database> {
        Database::open_reader(&self.path)
    }

    /// Commits `body`. If that returns true, this fences the instances of `keys` before any of them
    /// can commit again.
    pub(super) fn replace(
        &self,
        keys: &[&Key],
        body: impl FnMut(&mut Edit) -> Result<bool>,
    ) -> Result<bool> {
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

    /// Records the uses of keys that are waiting now.
    pub(super) fn flush_uses(&self) -> Result<()> {
        self.with_writer(|writer| self.record_all_uses(writer))
    }
}
