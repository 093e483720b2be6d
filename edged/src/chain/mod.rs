//! A chain that is ready to serve, and how its clients and its limits fall to the workers.

mod load;

pub(crate) use load::auto_isolation;
pub use load::{Options, check_fits_sockets};

use crate::bundle::lines::Lines;
use crate::bundle::manifest::{Group, Listen, Manifest, Sharing};
use crate::ledger::Ledger;
use crate::telemetry::counters::Counters;
use crate::tenancy::tenant::{Quota, Tenant};
use ahash::RandomState;
use mma::abi::REPLY;
use pool::{Crash, Isolation, Template};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use switch::{Arrival, Backend, Dropped, Flow, wire};

/// How long a flow outlasts its traffic in an instance that never ends.
const FLOW_TIMEOUT_NS: u64 = 30_000_000_000;

pub struct Chain {
    /// The same for all of its versions, and never another chain's.
    pub number: u32,
    pub digest: String,
    pub manifest: Manifest,
    pub tenant: Arc<Tenant>,
    pub isolation: Isolation,
    pub templates: Arc<[Template]>,
    pub backends: Vec<Arc<Backend>>,
    /// With the one group that may use it.
    pub(crate) ledger: Option<(usize, Ledger)>,
    lines: Vec<Lines>,
    /// The memory of a spare instance.
    pub(crate) spare_size: usize,
    /// The memory of its code, constants and source lines, which all instances share.
    pub(crate) image_size: usize,
    /// Instances on all workers.
    pub(crate) live: AtomicUsize,
    /// One for each worker.
    pub(crate) counters: Vec<Counters>,
}

/// What an instance's sandboxes take, besides the memory that the host sees their guests use.
/// It cannot see into a microVM, so that counts with all of its heap.
pub fn overhead(manifest: &Manifest, isolation: Isolation) -> usize {
    let each = |group: &Group| match isolation {
        Isolation::Process => 64 << 10,
        Isolation::Kvm => 640 << 10,
        _ => (2 << 20) + group.memory as usize,
    };
    manifest.groups.iter().map(each).sum()
}

impl Chain {
    pub(crate) fn backtrace(&self, group: usize, crash: &Crash) -> Vec<String> {
        self.lines[group].backtrace(&crash.frames)
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.manifest.instance == Sharing::Shared
    }

    pub(crate) fn parks(&self) -> bool {
        !self.is_shared() && !self.isolation.is_micro_vm()
    }

    pub(crate) fn max_instances(&self) -> usize {
        match self.manifest.max_clients {
            _ if self.is_shared() => 1,
            clients if self.parks() => clients,
            clients => clients.min(self.manifest.pool.max),
        }
    }

    /// How many workers serve it. Each needs a sandbox of its own.
    pub(crate) fn spread(&self) -> usize {
        if self.is_shared() { 1 } else { self.counters.len().min(self.manifest.pool.max) }
    }

    /// A worker's place among those. They begin with a different worker for each chain.
    pub(crate) fn place(&self, worker: usize) -> usize {
        let workers = self.counters.len();
        (worker + workers - self.number as usize % workers) % workers
    }

    /// The worker that has the client's instance, in every version with the same `spread`.
    pub(crate) fn owner(&self, arrival: &Arrival, receiver: usize, hasher: &RandomState) -> usize {
        let (workers, spread) = (self.counters.len(), self.spread());
        let is_own = arrival.role == Arrival::ACCEPTED && arrival.client.is_flow();
        if workers == 1 || is_own && spread == workers {
            return receiver;
        }
        (self.number as usize + hasher.hash_one((self.number, arrival.client)) as usize % spread)
            % workers
    }

    pub(crate) fn listens_for(&self, Arrival { key, route, .. }: &Arrival) -> bool {
        let listen = match key.protocol as u8 {
            wire::UDP => Listen::Udp { port: key.service_port },
            wire::TCP => Listen::Tcp { port: key.service_port },
            _ => Listen::Icmp,
        };
        self.manifest.listen.contains(&listen)
            && (!route.has_packets() || self.manifest.addresses.contains(&key.service_address()))
    }

