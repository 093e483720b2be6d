//! The messages and bytes that stages report for each flow, kept after their instances have ended.
//!
//! A worker calls only `push`, by way of `LogQueue`, and that neither allocates nor blocks. The
//! `log` thread adds the queued samples to the tables, which the control socket lists.

use crate::bundle::manifest::Manifest;
use crate::process::hold::Hold;
use crossbeam_queue::ArrayQueue;
use mma::abi::{self, Count, Peer};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};

const QUEUE_CAPACITY: usize = 16_384;
/// The most flows in one group's table. A full table drops its least recently updated quarter.
const MAX_FLOWS_PER_GROUP: usize = 65_536;
/// The most flows that `list` returns.
const MAX_LISTED: usize = 2 * MAX_FLOWS_PER_GROUP;

/// One report from a stage. The host fills in `chain` and `group`; the rest comes from the guest,
/// and may be false.
pub(crate) struct FlowSample {
    /// Identifies the chain across its versions.
    pub chain: u32,
    pub group: usize,
    pub stage: u32,
    /// `abi::FORWARD` or `abi::REPLY`.
    pub direction: u8,
    /// The flow, and the messages and bytes to add to its totals.
    pub count: Count,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct GroupId {
    chain: u32,
    group: usize,
}

/// Each stage's reports of a flow are kept apart.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct FlowId {
    stage: u32,
    peer: Peer,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Traffic {
    messages: u64,
    bytes: u64,
}

impl Traffic {
    fn add(&mut self, other: Self) {
        self.messages = self.messages.saturating_add(other.messages);
        self.bytes = self.bytes.saturating_add(other.bytes);
    }
}

#[derive(Clone, Copy, Default)]
struct FlowTotals {
    /// From the client.
    up: Traffic,
    /// To the client.
    down: Traffic,
    /// The value of `Table::updates` after this flow's latest sample.
    last_update: u64,
}

/// One group's flows.
#[derive(Default)]
struct Table {
    flows: HashMap<FlowId, FlowTotals>,
    /// The number of samples so far, which serves as a clock.
    updates: u64,
}

impl Table {
    fn add(&mut self, FlowSample { stage, direction, count, .. }: FlowSample) {
        let flow = self.update(FlowId { stage, peer: count.peer });
        let traffic = if direction == abi::REPLY { &mut flow.down } else { &mut flow.up };
        traffic.add(Traffic { messages: count.messages, bytes: count.bytes });
    }

    /// Makes a flow the most recently updated, and returns its totals.
    fn update(&mut self, id: FlowId) -> &mut FlowTotals {
        if self.flows.len() >= MAX_FLOWS_PER_GROUP {
            self.drop_oldest_quarter();
        }
        self.updates += 1;
        let flow = self.flows.entry(id).or_default();
        flow.last_update = self.updates;
        flow
    }

    fn drop_oldest_quarter(&mut self) {
        let mut times: Vec<_> = self.flows.values().map(|flow| flow.last_update).collect();
        let (_, &mut cutoff, _) = times.select_nth_unstable(MAX_FLOWS_PER_GROUP / 4);
        self.flows.retain(|_, flow| flow.last_update > cutoff);
    }
}

/// A flow, copied out of its table to be listed.
struct Row {
    group: GroupId,
    flow: FlowId,
    totals: FlowTotals,
}

impl Row {
    fn bytes(&self) -> u64 {
        self.totals.up.bytes.saturating_add(self.totals.down.bytes)
    }

