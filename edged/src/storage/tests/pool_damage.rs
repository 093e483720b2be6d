//! Objects that are not as a host wrote them.

use super::memory_bucket::Link;
use super::pool_rig::{HEAD, Host, PARTITION, a_key, client, eventually};
use crate::storage::objects::ObjectStore;
use serde_json::json;
use std::collections::BTreeMap;

type Objects = BTreeMap<String, Vec<u8>>;

/// A partition with a head and two runs, and the runs' names.
fn partition() -> (Objects, [String; 2]) {
    let store = Link::default();
    let mut host = Host::owner(&store, 1);
    for (name, len) in [("a", 600), ("b", 600), ("secret name", 0)] {
        host.put(&a_key(), name, &vec![b'x'; len]).unwrap();
    }
    drop(host);
    let objects = store.contents().objects.clone();
    let runs: Vec<_> = objects.keys().filter(|it| *it != HEAD).cloned().collect();
    (objects, runs.try_into().unwrap())
}

fn store_with(objects: &Objects) -> Link {
    let store = Link::default();
    store.contents().objects = objects.clone();
    store
}

#[test]
fn objects_show_no_key_name_or_value() {
    let key = a_key();
    for bytes in partition().0.values() {
        for text in [key.key.text(), "secret name", "xxxxxxxx"] {
            assert!(memchr::memmem::find(bytes, text.as_bytes()).is_none());
        }
    }
}

#[test]
fn a_damaged_object_is_refused_by_name_until_it_has_been_mended() {
    let (whole, [run, other_run]) = partition();
    let changed = |name: &str, change: fn(&mut Vec<u8>)| {
        let mut bytes = whole[name].clone();
        change(&mut bytes);
        Some(bytes)
    };
    let foreign = Link::default();
    ObjectStore::new(Box::new(foreign.clone()), String::new(), &[8; 32]).write(HEAD, b"").unwrap();
    let foreign = foreign.contents().objects.remove(HEAD);
    let unsealed = "it is damaged, was made under another name, or is another host pool's";
    let cases = [
        (HEAD, changed(HEAD, |it| it[50] ^= 1), unsealed),
        (HEAD, changed(HEAD, |it| it[4] = 2), "its format is version 2"),
        (HEAD, changed(HEAD, Vec::clear), "it is damaged, or is not edgectl's"),
        (HEAD, foreign, unsealed),
        (HEAD, None, "it is gone"),
        (&run, changed(&run, |it| it.truncate(300)), unsealed),
        (&run, changed(&run, |it| it.truncate(20)), "it is cut short"),
        (&run, Some(whole[&other_run].clone()), unsealed),
        (&run, None, "it is gone"),
    ];
    let check = |&(name, ref bytes, problem): &(&str, Option<Vec<u8>>, &str)| {
        let store = store_with(&whole);
        store.contents().objects.remove(name);
        store.contents().objects.extend(bytes.clone().map(|bytes| (name.into(), bytes)));
        let mut host = Host::owner(&store, 2);
        assert!(host.read(&a_key()).is_err() && host.put(&a_key(), "c", b"").is_err());
        assert!(
            host.logged().contains(&format!("memory://{name}: {problem}")),
            "{}",
            host.logged()
        );
        assert_eq!(store.contents().objects.get(name), bytes.as_ref());

        store.contents().objects.insert(name.into(), whole[name].clone());
        eventually(|| host.read(&a_key()).is_ok());
        assert_eq!(host.names(&a_key()), "a b secret name");
    };
    std::thread::scope(|scope| cases.iter().for_each(|case| drop(scope.spawn(|| check(case)))));
}

#[test]
fn a_head_that_has_gone_back_is_refused_by_a_host_that_has_seen_a_later_one() {
    let (old, _) = partition();
    let store = store_with(&old);
    let mut host = Host::owner(&store, 2);
    host.put(&a_key(), "c", b"").unwrap();
    store.contents().objects = old;
    assert!(host.put(&a_key(), "d", b"").is_err() && host.read(&a_key()).is_err());
    assert!(host.logged().contains("it is older than it was"));
}

/// Only a host that has the pool's key could write these.
#[test]
fn no_sealed_bytes_make_a_host_panic() {
    let (whole, [run, _]) = partition();
    let store = store_with(&whole);
    let (client, mut random) = (client(&store), fastrand::Rng::with_seed(1));
    let mut host = Host::new(&store, json!({}), None);
    let mut refused = 0;
    for _ in 0..300 {
        store.contents().objects = whole.clone();
        let name = [HEAD, &run][random.usize(..2)];
        let mut bytes = client.read(name).unwrap().unwrap().bytes;
        // The middle of the run is only a value.
        let at = (bytes.len() - 80 + random.usize(..if name == HEAD { bytes.len() } else { 140 }))
            % bytes.len();
        match random.u8(..4) {
            0 => bytes.truncate(at),
            1 => bytes[at..].iter_mut().take(8).for_each(|byte| *byte = u8::MAX),
            _ => bytes[at] = [random.u8(..5), random.u8(..)][random.usize(..2)],
        }
        client.write(name, &bytes).unwrap();
        host.restart();
        refused += usize::from(host.store().prefetch(PARTITION).is_err());
    }
    assert!((100..300).contains(&refused), "{refused}");
}
