//! One chain's store in a scratch folder, and a shard's way to it.

use crate::bundle::manifest::Manifest;
use crate::keys::{Key, KeyKind, KeyUse};
use crate::services::call::{Answers, Call, Failure};
use crate::storage::entries::{self, Change, LISTING_SIZE};
use crate::storage::{OpenStore, Store, StorePort, Stores};
use crate::tenancy::quota::{Quota, Quotas};
use crate::tenancy::tenant::{Tenant, Tenants};
use mma::abi;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::Duration;

pub const INSTANCES: usize = 256;
const CALLS: usize = 1024;

pub type Entries = BTreeMap<Vec<u8>, Vec<u8>>;
pub type Answer = Result<Vec<u8>, Failure>;

pub struct Folder(pub PathBuf);

impl Folder {
    pub fn new() -> Self {
        let path = std::env::temp_dir().join(format!("edged-test-{:x}", fastrand::u64(..)));
        std::fs::create_dir(&path).unwrap();
        Self(path)
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}

pub struct Rig {
    pub port: StorePort,
    open: OpenStore,
    pub stores: Arc<Stores>,
    pub manifest: Manifest,
    pub tenant: Arc<Tenant>,
    answers: Arc<Answers>,
    wakes: mpsc::Receiver<()>,
    /// The commits that the answers have reported.
    pub commits: u64,
}

pub fn key(kind: KeyKind, text: &str) -> KeyUse {
    KeyUse { key: Key::new(kind, text.as_bytes()).unwrap(), expires_s: 0 }
}

pub fn name(text: &str) -> KeyUse {
    key(KeyKind::Name, text)
}

pub fn write_request(has_more: bool, changes: &[Change]) -> Vec<u8> {
    let mut bytes = vec![has_more.into()];
    changes.iter().for_each(|change| change.append_to(&mut bytes));
    bytes
}

pub fn put_request(name: &str, value: &[u8]) -> Vec<u8> {
    write_request(false, &[Change::Put { name: name.as_bytes(), value }])
}

pub fn read_request(flags: usize, prefix: &[u8], after: &[u8], limit: u32) -> Vec<u8> {
    let (flags, len) = ((flags as u16).to_le_bytes(), (prefix.len() as u16).to_le_bytes());
    [&flags[..], &len, &limit.to_le_bytes(), prefix, after].concat()
}

/// The entries of a read's answer.
pub fn entries_in(answer: &[u8]) -> Entries {
    let entry = |change| match change {
        Ok(Change::Put { name, value }) => (name.to_vec(), value.to_vec()),
        other => panic!("{other:?}"),
    };
    entries::changes(&answer[LISTING_SIZE..]).map(entry).collect()
}

impl Rig {
    /// `fields` are those of the manifest that differ from the usual.
    pub fn open(folder: &Folder, fields: Value, quota: Option<u64>) -> Self {
        Self::open_in(Stores::new(folder.0.clone(), Arc::default()), fields, quota, None)
    }

    pub fn open_in(
        stores: Arc<Stores>,
        fields: Value,
        quota: Option<u64>,
        store_id: Option<&str>,
    ) -> Self {
        let mut manifest = json!({
            "format": 1, "abi": 2, "name": "app", "tenant": "acme", "addresses": [], "listen": [],
            "matches": [], "instance": "per-key", "cpu_limit_ns": 1, "connection_timeout_ns": 1,
            "max_connections": 1, "backends": {}, "pool": {"warm": 1, "max": 1}, "max_clients": 1,
            "groups": [], "storage": 1 << 20,
        });
        manifest.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        let manifest: Manifest = serde_json::from_value(manifest).unwrap();
        let default = Quota { storage: quota, ..Quota::default() };
        let tenant =
            Tenants::new(Quotas { default, ..Quotas::default() }).register(&manifest).unwrap();
        let open = stores.open(&tenant, &manifest, store_id).unwrap();
        let (sender, wakes) = mpsc::channel();
        let answers = Answers::new(CALLS, Box::new(move || sender.send(()).unwrap_or(())));
        let port = StorePort::connect(&open.store, &manifest, INSTANCES, CALLS, answers.clone());
        Self { port, open, stores, manifest, tenant, answers, wakes, commits: 0 }
    }

    pub fn store(&self) -> &Store {
        &self.open.store
    }

    pub fn start(&self, instance: u32, key_use: &KeyUse) {
        self.port.begin(instance);
        self.port.note_use(instance, key_use, 0);
    }

    pub fn end(&self, instance: u32, key_use: &KeyUse) {
        self.port.end(instance, key_use, 0);
    }

    pub fn send(&self, instance: u32, key_use: &KeyUse, kind: u8, request: &[u8]) {
        let mut call = Call { kind, ..Call::new(instance as usize, request.len().max(1024)) };
        call.body.extend_from_slice(request);
        self.port.submit(instance, key_use, call);
    }

    /// The next answer, and the instance that it is for.
    pub fn receive(&mut self) -> (u32, Answer) {
        loop {
            if let Some(mut call) = self.answers.pop() {
                self.commits += call.commits;
                let answer = call.result.map(|()| call.answer().to_vec());
                call.long_answer.take().into_iter().for_each(|it| self.port.free(it));
                return (call.index as u32, answer);
            }
            self.wakes.recv_timeout(Duration::from_secs(60)).unwrap();
        }
    }

    /// Whether no call has been answered, once the store has looked at them all.
    pub fn is_silent(&self) -> bool {
        self.store().dispatch();
        self.answers.is_empty()
    }

    pub fn call(&mut self, instance: u32, key_use: &KeyUse, kind: u8, request: &[u8]) -> Answer {
        self.send(instance, key_use, kind, request);
        let (answered, answer) = self.receive();
        assert_eq!(answered, instance);
        answer
    }

    /// Has a new instance make one call, and end.
    pub fn call_once(&mut self, key_use: &KeyUse, kind: u8, request: &[u8]) -> Answer {
        let instance = INSTANCES as u32 - 1;
        self.start(instance, key_use);
        let answer = self.call(instance, key_use, kind, request);
        self.end(instance, key_use);
        answer
    }

    /// Has a new instance put one entry.
    pub fn put(&mut self, key_use: &KeyUse, name: &str, value: &[u8]) -> Result<(), Failure> {
        self.call_once(key_use, abi::CALL_WRITE, &put_request(name, value)).map(drop)
    }

    /// Has new instances read all of a key's entries.
    pub fn read(&mut self, key_use: &KeyUse) -> Result<Entries, Failure> {
        let mut entries = Entries::new();
        loop {
            let after = entries.keys().next_back().cloned().unwrap_or_default();
            let answer =
                self.call_once(key_use, abi::CALL_READ, &read_request(0, b"", &after, 0))?;
            entries.extend(entries_in(&answer));
            if answer[LISTING_SIZE - 4] == 0 {
                return Ok(entries);
            }
        }
    }

    /// The stored keys as they are shown, with their sizes.
    pub fn listed(&self) -> Vec<(String, u64)> {
        let keys = self
            .store()
            .list(&self.manifest, self.store().owned_partitions(), (KeyKind::Name, b""), 1000)
            .unwrap();
        keys.iter().map(|it| (it.key.to_string(), it.size)).collect()
    }
}
