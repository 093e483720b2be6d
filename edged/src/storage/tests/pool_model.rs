//! Three hosts take two partitions from each other, and are told late or never that they have lost
//! one. Their requests are lost, delayed and repeated. The seed picks the steps and the faults, but
//! the stores' own threads race as they would in a daemon.
//!
//! Each transaction puts a mark of its own. So a read by the true owner says which of the failed
//! transactions landed, and must then be exactly what those and the acknowledged ones leave.

use super::memory_bucket::{Fate, Link};
use super::pool_rig::{Host, PARTITION, eventually, keys_in};
use super::rig::{Entries, write_request};
use crate::keys::{KeyKind, KeyUse};
use crate::storage::entries::{self, Change};
use fastrand::Rng;
use mma::abi::CALL_WRITE;
use serde_json::json;
use std::sync::Mutex;

const PARTITIONS: [u8; 2] = [0, PARTITION];
const HOSTS: usize = 3;
const STEPS: usize = 300;

struct Transaction {
    mark: Vec<u8>,
    request: Vec<u8>,
    is_acknowledged: bool,
}

struct ModelKey {
    key: KeyUse,
    /// As the true owner last read them.
    entries: Entries,
    since_then: Vec<Transaction>,
}

#[derive(Debug, Default)]
struct Tally {
    acknowledged: usize,
    failed_and_landed: usize,
    failed_and_lost: usize,
    deleted_runs: usize,
}

impl ModelKey {
    fn check(&mut self, found: &Entries, tally: &mut Tally) {
        for Transaction { mark, request, is_acknowledged } in self.since_then.drain(..) {
            if is_acknowledged {
                tally.acknowledged += 1;
            } else if found.contains_key(&mark) {
                tally.failed_and_landed += 1;
            } else {
                tally.failed_and_lost += 1;
                continue;
            }
            for change in entries::changes(&request[1..]) {
                match change.unwrap() {
                    Change::Put { name, value } => {
                        drop(self.entries.insert(name.into(), value.into()))
                    }
                    Change::Delete { name } => drop(self.entries.remove(name)),
                    Change::DeletePrefix { prefix } => {
                        self.entries.retain(|it, _| !it.starts_with(prefix))
                    }
                }
            }
        }
        assert!(*found == self.entries, "key {} is not as its history says", self.key.key);
    }
}

fn random_transaction(random: &mut Rng, step: usize) -> Transaction {
    let mark = format!("mark{step}").into_bytes();
    let (name, value) = ([b'v', random.u8(..3)], vec![random.u8(..); random.usize(..1500)]);
    let change = match random.u8(..8) {
        0 => Change::DeletePrefix { prefix: b"v" },
        1 => Change::Delete { name: &name },
        _ => Change::Put { name: &name, value: &value },
    };
    let request = write_request(false, &[change, Change::Put { name: &mark, value: b"" }]);
    Transaction { mark, request, is_acknowledged: false }
}

/// Some faults come in bursts, which outlast a host's retries.
fn make_faulty(link: &Link, seed: u64) {
    let state = Mutex::new((Rng::with_seed(seed), Fate::Delivered, 0));
    link.choose(move |_| {
        let (random, fate, left) = &mut *state.lock().unwrap();
        if *left == 0 {
            let faults =
                [Fate::Lost, Fate::Unanswered, Fate::Delayed, Fate::Repeated, Fate::Echoed];
            *fate = faults.get(random.usize(..20)).copied().unwrap_or(Fate::Delivered);
            *left = if *fate != Fate::Delivered && random.u8(..5) == 0 { 6 } else { 1 };
        }
        *left -= 1;
        *fate
    });
}

struct Model {
    random: Rng,
    store: Link,
    hosts: Vec<Host>,
    /// By partition: its keys, its true owner, and the epoch that each host believes it has.
    keys: [Vec<ModelKey>; 2],
    owners: [usize; 2],
    beliefs: [[Option<u64>; HOSTS]; 2],
}

impl Model {
    fn give(&mut self, index: usize, host: usize, epoch: u64) {
        (self.owners[index], self.beliefs[index][host]) = (host, Some(epoch));
        self.hosts[host].store().own(PARTITIONS[index], epoch);
    }

