//! What stages have counted for each flow, kept after their instances have ended.

use crate::chain::{Chain, stage_name};
use crossbeam_queue::ArrayQueue;
use mma::abi::{Count, Peer};
use serde_json::{Value, json};
use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

const QUEUED: usize = 16_384;
/// For each group of each chain. Past it, the quarter that changed least lately goes.
const KEPT: usize = 65_536;
const LISTED: usize = 2 * KEPT;

/// Apart from the chain and the group, this is the guest's own word.
pub(crate) struct FlowSample {
    pub chain: u32,
    pub group: usize,
    pub stage: u32,
    pub direction: u8,
    pub count: Count,
}

#[derive(Default)]
struct Sums {
    /// Messages and bytes, each way.
    sums: [[u64; 2]; 2],
    changed: u64,
}

#[derive(Default)]
struct Table {
    flows: HashMap<(u32, Peer), Sums>,
    changes: u64,
}

pub(crate) struct FlowStatistics {
    pub queue: ArrayQueue<FlowSample>,
    tables: Mutex<HashMap<(u32, usize), Table>>,
}

impl Default for FlowStatistics {
    fn default() -> Self {
        Self { queue: ArrayQueue::new(QUEUED), tables: Mutex::default() }
    }
}

impl Table {
    fn add(&mut self, FlowSample { stage, direction, count, .. }: FlowSample) {
        if self.flows.len() >= KEPT {
            let mut times: Vec<_> = self.flows.values().map(|it| it.changed).collect();
            let cut = *times.select_nth_unstable(KEPT / 4).1;
            self.flows.retain(|_, it| it.changed > cut);
        }
        self.changes += 1;
        let flow = self.flows.entry((stage, count.peer)).or_default();
        let [messages, bytes] = &mut flow.sums[usize::from(direction)];
        (*messages, *bytes) =
            (messages.saturating_add(count.messages), bytes.saturating_add(count.bytes));
        flow.changed = self.changes;
    }
}

impl FlowStatistics {
    fn added_up(&self) -> MutexGuard<'_, HashMap<(u32, usize), Table>> {
        let mut tables = self.tables.lock().unwrap_or_else(PoisonError::into_inner);
        for tally in std::iter::from_fn(|| self.queue.pop()).take(QUEUED) {
            tables.entry((tally.chain, tally.group)).or_default().add(tally);
        }
        tables
    }

    pub(crate) fn add_up(&self) {
        drop(self.added_up());
    }

    pub(crate) fn forget(&self, chain: u32) {
        self.added_up().retain(|&(number, _), _| number != chain);
    }

    /// The largest flows of these chains.
    pub(crate) fn list<'a>(&self, chains: impl Iterator<Item = &'a Arc<Chain>>) -> Value {
        let chains: HashMap<_, _> = chains.map(|chain| (chain.number, chain)).collect();
        let mut all = Vec::new();
        for (&place, table) in self.added_up().iter().filter(|(it, _)| chains.contains_key(&it.0)) {
            all.extend(table.flows.iter().map(|(&key, it)| (place, key, it.sums)));
        }
        if all.len() > LISTED {
            all.select_nth_unstable_by_key(LISTED, |(.., [up, down])| {
                Reverse(up[1].saturating_add(down[1]))
            });
            all.truncate(LISTED);
        }
        let rows = all.into_iter().filter_map(|((chain, group), (stage, peer), [up, down])| {
            let manifest = &chains.get(&chain)?.manifest;
            let address = |bytes: [u8; 16]| match peer.ip_version {
                4 => IpAddr::from([bytes[0], bytes[1], bytes[2], bytes[3]]),
                _ => IpAddr::from(bytes),
            };
            Some(json!({
                "tenant": manifest.tenant, "chain": manifest.name,
                "group": manifest.groups.get(group)?.name, "stage": stage_name(manifest, group, stage),
                "protocol": peer.protocol,
                "client": address(peer.address), "client_port": peer.port,
                "remote": address(peer.local_address), "remote_port": peer.local_port,
                "packets_up": up[0], "bytes_up": up[1], "packets_down": down[0], "bytes_down": down[1],
            }))
        });
        rows.collect()
    }
}
