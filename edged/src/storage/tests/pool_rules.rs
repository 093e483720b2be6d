//! A host pool's store, one promise at a time.

use super::memory_bucket::{Fate, Flaw, Link, Request};
use super::pool_rig::{HEAD, Host, PARTITION, STORE_ID, a_key, client, eventually, keys_in};
use super::rig::{Rig, put_request, read_request, write_request};
use crate::keys::{self, KeyKind, KeyUse};
use crate::services::call::Failure;
use crate::storage::entries::Change;
use crate::storage::objects::{Bucket, Condition, Fault, Object, ObjectStore, Page, Tag};
use crate::storage::records::Use;
use crate::storage::{Error, Stores};
use mma::abi::{CALL_READ, CALL_WRITE, MAX_VALUE};
use serde_json::json;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, RwLock};

const FAILED: Result<(), Failure> = Err(Failure::Failed);

/// The first `times` PUTs of a head meet this fate.
fn fail_heads(link: &Link, fate: Fate, times: usize) {
    let count = AtomicUsize::new(0);
    link.choose(move |request| {
        if request.is_put_of_head() && count.fetch_add(1, SeqCst) < times {
            fate
        } else {
            Fate::Delivered
        }
    });
}

#[test]
fn an_owner_that_has_been_replaced_acknowledges_nothing_whatever_has_been_compacted() {
    let (store, key) = (Link::default(), a_key());
    let mut stale = Host::owner(&store, 1);
    stale.put(&key, "a", &[1; 600]).unwrap();
    let first_objects: Vec<_> =
        store.contents().objects.keys().filter(|it| *it != HEAD).cloned().collect();
    let mut new = Host::owner(&store, 2);
    eventually(|| {
        new.put(&key, "a", &[2; 600]).unwrap();
        !first_objects.iter().any(|it| store.contents().objects.contains_key(it))
    });
    assert_eq!(stale.put(&key, "stale", b""), FAILED);
    assert_eq!(stale.put(&key, "stale", &[0; 600]), FAILED);
    assert_eq!(stale.read(&key).map(drop), FAILED);
    assert!(stale.logged().contains("has had an owner with epoch 2, and this host's is 1"));
    new.put(&key, "b", b"").unwrap();
    assert_eq!(Host::owner(&store, 3).names(&key), "a b");
}

#[test]
fn a_host_that_regains_a_partition_serves_nothing_from_its_old_copy() {
    let store = Link::default();
    let [kept, deleted] = [0, 1].map(|n| keys_in(PARTITION, KeyKind::Name).nth(n).unwrap());
    let (mut first, mut second) = (Host::owner(&store, 1), Host::new(&store, json!({}), None));
    // The second round is long enough for a checkpoint to replace all that the first host has.
    for (epoch, writes) in [(2, 1), (4, 40)] {
        first.put(&deleted, "a", b"").unwrap();
        first.store().disown(PARTITION);
        assert!(first.listed().is_empty());
        second.store().own(PARTITION, epoch);
        assert!(second.store().delete(&deleted.key).unwrap());
        (1..=writes).for_each(|n| second.put(&kept, "a", &[n; 600]).unwrap());
        first.store().own(PARTITION, epoch + 1);
        assert_eq!(first.read(&kept).unwrap()[&b"a"[..]], [writes; 600]);
        assert_eq!(first.listed(), [(kept.key.to_string(), 633)]);
    }
}

#[test]
fn an_instance_is_fenced_unless_its_host_has_kept_the_epoch() {
    let (mut host, key) = (Host::owner(&Link::default(), 1), a_key());
    host.start(0, &key);
    let works = |host: &mut Host| {
        let calls =
            [(CALL_WRITE, put_request("a", b"")), (CALL_READ, read_request(0, b"", b"", 0))];
        calls.map(|(kind, request)| host.call(0, &key, kind, &request).is_ok())
    };
    assert_eq!(works(&mut host), [true; 2]);
    host.store().disown(PARTITION);
    assert_eq!(works(&mut host), [false; 2]);
    assert!(matches!(host.store().delete(&key.key), Err(Error::NotOwned(PARTITION))));
    host.store().own(PARTITION, 1);
    assert_eq!(works(&mut host), [true; 2]);
    host.store().own(PARTITION, 3);
    assert_eq!(works(&mut host), [false; 2]);
    host.end(0, &key);
    assert_eq!(host.names(&key), "a");
}

