//! Group commit, the handover of a key, expiry and accounting.

use super::rig::{self, Folder, INSTANCES, Rig, name, put_request};
use crate::keys::{self, KeyKind, KeyUse};
use crate::services::call::{Answers, Failure};
use crate::storage::StorePort;
use crate::storage::entries::Change;
use crate::storage::records::Use;
use mma::abi::{CALL_READ, CALL_WRITE};
use serde_json::json;

const SECOND: u64 = 1_000_000_000;
const DAY_S: u64 = 24 * 3600;

fn read_all() -> Vec<u8> {
    rig::read_request(0, b"", b"", 0)
}

fn values(answer: rig::Answer) -> Vec<Vec<u8>> {
    rig::entries_in(&answer.unwrap()).into_values().collect()
}

#[test]
fn waiting_transactions_share_a_commit_and_fail_alone_and_reads_pass_them() {
    let folder = Folder::new();
    let mut rig = Rig::open(&folder, json!({"storage": 1024}), None);
    let keys: Vec<_> = (0..100).map(|at| name(&at.to_string())).collect();
    let is_too_long = |instance: u32| instance % 10 == 5;
    rig.store()
        .with_writer(|_| {
            for (instance, key_use) in (0..).zip(&keys) {
                let len = if is_too_long(instance) { 1000 } else { 10 };
                rig.start(instance, key_use);
                rig.send(instance, key_use, CALL_WRITE, &put_request("a", &vec![0; len]));
            }
            assert!(rig.is_silent());
            rig.start(100, &name("reader"));
            rig.send(100, &name("reader"), CALL_READ, &read_all());
            assert!(!rig.is_silent());
            Ok(())
        })
        .unwrap();
    assert_eq!(rig.receive().0, 100);
    for _ in &keys {
        let (instance, answer) = rig.receive();
        assert_eq!(answer.err(), is_too_long(instance).then_some(Failure::Full));
    }
    assert_eq!((rig.commits, rig.listed().len()), (1, 90));
}

#[test]
fn a_store_that_is_over_its_limit_and_its_quota_can_shrink() {
    let (folder, key) = (Folder::new(), name("a"));
    let mut rig = Rig::open(&folder, json!({}), None);
    rig.call_once(&key, CALL_WRITE, &put_request("a", &[0; 9000])).unwrap();
    drop(rig);
    let mut rig = Rig::open(&folder, json!({"storage": 1024}), Some(2000));
    assert_eq!(rig.call_once(&key, CALL_WRITE, &put_request("b", b"")), Err(Failure::Full));
    assert_eq!(rig.call_once(&name("b"), CALL_WRITE, &put_request("b", b"")), Err(Failure::Full));
    rig.call_once(&key, CALL_WRITE, &put_request("a", &[0; 8000])).unwrap();
    rig.call_once(&key, CALL_WRITE, &put_request("a", b"")).unwrap();
    rig.call_once(&name("b"), CALL_WRITE, &put_request("b", b"")).unwrap();
}

#[test]
fn the_quota_counts_the_stores_of_removed_chains_until_they_are_purged() {
    let folder = Folder::new();
    let request = put_request("a", &[0; 6000]);
    Rig::open(&folder, json!({"name": "old"}), None)
        .call_once(&name("a"), CALL_WRITE, &request)
        .unwrap();
    let mut rig = Rig::open(&folder, json!({}), Some(10_000));
    assert_eq!(rig.call_once(&name("a"), CALL_WRITE, &request), Err(Failure::Full));
    rig.stores.purge("acme", "old").unwrap();
    rig.call_once(&name("a"), CALL_WRITE, &request).unwrap();
    assert!(rig.stores.purge("acme", "../acme/app").is_err());
}

#[test]
fn a_newer_instance_waits_for_the_older_one_s_last_write() {
    let (folder, key) = (Folder::new(), name("a"));
    let mut rig = Rig::open(&folder, json!({"stop_grace_ns": 60 * SECOND}), None);
    for round in 0..50 {
        // The older instance has made no call yet when the newer one asks.
        rig.start(0, &key);
        rig.start(1, &key);
        rig.send(1, &key, CALL_READ, &read_all());
        assert!(round % 2 == 0 || rig.is_silent());
        rig.send(0, &key, CALL_WRITE, &put_request("a", &[round]));
        rig.end(0, &key);
        assert!(matches!(rig.receive(), (0, Ok(_))));
        assert_eq!(values(rig.receive().1), [[round]]);
        rig.end(1, &key);
    }
}

