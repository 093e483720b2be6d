//! A single host's store, as one daemon hands it to the next.

use super::rig::{Folder, Rig, name, put_request};
use crate::keys::{self, Key, KeyKind, Lifetimes, Sessions};
use crate::services::call::Failure;
use crate::storage::Stores;
use mma::abi::CALL_WRITE;
use serde_json::json;
use std::sync::Arc;

fn successor(folder: &Folder) -> Rig {
    Rig::open_in(Stores::deferred(folder.0.clone(), Arc::default()), json!({}), None, None)
}

#[test]
fn a_successor_knows_the_cookies_at_once_and_its_calls_wait_for_the_files() {
    let (folder, key) = (Folder::new(), name("a"));
    let mut old = Rig::open(&folder, json!({}), None);
    let sessions = |rig: &Rig| {
        Sessions::new(
            rig.store().sessions.clone(),
            Lifetimes { session_s: 600, new_session_s: 600 },
        )
    };
    let accounts = [b"in", b"ex"].map(|text| Key::new(KeyKind::Account, text).unwrap());
    let cookies = accounts.map(|it| sessions(&old).bind(&it, keys::now_s(), [0; 16]));
    old.store().log_out(&accounts[1]).unwrap();

    let mut new = successor(&folder);
    let known = cookies.map(|it| sessions(&new).key_of(&it, keys::now_s()));
    assert_eq!(known, [Some(accounts[0]), None]);
    old.put(&key, "1", b"").unwrap();
    new.start(0, &key);
    new.send(0, &key, CALL_WRITE, &put_request("3", b""));
    assert!(new.is_silent());

    // A transaction whose answer nobody takes is still stored.
    old.start(0, &key);
    old.send(0, &key, CALL_WRITE, &put_request("2", b""));
    old.stores.finish();
    new.stores.acquire().unwrap();
    new.receive().1.unwrap();
    new.end(0, &key);
    assert_eq!(new.read(&key).unwrap().into_keys().collect::<Vec<_>>(), [b"1", b"2", b"3"]);
    old.receive().1.unwrap();
    assert_eq!(old.call(0, &key, CALL_WRITE, &put_request("4", b"")), Err(Failure::Failed));
}

#[test]
fn a_successor_that_does_not_take_over_changes_nothing() {
    let (folder, unused) = (Folder::new(), Folder::new());
    drop(successor(&unused));
    assert_eq!(std::fs::read_dir(&unused.0).unwrap().count(), 0);

    let mut old = Rig::open(&folder, json!({}), None);
    let new = successor(&folder);
    assert!(
        format!("{:#}", new.stores.acquire().unwrap_err()).contains("another host is using it")
    );
    old.put(&name("a"), "1", b"").unwrap();
    old.stores.finish();
    new.stores.acquire().unwrap();
    assert_eq!(new.listed().len(), 1);
}