#[test]
fn a_write_whose_first_attempt_landed_is_acknowledged() {
    let (store, key) = (Link::default(), a_key());
    let mut host = Host::owner(&store, 1);
    for (name, fate) in [
        ("a", Fate::Unanswered),
        ("b", Fate::Unanswered),
        ("c", Fate::Repeated),
        ("d", Fate::Delayed),
    ] {
        fail_heads(&host.link, fate, 1);
        host.put(&key, name, b"").unwrap();
    }
    assert_eq!(store.contents().deliver_delayed(), 0);
    assert_eq!(Host::owner(&store, 2).names(&key), "a b c d");
}

#[test]
fn a_failed_write_lands_before_the_next_read_or_never() {
    for (lands_early, names) in [(true, "a late"), (false, "a")] {
        let (store, key) = (Link::default(), a_key());
        let mut host = Host::owner(&store, 1);
        host.put(&key, "a", b"").unwrap();
        host.link.choose(|it| if it.is_put_of_head() { Fate::Delayed } else { Fate::Lost });
        assert_eq!(host.put(&key, "late", b""), FAILED);
        assert!(host.logged().contains("may or may not have been stored"));
        if lands_early {
            assert_eq!(store.contents().deliver_delayed(), 1);
        }
        host.link.mend();
        assert_eq!(host.names(&key), names);
        assert_eq!(store.contents().deliver_delayed(), 0);
        assert_eq!(Host::owner(&store, 2).names(&key), names);
    }
}

#[test]
fn a_write_in_flight_is_not_visible_and_holds_up_no_other_partition() {
    let (mut host, key) = (Host::owner(&Link::default(), 1), a_key());
    let other = keys_in(5, KeyKind::Name).next().unwrap();
    host.store().own(5, 1);
    host.put(&key, "a", b"").unwrap();
    let (hold, held) = (Arc::new(RwLock::new(())), Arc::new(AtomicUsize::new(0)));
    let holding = hold.write().unwrap();
    host.link.choose({
        let (hold, held) = (hold.clone(), held.clone());
        move |request| {
            if request.name() == HEAD {
                held.fetch_add(1, SeqCst);
                drop(hold.read());
            }
            Fate::Delivered
        }
    });
    let keys: Vec<_> = keys_in(PARTITION, KeyKind::Name).skip(1).take(10).collect();
    for (instance, key) in (0..).zip(&keys) {
        host.start(instance, key);
        host.send(instance, key, CALL_WRITE, &put_request("b", b""));
        eventually(|| held.load(SeqCst) == 1);
    }
    host.put(&other, "c", b"").unwrap();
    assert_eq!((host.names(&key), host.listed().len()), ("a".into(), 2));
    assert!(host.is_silent());
    host.commits = 0;
    drop(holding);
    keys.iter().for_each(|_| drop(host.receive().1.unwrap()));
    // The nine that waited share a commit.
    assert_eq!((host.commits, host.listed().len()), (2, 12));
}

#[test]
fn calls_fail_while_the_object_store_is_away_and_work_once_it_is_back() {
    let (store, key) = (Link::default(), a_key());
    Host::owner(&store, 1).put(&key, "a", b"").unwrap();
    let mut host = Host::new(&store, json!({}), None);
    host.link.choose(|_| Fate::Lost);
    host.store().own(PARTITION, 2);
    let other = keys_in(PARTITION, KeyKind::Name).nth(1).unwrap();
    let unowned = keys_in(1, KeyKind::Name).next().unwrap();
    for (instance, key, kind) in
        [(0, &key, CALL_WRITE), (1, &other, CALL_READ), (2, &unowned, CALL_WRITE)]
    {
        let request =
            if kind == CALL_READ { read_request(0, b"", b"", 0) } else { put_request("b", b"") };
        host.start(instance, key);
        host.send(instance, key, kind, &request);
        host.end(instance, key);
    }
    (0..3).for_each(|_| assert_eq!(host.receive().1.map(drop), FAILED));
    assert!(host.logged().contains("s: the object store memory:// does not answer"));
    host.link.mend();
    assert_eq!(host.names(&key), "a");
}