    /// Returns `None` if this version of the chain has no such group.
    fn to_json(&self, manifest: &Manifest) -> Option<Value> {
        let FlowId { stage, peer } = self.flow;
        let FlowTotals { up, down, .. } = self.totals;
        let address = |bytes: [u8; 16]| match peer.ip_version {
            4 => IpAddr::from([bytes[0], bytes[1], bytes[2], bytes[3]]),
            _ => IpAddr::from(bytes),
        };
        let group = manifest.groups.get(self.group.group)?;
        Some(json!({
            "tenant": manifest.tenant,
            "chain": manifest.name,
            "group": group.name,
            "stage": group.stage_name(stage),
            "protocol": peer.protocol,
            "client": address(peer.address),
            "client_port": peer.port,
            "remote": address(peer.local_address),
            "remote_port": peer.local_port,
            "packets_up": up.messages,
            "bytes_up": up.bytes,
            "packets_down": down.messages,
            "bytes_down": down.bytes,
        }))
    }
}

/// A flow as a daemon hands it to its successor.
#[derive(Serialize, Deserialize)]
pub(crate) struct SavedFlow {
    pub chain: u32,
    group: usize,
    stage: u32,
    #[serde(with = "hex")]
    peer: Vec<u8>,
    up: Traffic,
    down: Traffic,
}

/// Lists each group's flows, the least recently updated first.
fn save_tables(tables: &HashMap<GroupId, Table>) -> Vec<SavedFlow> {
    let mut saved = Vec::new();
    for (&GroupId { chain, group }, table) in tables {
        let mut flows: Vec<_> = table.flows.iter().collect();
        flows.sort_unstable_by_key(|(_, totals)| totals.last_update);
        for (&FlowId { stage, peer }, &FlowTotals { up, down, .. }) in flows {
            let peer = bytemuck::bytes_of(&peer).to_vec();
            saved.push(SavedFlow { chain, group, stage, peer, up, down });
        }
    }
    saved
}

fn add_saved(tables: &mut HashMap<GroupId, Table>, flows: Vec<SavedFlow>) {
    for SavedFlow { chain, group, stage, peer, up, down } in flows {
        let Ok(peer) = bytemuck::try_pod_read_unaligned(&peer) else { continue };
        let flow =
            tables.entry(GroupId { chain, group }).or_default().update(FlowId { stage, peer });
        flow.up.add(up);
        flow.down.add(down);
    }
}

pub(crate) struct FlowStatistics {
    /// Placed while an older daemon's flows have yet to come.
    pub incomplete: Hold,
    queue: ArrayQueue<FlowSample>,
    tables: Mutex<HashMap<GroupId, Table>>,
}

impl Default for FlowStatistics {
    fn default() -> Self {
        Self {
            incomplete: Hold::new(),
            queue: ArrayQueue::new(QUEUE_CAPACITY),
            tables: Mutex::default(),
        }
    }
}

impl FlowStatistics {
    /// Queues a sample. Returns false if the queue is full.
    pub(super) fn push(&self, sample: FlowSample) -> bool {
        self.queue.push(sample).is_ok()
    }

    /// Locks the tables, and adds the queued samples to them. It takes at most one queue's worth,
    /// so that workers that keep pushing cannot hold the caller here.
    fn lock_and_drain(&self) -> MutexGuard<'_, HashMap<GroupId, Table>> {
        let mut tables = self.tables.lock().unwrap_or_else(PoisonError::into_inner);
        for _ in 0..QUEUE_CAPACITY {
            let Some(sample) = self.queue.pop() else { break };
            let group = GroupId { chain: sample.chain, group: sample.group };
            tables.entry(group).or_default().add(sample);
        }
        tables
    }

    /// Adds the queued samples to the tables.
    pub(super) fn drain(&self) {
        drop(self.lock_and_drain());
    }

    pub(crate) fn save(&self) -> Vec<SavedFlow> {
        save_tables(&self.lock_and_drain())
    }

    /// Adds an older daemon's flows, which count as less recent than those here.
    pub(crate) fn inherit(&self, flows: Vec<SavedFlow>) {
        let mut merged = HashMap::new();
        add_saved(&mut merged, flows);
        let mut tables = self.lock_and_drain();
        add_saved(&mut merged, save_tables(&tables));
        *tables = merged;
        self.incomplete.lift();
    }

    /// Drops the flows of the chain with this number.
    pub(crate) fn forget(&self, chain: u32) {
        self.lock_and_drain().retain(|group, _| group.chain != chain);
    }

    /// Lists the flows of these chains, which are given by number, in no particular order. Past
    /// `MAX_LISTED`, the flows with the fewest bytes are left out.
    pub(crate) fn list(&self, chains: &HashMap<u32, &Manifest>) -> Value {
        self.incomplete.await_lifted();
        let mut rows = Vec::new();
        for (&group, table) in self.lock_and_drain().iter() {
            if chains.contains_key(&group.chain) {
                rows.extend(table.flows.iter().map(|(&flow, &totals)| Row { group, flow, totals }));
            }
        }
        if rows.len() > MAX_LISTED {
            rows.select_nth_unstable_by_key(MAX_LISTED, |row| Reverse(row.bytes()));
            rows.truncate(MAX_LISTED);
        }
        rows.iter().filter_map(|row| row.to_json(chains.get(&row.group.chain)?)).collect()
    }
}
