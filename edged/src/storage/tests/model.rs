//! Checks a store against maps in memory, with seeded random calls and damaged ones.

use super::rig::{self, Answer, Entries, Folder, Rig};
use crate::keys::KeyKind;
use crate::services::call::Failure;
use crate::storage::entries::{self, Change};
use fastrand::Rng;
use mma::abi;
use serde_json::json;

const LIMIT: u64 = 150_000;
const QUOTA: u64 = 250_000;
const KEYS: usize = 4;

fn size(entries: &Entries) -> u64 {
    entries.iter().map(|(name, value)| (32 + name.len() + value.len()) as u64).sum()
}

fn cost(entries: &Entries) -> u64 {
    if entries.is_empty() { 0 } else { size(entries) + 256 }
}

/// Few names, so that they meet, and of the bytes at which a range could go wrong.
fn random_name(random: &mut Rng, min_len: usize) -> Vec<u8> {
    let mut name: Vec<_> =
        (0..random.usize(min_len..4)).map(|_| [0, b'a', 255][random.usize(..3)]).collect();
    if random.u8(..20) == 0 {
        name.resize(abi::MAX_NAME, 255);
    }
    name
}

fn random_part(random: &mut Rng, has_more: bool) -> Vec<u8> {
    let mut request = vec![has_more.into()];
    for _ in 0..random.usize(..4) {
        let (name, prefix) = (random_name(random, 1), random_name(random, 0));
        let len = [0, 5, 400, 401, 5000, 20_000, abi::MAX_VALUE][random.usize(..7)];
        let value = vec![random.u8(..); len];
        let change = match random.u8(..12) {
            0 => Change::DeletePrefix { prefix: &prefix },
            1..4 => Change::Delete { name: &name },
            _ => Change::Put { name: &name, value: &value },
        };
        let entry = &rig::write_request(false, &[change])[1..];
        if request.len() + entry.len() <= abi::MAX_LEN {
            request.extend(entry);
        }
    }
    if random.u8(..12) == 0 && request.len() > 1 {
        let at = random.usize(1..request.len().min(9));
        request[at] = [random.u8(..4), random.u8(..)][random.usize(..2)];
    }
    request
}

/// Applies a part's entries as `abi.h` says. Returns `None` if they are malformed.
fn apply(entries: &mut Entries, mut bytes: &[u8]) -> Option<()> {
    while !bytes.is_empty() {
        let number =
            |at: usize| Some(usize::from(*bytes.get(at)?) | usize::from(*bytes.get(at + 1)?) << 8);
        let (name_end, value_len) = (8 + number(2)?, number(4)? | number(6)? << 16);
        let (name, value) = (bytes.get(8..name_end)?, bytes.get(name_end..name_end + value_len)?);
        match (number(0)?, name.len(), value.len()) {
            (0, 1..=1100, 0..=61440) => drop(entries.insert(name.to_vec(), value.to_vec())),
            (1, 1..=1100, 0) => drop(entries.remove(name)),
            (2, 0..=1100, 0) => entries.retain(|it, _| !it.starts_with(name)),
            _ => return None,
        }
        bytes = &bytes[name_end + value_len..];
    }
    Some(())
}

/// How large one key's entries could become, within the limit and the quota.
fn room(model: &[Entries], at: usize) -> u64 {
    let others = model.iter().map(cost).sum::<u64>() - cost(&model[at]);
    LIMIT.min(QUOTA.saturating_sub(others + 256))
}

/// A random read, and its right answer.
fn random_read(random: &mut Rng, stored: &Entries, room: u64) -> (Vec<u8>, Answer) {
    let (flags, limit) = (random.usize(..4), random.u32(..4));
    let prefix = random_name(random, 0);
    let after = if random.bool() { random_name(random, 0) } else { Vec::new() };
    let is_exact = flags & abi::READ_EXACT != 0;
    let is_wanted = |name: &Vec<u8>| {
        *name > after && if is_exact { *name == prefix } else { name.starts_with(&prefix) }
    };
    let (mut body, mut count, mut has_more) = (Vec::new(), 0, false);
    for (name, value) in stored.iter().filter(|(name, _)| is_wanted(name)) {
        let value = if flags & abi::READ_NAMES_ONLY == 0 { &value[..] } else { &[] };
        has_more = (limit > 0 && count == limit)
            || 24 + body.len() + 8 + name.len() + value.len() > abi::MAX_LEN;
        if has_more {
            break;
        }
        entries::append(&mut body, name, value);
        count += 1;
    }
    let answer = [&entries::listing(size(stored), room, count, has_more)[..], &body].concat();
    (rig::read_request(flags, &prefix, &after, limit), Ok(answer))
}