#[test]
fn an_object_store_that_ignores_a_condition_gets_no_data() {
    for (flaw, header) in
        [(Flaw::IgnoresIfNoneMatch, "If-None-Match"), (Flaw::IgnoresIfMatch, "If-Match")]
    {
        let store = Link::default();
        store.contents().flaw = Some(flaw);
        let mut host = Host::owner(&store, 1);
        assert_eq!(host.put(&a_key(), "a", b""), FAILED);
        assert!(host.logged().contains(&format!("ignores {header} ")));
        assert!(host.stores.check_object_store().unwrap_err().to_string().contains(header));
        assert!(store.contents().objects.is_empty());
        store.contents().flaw = None;
        host.stores.check_object_store().unwrap();
        eventually(|| host.put(&a_key(), "a", b"").is_ok());
    }
}

/// Checks a PUT's condition, and stores the object only later, without checking again.
struct Racy(Link);

impl Bucket for Racy {
    fn get(&self, name: &str) -> Result<Option<Object>, Fault> {
        self.0.get(name)
    }

    fn put(&self, name: &str, bytes: &[u8], condition: &Condition) -> Result<Option<Tag>, Fault> {
        if *condition
            != self.0.get(name)?.map_or(Condition::Absent, |it| Condition::Matches(it.tag))
        {
            return Ok(None);
        }
        std::thread::sleep(std::time::Duration::from_millis(300));
        self.0.put(name, bytes, &Condition::Always)
    }

    fn delete(&self, name: &str) -> Result<(), Fault> {
        self.0.delete(name)
    }

    fn list(&self, prefix: &str, token: Option<&str>) -> Result<Page, Fault> {
        self.0.list(prefix, token)
    }
}

#[test]
fn an_object_store_whose_conditions_are_not_atomic_is_refused() {
    client(&Link::default()).check().unwrap();
    let racy = ObjectStore::new(Box::new(Racy(Link::default())), "memory://".into(), &[7; 32]);
    assert!(racy.check().unwrap_err().to_string().contains("lets several conditional writes"));
    assert!(racy.ensure_checked().is_err());
}

#[test]
fn a_transaction_of_many_objects_lands_whole_or_not_at_all() {
    let (store, key) = (Link::default(), a_key());
    let mut host = Host::new(&store, json!({"storage": 3 << 20}), None);
    host.store().own(PARTITION, 1);
    let write = |host: &mut Host, byte: u8, count: u8| {
        host.start(0, &key);
        let part = |n| {
            write_request(
                n + 1 < count,
                &[Change::Put { name: &[n], value: &[byte ^ n; MAX_VALUE] }],
            )
        };
        let answers: Vec<_> =
            (0..count).map(|n| host.call(0, &key, CALL_WRITE, &part(n)).map(drop)).collect();
        host.end(0, &key);
        answers.into_iter().collect::<Result<(), _>>()
    };
    write(&mut host, 1, 40).unwrap();
    assert_eq!(write(&mut host, 2, 60), Err(Failure::Full));
    host.link.choose(|it| if it.name().ends_with("-2") { Fate::Lost } else { Fate::Delivered });
    assert_eq!(write(&mut host, 3, 40), FAILED);
    assert_eq!(store.contents().objects.len(), 1 + 3 + 2);

    let expected = (0..40).map(|n| (vec![n], vec![1 ^ n; MAX_VALUE])).collect();
    assert!(host.read(&key).unwrap() == expected);
    let mut next = Host::owner(&store, 2);
    assert!(next.read(&key).unwrap() == expected);
    // The next owner deletes what the failed commit left.
    eventually(|| store.contents().objects.len() == 1 + 3);
}

#[test]
fn compaction_costs_what_has_changed_and_frees_what_was_deleted() {
    let store = Link::default();
    let [large, busy] = [0, 1].map(|n| keys_in(PARTITION, KeyKind::Name).nth(n).unwrap());
    let mut host = Host::owner(&store, 1);
    let filled = host.store().replace(&[&large.key], |edit| {
        edit.change_key(&large.key, Use::default(), u64::MAX, |it| {
            (0..16).try_for_each(|n| it.apply(Change::Put { name: &[n], value: &[n; MAX_VALUE] }))
        })?;
        Ok(true)
    });
    assert!(filled.unwrap());
    let count = || store.contents().objects.len();
    let before = store.contents().run_bytes;
    for _ in 0..300 {
        host.put(&busy, "a", &[0; 300]).unwrap();
        eventually(|| count() < 40);
    }
    // The writes log about 120 KB. A single checkpoint would be 1 MB.
    assert!(store.contents().run_bytes - before < 800_000);

    host.store().delete(&large.key).unwrap();
    eventually(|| store.contents().objects.values().map(Vec::len).sum::<usize>() < 5000);
    assert_eq!(Host::owner(&store, 2).listed(), [(busy.key.to_string(), 333)]);
}