    /// Sends a transaction for each of the partition's keys at once.
    fn write(&mut self, index: usize, host: usize, step: usize) {
        let (host, keys) = (&mut self.hosts[host], &mut self.keys[index]);
        for (instance, model) in (0..).zip(keys.iter_mut()) {
            let transaction = random_transaction(&mut self.random, step);
            host.start(instance, &model.key);
            host.send(instance, &model.key, CALL_WRITE, &transaction.request);
            model.since_then.push(transaction);
        }
        for _ in 0..keys.len() {
            let (instance, answer) = host.receive();
            let model = &mut keys[instance as usize];
            model.since_then.last_mut().unwrap().is_acknowledged = answer.is_ok();
            host.end(instance, &model.key);
        }
    }

    /// Returns whether every key could be read.
    fn read(&mut self, index: usize, tally: &mut Tally) -> bool {
        let host = &mut self.hosts[self.owners[index]];
        self.keys[index]
            .iter_mut()
            .all(|model| host.read(&model.key).map(|found| model.check(&found, tally)).is_ok())
    }

    fn step(&mut self, step: usize, tally: &mut Tally) {
        let (index, host) = (self.random.usize(..2), self.random.usize(..HOSTS));
        let partition = PARTITIONS[index];
        match self.random.u8(..100) {
            0..40 => self.write(index, self.owners[index], step),
            40..55 if self.beliefs[index][host].is_some() => self.write(index, host, step),
            55..63 => self.give(index, host, step as u64 + 2),
            63..67 if host != self.owners[index] => {
                self.beliefs[index][host] = None;
                self.hosts[host].store().disown(partition);
            }
            67..71 => drop(self.hosts[host].store().prefetch(partition)),
            71..75 => {
                [Host::reload, Host::restart][self.random.usize(..2)](&mut self.hosts[host]);
                for (partition, beliefs) in PARTITIONS.into_iter().zip(self.beliefs) {
                    beliefs[host].inspect(|&epoch| self.hosts[host].store().own(partition, epoch));
                }
            }
            75..85 => {
                let mut contents = self.store.contents();
                self.random.shuffle(&mut contents.delayed);
                contents.deliver_delayed();
            }
            _ => drop(self.read(index, tally)),
        }
    }
}

fn run(seed: u64, tally: &mut Tally) {
    let store = Link::default();
    let hosts: Vec<_> = (0..HOSTS).map(|_| Host::new(&store, json!({}), None)).collect();
    (0..).zip(&hosts).for_each(|(number, host)| make_faulty(&host.link, seed * 10 + number));
    let new_key = |key| ModelKey { key, entries: Entries::new(), since_then: Vec::new() };
    let keys = PARTITIONS.map(|it| keys_in(it, KeyKind::Name).take(2).map(new_key).collect());
    let random = Rng::with_seed(seed);
    let mut model =
        Model { random, store, hosts, keys, owners: [0; 2], beliefs: Default::default() };
    (0..2).for_each(|index| model.give(index, index, 1));
    (0..STEPS).for_each(|step| model.step(step, tally));

    // A host that has never had a copy reads what the others acknowledged.
    model.hosts[0] = Host::new(&model.store, json!({}), None);
    for index in 0..2 {
        model.give(index, 0, u64::MAX);
        eventually(|| model.read(index, tally));
    }
    tally.deleted_runs += model.store.contents().deleted_runs;
    for host in &model.hosts {
        assert!(!host.logged().contains("damaged"), "{}", host.logged());
    }
}

#[test]
fn no_acknowledged_write_is_lost_among_owners_and_faults() {
    let seeds = std::env::var("EDGECTL_TEST_SEEDS").map_or(4, |it| it.parse().unwrap());
    let mut tally = Tally::default();
    for seed in 0..seeds {
        println!("seed {seed}");
        run(seed, &mut tally);
    }
    println!("{tally:?}");
    let Tally { acknowledged, failed_and_landed, failed_and_lost, deleted_runs } = tally;
    assert!(acknowledged > 100 && failed_and_landed > 0 && failed_and_lost > 0 && deleted_runs > 0);
}
