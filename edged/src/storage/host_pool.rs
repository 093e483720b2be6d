//! What a host's `Stores` do with its object store, apart from any open store.

use super::database::Database;
use super::lock;
use super::objects::{ObjectStore, ObjectStoreSettings};
use super::stores::Stores;
use crate::bundle::check::check_name;
use anyhow::{Result, ensure};
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::thread;

const MAX_STORE_ID_LEN: usize = 64;
pub(super) const COPY_EXTENSION: &str = "copy";

/// Where a store's objects are, within the prefix. It ends with a slash.
pub(super) fn store_folder(tenant: &str, chain: &str, store_id: &str) -> Result<String> {
    check_name("tenant", tenant)?;
    check_name("chain", chain)?;
    ensure!(
        (1..=MAX_STORE_ID_LEN).contains(&store_id.len())
            && store_id.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it)),
        "a store's id is 1 to {MAX_STORE_ID_LEN} letters, digits, '-' or '_'"
    );
    Ok(format!("{tenant}/{chain}/{store_id}/"))
}

/// Deletes the working copies that an earlier run has left in the folder of stores.
pub(super) fn remove_copies(folder: &Path) {
    let paths_in =
        |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path());
    for path in paths_in(folder).flat_map(|tenant| paths_in(&tenant)) {
        if path.extension().is_some_and(|it| it == COPY_EXTENSION) {
            let _ = Database::remove(&path);
        }
    }
}

/// Fails unless the settings in this file lead to an object store that a host can use.
pub fn try_object_store(settings: &Path) -> Result<()> {
    let settings: ObjectStoreSettings = serde_json::from_slice(&fs::read(settings)?)?;
    Ok(ObjectStore::connect(&settings)?.check()?)
}

impl Stores {
    /// Waits for no request. A later call can change the credentials and the CA, but not the place.
    pub(crate) fn set_object_store(&self, settings: ObjectStoreSettings) -> Result<()> {
        let mut current = lock(&self.object_store_settings);
        if current.as_ref() == Some(&settings) {
            return Ok(());
        }
        let objects = Arc::new(ObjectStore::connect(&settings)?);
        match &*current {
            Some(old) => ensure!(
                old.has_same_objects(&settings),
                "the object store's address and sealing key cannot change while the host runs"
            ),
            None => self.if_unused(remove_copies),
        }
        // In a reload the check runs while the old daemon serves, and not before the first write.
        if self.is_deferred() {
            let objects = objects.clone();
            let _ =
                thread::Builder::new().name("tidy".into()).spawn(move || objects.ensure_checked());
        }
        *lock(&self.shared.objects) = Some(objects);
        *current = Some(settings);
        Ok(())
    }

    /// For the daemon that takes over, which needs them before it calls `acquire`.
    pub(crate) fn object_store_settings(&self) -> Option<ObjectStoreSettings> {
        lock(&self.object_store_settings).clone()
    }

    /// Fails if the object store cannot be reached, denies this host, or lacks conditional writes.
    pub(crate) fn check_object_store(&self) -> Result<()> {
        Ok(self.shared.objects()?.check()?)
    }

    /// The number of a store's keys and the sum of their sizes in the whole host pool. The chain need
    /// not be loaded, nor its partitions owned.
    pub(crate) fn stored_totals(
        &self,
        tenant: &str,
        chain: &str,
        store_id: &str,
    ) -> Result<(u64, u64)> {
        let totals = self.shared.stored_totals(&store_folder(tenant, chain, store_id)?)?;
        Ok((totals.count, totals.size))
    }

    /// Deletes all of a store's objects. After an error, another call deletes the rest.
    pub(crate) fn purge_objects(&self, tenant: &str, chain: &str, store_id: &str) -> Result<()> {
        let (objects, folder) = (self.shared.objects()?, store_folder(tenant, chain, store_id)?);
        objects.delete_all(&folder, |_| true)?;
        ensure!(
            !objects.has_any(&folder)?,
            "a host is still writing the store of {tenant}/{chain}"
        );
        Ok(())
    }
}