#[test]
fn a_slow_sweep_spares_the_runs_that_have_been_written_since_it_began() {
    let (store, key) = (Link::default(), a_key());
    Host::owner(&store, 1).put(&key, "a", &[0; 600]).unwrap();
    let orphan = HEAD.replace("head", "1-0-0");
    store.contents().objects.insert(orphan.clone(), Vec::new());
    let mut slow = Host::new(&store, json!({}), None);
    slow.stores.check_object_store().unwrap();
    let meeting = Arc::new(Barrier::new(2));
    slow.link.choose({
        let meeting = meeting.clone();
        move |request| {
            if matches!(request, Request::List(_)) {
                meeting.wait();
                meeting.wait();
            }
            Fate::Delivered
        }
    });
    slow.store().own(PARTITION, 2);
    meeting.wait();
    slow.put(&key, "b", &[0; 600]).unwrap();
    slow.link.mend();
    meeting.wait();
    eventually(|| !store.contents().objects.contains_key(&orphan));
    assert_eq!(Host::owner(&store, 3).names(&key), "a b");
}

#[test]
fn a_prefetch_disturbs_no_owner_and_leaves_little_to_fetch() {
    let (store, key) = (Link::default(), a_key());
    let (mut source, mut target) = (Host::owner(&store, 1), Host::new(&store, json!({}), None));
    source.put(&key, "a", &[0; 5000]).unwrap();
    target.store().prefetch(PARTITION).unwrap();
    source.put(&key, "b", b"").unwrap();
    assert!(target.listed().is_empty());
    let is_get_of_run = |it: &Request| matches!(it, Request::Get(name) if name.ends_with("-0"));
    target.link.choose(move |it| if is_get_of_run(it) { Fate::Lost } else { Fate::Delivered });
    target.store().own(PARTITION, 2);
    assert_eq!(target.names(&key), "a b");
}

#[test]
fn a_reload_needs_no_request_and_a_start_trusts_no_copy() {
    let (store, key) = (Link::default(), a_key());
    let mut host = Host::owner(&store, 1);
    host.put(&key, "a", b"").unwrap();
    // A partition that has a job under way is fenced anew, so the uses must not be waiting.
    host.store().flush_uses().unwrap();
    host.link.choose(|_| Fate::Lost);
    host.reload();
    host.store().own(PARTITION, 1);
    assert_eq!(host.names(&key), "a");
    host.link.mend();
    host.put(&key, "b", b"").unwrap();

    // Even with the same epoch, a start reads the log.
    Host::owner(&store, 1).put(&key, "c", b"").unwrap();
    host.restart();
    host.store().own(PARTITION, 1);
    assert_eq!(host.names(&key), "a b c");

    host.stores.finish();
    let folder = host.folder.0.join("acme");
    assert!(Rig::open(&host.folder, json!({}), None).listed().is_empty());
    std::fs::copy(folder.join("app.copy"), folder.join("other.db")).unwrap();
    assert!(
        format!("{:#}", host.stores.totals("acme", "other").unwrap_err()).contains("is no store")
    );
}