#[test]
fn a_holder_that_overstays_is_fenced_for_good_with_its_unfinished_transaction() {
    let (folder, key) = (Folder::new(), name("a"));
    let mut rig = Rig::open(&folder, json!({"stop_grace_ns": 1}), None);
    rig.start(0, &key);
    let first_part = rig::write_request(true, &[Change::Put { name: b"half", value: b"old" }]);
    rig.call(0, &key, CALL_WRITE, &first_part).unwrap();
    rig.call_once(&key, CALL_WRITE, &put_request("a", b"new")).unwrap();
    assert_eq!(rig.call(0, &key, CALL_WRITE, &put_request("a", b"old")), Err(Failure::Failed));
    assert_eq!(rig.call(0, &key, CALL_READ, &read_all()), Err(Failure::Failed));
    assert_eq!(values(rig.call_once(&key, CALL_READ, &read_all())), [b"new"]);
}

#[test]
fn a_deleted_key_s_instance_cannot_write_it_back() {
    let (folder, key) = (Folder::new(), name("a"));
    let mut rig = Rig::open(&folder, json!({}), None);
    rig.start(0, &key);
    rig.call(0, &key, CALL_WRITE, &put_request("a", b"1")).unwrap();
    assert!(rig.store().delete(&key.key).unwrap());
    rig.send(0, &key, CALL_WRITE, &put_request("b", b"2"));
    rig.end(0, &key);
    assert_eq!(rig.receive().1, Err(Failure::Failed));
    assert_eq!(rig.listed(), []);
}

#[test]
fn a_transaction_s_parts_are_bounded_and_charged_until_its_instance_ends() {
    let (folder, key) = (Folder::new(), name("a"));
    let mut rig = Rig::open(&folder, json!({}), None);
    let before = rig.tenant.memory_left();
    let part = rig::write_request(true, &[Change::Put { name: b"a", value: &[0; 60_000] }]);
    rig.start(0, &key);
    let accepted = (0..100).take_while(|_| rig.call(0, &key, CALL_WRITE, &part).is_ok()).count();
    assert_eq!(accepted, (3 << 20) / 60_073);
    assert_eq!(rig.call(0, &key, CALL_WRITE, &put_request("a", b"")), Err(Failure::Full));
    (0..10).for_each(|_| drop(rig.call(0, &key, CALL_WRITE, &part).unwrap()));
    assert!(before - rig.tenant.memory_left() > 600_000);
    rig.end(0, &key);
    assert!(rig.is_silent());
    assert_eq!((rig.tenant.memory_left(), rig.listed()), (before, vec![]));
}

fn session(text: &str, expires_s: u64) -> KeyUse {
    KeyUse { expires_s, ..rig::key(KeyKind::Session, text) }
}

/// Runs expiry as if at this time, and returns the keys that are left.
fn keys_at(rig: &Rig, time_s: u64) -> Vec<String> {
    let store = rig.store();
    store
        .with_writer(|writer| {
            store.record_all_uses(writer).unwrap();
            while store.do_upkeep(writer, time_s).unwrap() {}
            Ok(())
        })
        .unwrap();
    rig.listed().into_iter().map(|(key, _)| key).collect()
}

#[test]
fn keys_expire_unless_they_are_used_or_have_an_instance() {
    let (folder, now_s) = (Folder::new(), keys::now_s());
    let mut rig = Rig::open(&folder, json!({"expire_after_ns": 10 * DAY_S * SECOND}), None);
    let sessions = [session("back", now_s + 900), session("gone", now_s + 900)];
    for key_use in [name("idle"), name("running"), name("used")].iter().chain(&sessions) {
        rig.call_once(key_use, CALL_WRITE, &put_request("a", b"")).unwrap();
    }
    rig.start(0, &name("running"));
    for key_use in [name("used"), session("back", now_s + 30 * DAY_S)] {
        rig.start(1, &key_use);
        rig.port.end(1, &key_use, now_s + 5 * DAY_S);
    }
    assert_eq!(keys_at(&rig, now_s + 900).len(), 5);
    assert_eq!(keys_at(&rig, now_s + 901), ["idle", "running", "used", "session:back"]);
    assert_eq!(keys_at(&rig, now_s + 11 * DAY_S), ["running", "used", "session:back"]);
    rig.end(0, &name("running"));
    assert_eq!(keys_at(&rig, now_s + 16 * DAY_S), ["session:back"]);
    assert!(keys_at(&rig, now_s + 31 * DAY_S).is_empty());
    assert_eq!(rig.stores.totals("acme", "app").unwrap(), (0, 0));
}

