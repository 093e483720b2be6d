//! A host of a host pool, with one chain's store.

use super::memory_bucket::Link;
use super::rig::{self, Folder, Rig};
use crate::keys::{KeyKind, KeyUse};
use crate::storage::Stores;
use crate::storage::objects::ObjectStore;
use crate::storage::records::KeyId;
use crate::telemetry::log::Log;
use serde_json::{Value, json};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub const STORE_ID: &str = "first";
/// The partition that most tests use, and its head.
pub const PARTITION: u8 = 63;
pub const HEAD: &str = "acme/app/first/63/head";

pub fn client(link: &Link) -> ObjectStore {
    ObjectStore::new(Box::new(link.clone()), "memory://".into(), &[7; 32])
}

/// Keys of one kind that are in this partition.
pub fn keys_in(partition: u8, kind: KeyKind) -> impl Iterator<Item = KeyUse> {
    let keys = (0..).map(move |number| rig::key(kind, &format!("key{number}")));
    keys.filter(move |it| KeyId::of(&it.key).partition() == partition)
}

pub fn a_key() -> KeyUse {
    keys_in(PARTITION, KeyKind::Name).next().unwrap()
}

#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline);
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub struct Host {
    rig: Rig,
    pub link: Link,
    log: Arc<Log>,
    fields: Value,
    quota: Option<u64>,
    pub folder: Folder,
}

impl Deref for Host {
    type Target = Rig;

    fn deref(&self) -> &Rig {
        &self.rig
    }
}

impl DerefMut for Host {
    fn deref_mut(&mut self) -> &mut Rig {
        &mut self.rig
    }
}

fn open(stores: Arc<Stores>, link: &Link, fields: &Value, quota: Option<u64>) -> Rig {
    *stores.shared.objects.lock().unwrap() = Some(Arc::new(client(link)));
    Rig::open_in(stores, fields.clone(), quota, Some(STORE_ID))
}

impl Host {
    /// It has a link of its own to the store of `other`.
    pub fn new(other: &Link, fields: Value, quota: Option<u64>) -> Self {
        let (folder, link, log) = (Folder::new(), other.another(), Arc::<Log>::default());
        let rig = open(Stores::new(folder.0.clone(), log.clone()), &link, &fields, quota);
        Self { rig, link, log, fields, quota, folder }
    }

    /// A host that owns `PARTITION` with this epoch.
    pub fn owner(other: &Link, epoch: u64) -> Self {
        let host = Self::new(other, json!({}), None);
        host.store().own(PARTITION, epoch);
        host
    }

    /// Replaces the daemon, as a reload does. The new one owns nothing yet.
    pub fn reload(&mut self) {
        let stores = Stores::deferred(self.folder.0.clone(), self.log.clone());
        let next = open(stores, &self.link, &self.fields, self.quota);
        self.stores.finish();
        next.stores.acquire().unwrap();
        self.rig = next;
    }

    /// The same as a stop and a start.
    pub fn restart(&mut self) {
        self.stores.finish();
        let stores = Stores::new(self.folder.0.clone(), self.log.clone());
        self.rig = open(stores, &self.link, &self.fields, self.quota);
    }

    pub fn logged(&self) -> String {
        serde_json::to_string(&self.log.after(0)).unwrap()
    }

    /// The names of a key's entries, with spaces between.
    pub fn names(&mut self, key: &KeyUse) -> String {
        let names: Vec<_> = self.read(key).unwrap().into_keys().collect();
        String::from_utf8(names.join(&b' ')).unwrap()
    }
}