#[test]
fn edits_from_outside_go_through_the_log() {
    let store = Link::default();
    let session = KeyUse {
        expires_s: u64::from(u32::MAX),
        ..keys_in(PARTITION, KeyKind::Session).next().unwrap()
    };
    let [account, far] = [PARTITION, 1].map(|it| keys_in(it, KeyKind::Account).next().unwrap());
    let mut host = Host::owner(&store, 1);
    host.put(&session, "cart", &[1; 900]).unwrap();
    let adopt = |to: &KeyUse| {
        host.store()
            .replace(&[&session.key], |edit| edit.move_key(&session.key, &to.key, Use::default()))
    };
    assert!(adopt(&far).unwrap_err().to_string().contains("two partitions"));
    assert!(adopt(&account).unwrap());

    host.start(0, &a_key());
    let put = Change::Put { name: b"restored", value: b"" };
    let restore = host.store().replace_partition(PARTITION, |edit| {
        Ok(edit.change_key(&a_key().key, Use::default(), 100, |it| it.apply(put))? > 0)
    });
    assert!(restore.unwrap());
    assert_eq!(host.call(0, &a_key(), CALL_WRITE, &put_request("a", b"")).map(drop), FAILED);

    let mut next = Host::owner(&store, 2);
    assert_eq!([session, account, a_key()].map(|it| next.names(&it)), ["", "cart", "restored"]);
    assert_eq!(host.stores.stored_totals("acme", "app", STORE_ID).unwrap(), (2, 936 + 40));

    let neighbour = "acme/app/first2/00/head";
    store.contents().objects.insert(neighbour.into(), Vec::new());
    host.stores.purge_objects("acme", "app", STORE_ID).unwrap();
    assert_eq!(next.put(&account, "a", b""), FAILED);
    assert_eq!(next.read(&account).map(drop), FAILED);
    assert_eq!(store.contents().objects.keys().collect::<Vec<_>>(), [neighbour]);
    assert!(host.stores.purge_objects("acme", "app", "..").is_err());
}

#[test]
fn uses_and_expiry_go_through_the_log() {
    let (store, now_s) = (Link::default(), keys::now_s());
    let session =
        |n, expires_s| KeyUse { expires_s, ..keys_in(PARTITION, KeyKind::Session).nth(n).unwrap() };
    let mut host = Host::owner(&store, 1);
    host.put(&session(0, now_s + 600), "a", b"").unwrap();
    host.put(&session(1, now_s + 1), "a", b"").unwrap();
    host.read(&session(0, now_s + 9000)).unwrap();
    let expiries = |host: &Host| {
        let keys = host
            .store()
            .list(&host.manifest, host.store().owned_partitions(), (KeyKind::Name, b""), 10)
            .unwrap();
        keys.iter().map(|it| it.expiry_s).collect::<Vec<_>>()
    };
    eventually(|| expiries(&host).len() == 1);
    eventually(|| host.store().with_claims(|claims| claims.uses.is_empty()));
    host.store().flush_uses().unwrap();
    host.put(&session(2, keys::now_s() + 2), "a", b"").unwrap();
    host.stores.finish();

    // The next owner cannot know that the last session never came back, so it spares that one.
    let next = Host::owner(&store, 2);
    assert!(expiries(&next).contains(&(now_s + 9000)));
    eventually(|| expiries(&next).iter().any(|&it| it > now_s + 86_400));
    assert_eq!(expiries(&next).len(), 2);
}

#[test]
fn the_quota_counts_the_partitions_that_a_host_has() {
    let mut host = Host::new(&Link::default(), json!({}), Some(1000));
    let keys = [0, 1].map(|partition| keys_in(partition, KeyKind::Name).next().unwrap());
    (0..2).for_each(|partition| host.store().own(partition, 1));
    let used = host.tenant.stored_bytes.clone();
    host.put(&keys[0], "a", &[0; 500]).unwrap();
    assert_eq!(host.put(&keys[1], "a", b""), Err(Failure::Full));
    assert_eq!(used.load(SeqCst), 256 + 533);
    host.store().disown(0);
    host.put(&keys[1], "a", b"").unwrap();
    assert_eq!(used.load(SeqCst), 256 + 33);
    host.store().own(0, 2);
    assert_eq!((host.names(&keys[0]), used.load(SeqCst)), ("a".into(), 2 * 256 + 566));
}

#[test]
fn without_an_object_store_only_a_chain_without_storage_opens() {
    let mut host = Host::owner(&Link::default(), 1);
    let stores = Stores::new(host.folder.0.join("bare"), Arc::default());
    let open = |host: &Host| stores.open(&host.tenant, &host.manifest, Some(STORE_ID));
    assert!(format!("{:#}", open(&host).err().unwrap()).contains("`pool.storage`"));
    host.manifest.storage = None;
    assert!(!open(&host).unwrap().store.delete(&a_key().key).unwrap());
}