    /// How much of `total` falls to the worker that is at this place among them.
    pub(crate) fn part_of(&self, total: usize, place: usize) -> usize {
        let spread = self.spread();
        if place < spread { total / spread + usize::from(place < total % spread) } else { 0 }
    }

    /// The most instances that such a worker has in sandboxes.
    pub(crate) fn max_in_sandboxes(&self, place: usize) -> usize {
        let own =
            if self.parks() { self.part_of(self.manifest.pool.max, place) } else { usize::MAX };
        own.min(self.max_instances())
    }

    pub(crate) fn overhead(&self) -> usize {
        overhead(&self.manifest, self.isolation)
    }

    /// A microVM's are files, which the kernel keeps in memory only while there is room.
    pub(crate) fn snapshots_size(&self) -> usize {
        let templates = self.templates.iter().filter(|_| !self.isolation.is_micro_vm());
        templates.map(Template::snapshot_size).sum()
    }

    /// `pool.warm`, as far as the tenant could use them.
    pub(crate) fn warm(&self) -> usize {
        let Quota { instances, memory, .. } = self.tenant.quota;
        let limits = [instances, memory.map(|memory| memory / 2 / self.spare_size)];
        limits
            .into_iter()
            .flatten()
            .fold(self.manifest.pool.warm.min(self.max_instances()), usize::min)
    }

    /// Whether the built-in `tcp` stage does its TCP, which goes on from a SYN cookie.
    pub(crate) fn takes_cookies(&self) -> bool {
        self.manifest.stages().any(|stage| stage.socket.as_deref() == Some("tcp"))
    }

    pub(crate) fn flow_timeout_ns(&self, flow: &Flow) -> u64 {
        let other = self.manifest.idle_timeout_ns.unwrap_or(FLOW_TIMEOUT_NS);
        if flow.is_lasting() { self.manifest.connection_timeout_ns } else { other }
    }

    pub(crate) fn has_streams(&self) -> bool {
        !self.backends.is_empty()
            || self.manifest.listen.iter().any(|listen| matches!(listen, Listen::Tcp { .. }))
    }

    /// How many groups, from the first, the host tells when a flow opens or closes. A middlebox's
    /// do not pass that on, because a packet from the uplink would get to the last of them first.
    pub(crate) fn entrances(&self) -> usize {
        let groups = &self.manifest.groups;
        let required = groups.iter().take_while(|group| group.is_required).count();
        if self.manifest.is_middlebox() { groups.len() } else { required + 1 }
    }

    /// Counts one more instance, unless that would pass a limit. One for an address that the uplink
    /// sent to, and which may well have no client, leaves a quarter for the rest.
    pub(crate) fn admit(&self, arrival: &Arrival, now_ns: u64) -> Result<(), Dropped> {
        // A shared instance has one key, so a second exists only while the first is finishing.
        let limit = if self.is_shared() { 2 } else { self.max_instances() };
        let is_uninvited = arrival.direction == REPLY && arrival.client.subscriber == 0;
        let limit = if is_uninvited { limit - limit / 4 } else { limit };
        let counted =
            self.live.fetch_update(Relaxed, Relaxed, |live| (live < limit).then_some(live + 1));
        counted.map_err(|_| match self.max_instances() == self.manifest.max_clients {
            true => Dropped::MaxClients,
            false => Dropped::PoolMax,
        })?;
        self.tenant.admit(arrival.key.client_address(), self.spare_size, now_ns).inspect_err(|_| {
            self.live.fetch_sub(1, Relaxed);
        })
    }

    pub(crate) fn release(&self) {
        self.live.fetch_sub(1, Relaxed);
        self.tenant.release();
    }
}

/// `stage` is the guest's own word.
pub(crate) fn stage_name(manifest: &Manifest, group: usize, stage: u32) -> &str {
    let group = &manifest.groups[group];
    group.stages.get(stage as usize).map_or(&group.name, |stage| &stage.name)
}