#[test]
fn a_store_is_a_sorted_map_for_each_key() {
    let keys = [
        rig::name("a"),
        rig::name("aa"),
        rig::key(KeyKind::Account, "a"),
        rig::key(KeyKind::Account, "b"),
    ];
    let (folder, random) = (Folder::new(), &mut Rng::with_seed(1));
    let mut model: [Entries; KEYS] = Default::default();
    let mut outcomes = Vec::new();
    for _ in 0..12 {
        let mut rig = Rig::open(&folder, json!({"storage": LIMIT}), Some(QUOTA));
        (0..KEYS).for_each(|at| rig.start(at as u32, &keys[at]));
        for _ in 0..60 {
            // One instance's calls are all sent before any answer is taken.
            let at = random.usize(..KEYS);
            let (mut expected, mut changed) = (Vec::new(), Some(model[at].clone()));
            for parts_left in (0..random.usize(1..4)).rev() {
                let part = random_part(random, parts_left > 0);
                rig.send(at as u32, &keys[at], abi::CALL_WRITE, &part);
                changed = changed.and_then(|mut it| apply(&mut it, &part[1..]).map(|()| it));
                let total =
                    |new| model.iter().map(cost).sum::<u64>() + cost(new) - cost(&model[at]);
                expected.push(match &changed {
                    None => Err(Failure::Refused),
                    Some(_) if parts_left > 0 => Ok(Vec::new()),
                    Some(new) if size(new) > LIMIT || total(new) > QUOTA => Err(Failure::Full),
                    Some(new) => {
                        model[at] = new.clone();
                        Ok(entries::listing(size(new), room(&model, at), 0, false).to_vec())
                    }
                });
                let (request, answer) = random_read(random, &model[at], room(&model, at));
                rig.send(at as u32, &keys[at], abi::CALL_READ, &request);
                expected.push(answer);
            }
            for expected in expected {
                outcomes.push(expected.as_ref().err().copied());
                assert!(rig.receive() == (at as u32, expected));
            }
        }

        let (from, to) = (random.usize(..KEYS), random.usize(..KEYS));
        let (store, file) = (rig.store(), folder.0.join("entries"));
        if from != to && random.bool() {
            assert_eq!(store.delete(&keys[to].key).unwrap(), !model[to].is_empty());
            assert_eq!(
                store.adopt(&keys[from].key, &keys[to].key).unwrap(),
                !model[from].is_empty()
            );
            model[to] = std::mem::take(&mut model[from]);
        } else {
            assert!(store.export(&keys[from].key, &file).unwrap());
            if store.import(&rig.manifest, &keys[to].key, &file, true).is_ok() {
                model[to] = model[from].clone();
            }
        }
        let sizes =
            keys.iter().zip(&model).map(|(it, entries)| (it.key.to_string(), size(entries)));
        let sizes: Vec<_> = sizes.filter(|it| it.1 > 0).collect();
        assert_eq!(rig.listed(), sizes);
        let totals = (sizes.len() as u64, model.iter().map(size).sum());
        assert_eq!(rig.stores.totals("acme", "app").unwrap(), totals);
    }
    for outcome in [None, Some(Failure::Refused), Some(Failure::Full)] {
        assert!(outcomes.iter().filter(|&&it| it == outcome).count() > 20, "{outcome:?}");
    }
}

#[test]
fn any_bytes_are_parsed_as_the_interface_says() {
    let (random, mut refused) = (&mut Rng::with_seed(2), 0);
    for _ in 0..20_000 {
        let mut bytes = random_part(random, false).split_off(1);
        bytes.truncate(random.usize(..2 * bytes.len() + 1));
        for _ in 0..random.usize(..3).min(bytes.len()) {
            let at = random.usize(..bytes.len().min(24));
            bytes[at] = [random.u8(..3), random.u8(..)][random.usize(..2)];
        }
        let is_valid = entries::changes(&bytes).all(|change| change.is_ok());
        assert_eq!(is_valid, apply(&mut Entries::new(), &bytes).is_some());
        refused += usize::from(!is_valid);
        if let Some(read) = entries::Read::parse(&bytes) {
            assert!(read.prefix.len().max(read.after.len()) <= abi::MAX_NAME);
        }
    }
    assert!((2000..18_000).contains(&refused), "{refused}");
}

#[test]
fn a_damaged_backup_is_refused_whole() {
    let (folder, other, random) = (Folder::new(), Folder::new(), &mut Rng::with_seed(3));
    let mut rig = Rig::open(&folder, json!({}), None);
    for key_use in [rig::name("a"), rig::key(KeyKind::Account, "b")] {
        rig.call_once(&key_use, abi::CALL_WRITE, &rig::put_request("name", b"value")).unwrap();
        rig.store().log_out(&key_use.key).unwrap();
    }
    let file = folder.0.join("backup");
    assert_eq!(rig.store().back_up(crate::storage::Partitions::ALL, &file).unwrap(), (2, 82));
    let whole = std::fs::read(&file).unwrap();

    let empty = Rig::open(&other, json!({}), None);
    for at in 0..whole.len() {
        let mut changed = whole.clone();
        changed[at] ^= random.u8(1..);
        for bytes in [&changed, &whole[..at], &[&whole[..], &whole[at..]].concat()] {
            std::fs::write(&file, bytes).unwrap();
            assert!(empty.store().restore(&file).is_err(), "{at}");
        }
    }
    assert_eq!(empty.listed(), []);
    std::fs::write(&file, whole).unwrap();
    assert_eq!(empty.store().restore(&file).unwrap(), 2);
    assert_eq!(empty.listed(), rig.listed());
    assert!(empty.store().sessions.logouts.valid_from_s(&rig::name("a").key) > 0);
}