/// A store with the key `old`, whose last recorded use was 20 days ago.
fn store_with_an_old_key() -> Folder {
    let folder = Folder::new();
    let key_use = Use { used_s: keys::now_s() - 20 * DAY_S, expires_s: 0 };
    let put = Change::Put { name: b"a", value: b"" };
    Rig::open(&folder, json!({}), None)
        .store()
        .with_writer(|writer| {
            writer
                .commit(|edit| edit.change_key(&name("old").key, key_use, 1024, |it| it.apply(put)))
        })
        .unwrap();
    folder
}

#[test]
fn a_key_is_spared_if_a_version_without_storage_may_have_used_it() {
    let (now_s, lifetime_ns) = (keys::now_s(), 10 * DAY_S * SECOND);
    let expiring = |folder| Rig::open(folder, json!({"expire_after_ns": lifetime_ns}), None);
    let without_storage = |folder| Rig::open(folder, json!({"storage": null}), None);
    let assert_is_spared_once = |rig: &Rig| {
        assert_eq!(keys_at(rig, now_s + 9 * DAY_S), ["old"]);
        assert!(keys_at(rig, now_s + 11 * DAY_S).is_empty());
    };
    let [unused, after, during] = [(); 3].map(|()| store_with_an_old_key());
    assert!(keys_at(&expiring(&unused), now_s).is_empty());

    drop(without_storage(&after));
    assert_is_spared_once(&expiring(&after));

    // In a rollout, the version without storage is still open when the next one starts.
    let mut rig = without_storage(&during);
    (rig.manifest.storage, rig.manifest.expire_after_ns) = (Some(1024), Some(lifetime_ns));
    let next = rig.stores.open(&rig.tenant, &rig.manifest, None).unwrap();
    let answers = Answers::new(1, Box::new(|| ()));
    rig.port = StorePort::connect(&next.store, &rig.manifest, 1, 1, answers);
    assert_is_spared_once(&rig);
}

#[test]
fn a_session_is_spared_if_a_crash_may_have_lost_its_return() {
    let (folder, copy, now_s) = (Folder::new(), Folder::new(), keys::now_s());
    let mut rig = Rig::open(&folder, json!({}), None);
    rig.call_once(&session("a", now_s + 900), CALL_WRITE, &put_request("a", b"")).unwrap();
    std::fs::create_dir(copy.0.join("acme")).unwrap();
    for file in ["acme/app.db", "acme/app.db-wal"] {
        rig.store()
            .with_writer(|_| Ok(std::fs::copy(folder.0.join(file), copy.0.join(file)).unwrap()))
            .unwrap();
    }
    drop(rig);
    assert!(keys_at(&Rig::open(&folder, json!({}), None), now_s + 901).is_empty());
    let crashed = Rig::open(&copy, json!({}), None);
    assert_eq!(keys_at(&crashed, now_s + 29 * DAY_S), ["session:a"]);
    assert!(keys_at(&crashed, now_s + 31 * DAY_S).is_empty());
}

#[test]
fn a_full_queue_of_notes_loses_neither_a_session_nor_an_instance_s_end() {
    let (folder, now_s) = (Folder::new(), keys::now_s());
    let mut rig = Rig::open(&folder, json!({"stop_grace_ns": 60 * SECOND}), None);
    let key = session("a", now_s + 900);
    rig.start(0, &key);
    rig.call(0, &key, CALL_WRITE, &put_request("a", b"1")).unwrap();
    rig.store().with_claims(|_| {
        rig.start(1, &name("noisy"));
        (0..100 * INSTANCES).for_each(|_| rig.port.note_use(1, &name("noisy"), 0));
        rig.end(0, &session("a", now_s + 30 * DAY_S));
    });
    assert_eq!(keys_at(&rig, now_s + DAY_S), ["session:a"]);
    assert!(!rig.store().with_claims(|claims| claims.is_claimed(&key.key)));
}
