//! A `Chain` is one version of a chain, loaded and ready to serve. All workers share it, and each
//! has a `Shard` that holds the worker's own instances.
//!
//! A control thread makes a `Chain` from a bundle (`load`). Workers call the methods in this file,
//! which apply the manifest's limits, and those in `sharding`, which divide the chain among the
//! workers. So, apart from `backtrace` and `snapshots`, none of them may allocate or block.

mod load;
mod sharding;

pub(crate) use load::auto_isolation;
pub use load::{Options, check_fits_sockets};

use crate::bundle::lines::Lines;
use crate::bundle::manifest::{Group, Listen, Manifest, Sharing};
use crate::keys::{KeySpace, Sessions};
use crate::services::call::Buffers;
use crate::services::{Services, signer};
use crate::storage::{self, OpenStore, Store};
use crate::telemetry::counters::Counters;
use crate::telemetry::log_queue::LogSource;
use crate::telemetry::recent_responses::RecentResponses;
use crate::tenancy::tenant::Tenant;
use mma::abi::REPLY;
use pool::{Crash, Isolation, NamedSnapshot, Template};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use switch::{Arrival, Backend, Dropped, Flow, FlowKey, wire};

/// How long an idle flow is kept, in a chain that has no `idle_timeout`.
const DEFAULT_FLOW_TIMEOUT_NS: u64 = 30_000_000_000;

pub struct Chain {
    /// Identifies the chain. All its versions have the same number, and no other chain has it.
    pub number: u32,
    /// The digest of the bundle, which identifies the version.
    pub digest: String,
    pub manifest: Manifest,
    pub tenant: Arc<Tenant>,
    /// The isolation in use, with `auto` resolved.
    pub isolation: Isolation,
    /// Whether a debugger may hold the chain's instances, for any length of time.
    pub(crate) is_debuggable: bool,
    /// For each group, the snapshot from which its sandboxes are made.
    pub templates: Arc<[Template]>,
    /// In the order of `manifest.backends`.
    pub backends: Vec<Arc<Backend>>,
    /// Whether other chains can call this one: its first stage that runs takes a stream.
    pub(crate) takes_calls: bool,
    /// For a `per-key` chain, what mints and verifies its cookies.
    pub(crate) sessions: Option<Sessions>,
    /// For a `per-key` chain in a host pool, which host owns each of its keys.
    pub(crate) key_space: Option<Arc<KeySpace>>,
    /// For a `per-key` chain, its keys' data and its session secret, unless the host has no stores.
    pub(crate) store: Option<OpenStore>,
    /// What the chain's groups can reach by host calls.
    pub(crate) services: Services,
    /// For each group, the table from code addresses to source lines, for backtraces.
    lines: Vec<Lines>,
    /// The bytes that one instance's sandboxes take, besides the pages that their guests use.
    pub(crate) overhead: usize,
    /// The bytes that one spare instance takes in a warm pool.
    pub(crate) spare_size: usize,
    /// The bytes of the chain's code, constants and source lines, which all instances share.
    pub(crate) image_size: usize,
    /// The number of instances, on all workers together.
    pub(crate) instance_count: AtomicUsize,
    /// Indexed by worker.
    pub(crate) counters: Vec<Counters>,
    pub(crate) recent_responses: RecentResponses,
    /// The revision that this version is deployed as, for the access log, or 0 if it has none.
    pub(crate) revision: Arc<AtomicU64>,
}

/// The bytes that one instance's sandboxes take, besides the pages that the host sees their guests
/// use. The host cannot see into a microVM, so a microVM's overhead includes its whole heap.
pub fn overhead(manifest: &Manifest, isolation: Isolation) -> usize {
    let of_sandbox = |group: &Group| {
        let heap = if isolation.is_micro_vm() { group.memory as usize } else { 0 };
        isolation.overhead() + heap
    };
    manifest.groups.iter().map(of_sandbox).sum()
}

impl Chain {
    /// Whether one instance serves all clients.
    pub(crate) fn is_shared(&self) -> bool {
        self.manifest.instance == Sharing::Shared
    }

    /// The store, if the chain's guests can use one.
    pub(crate) fn storage(&self) -> Option<&Arc<Store>> {
        self.manifest.storage.and(self.store.as_ref()).map(|open| &open.store)
    }

    /// What each worker needs for the host calls that other threads answer, the smallest first.
    pub(crate) fn call_buffers(&self) -> &'static [Buffers] {
        if self.storage().is_some() {
            &storage::BUFFERS // each holds a signature too
        } else if self.services.needs_signer() {
            &signer::BUFFERS
        } else {
            &[]
        }
    }

    /// The bytes that each worker takes for those calls.
    pub(crate) fn calls_size(&self) -> usize {
        let buffers: usize = self.call_buffers().iter().map(Buffers::memory).sum();
        buffers + self.storage().map_or(0, |_| storage::PORT_SIZE)
    }

    /// Whether no instance holds a TLS private key. `None` if the chain has no `tls` stage.
    pub(crate) fn is_keyless(&self) -> Option<bool> {
        let tls_stages = self.manifest.stages().filter(|stage| stage.is_built_in("tls")).count();
        let keeps_keys = self.services.tls.as_ref().is_some_and(|tls| !tls.service.has_shared_key);
        (tls_stages > 0).then_some(tls_stages == 1 && keeps_keys)
    }

    /// Whether the last group is a program, under `process` or `kvm`.
    pub(crate) fn has_linux_layer(&self) -> bool {
        let is_program = |group: &Group| group.program.is_some();
        !self.isolation.is_micro_vm() && self.manifest.groups.last().is_some_and(is_program)
    }

    /// Whether an idle instance can be parked: saved as a diff from its snapshots, with no
    /// sandboxes.
    pub(crate) fn can_park(&self) -> bool {
        !self.is_shared() && !self.isolation.is_micro_vm()
    }

    /// The most instances, on all workers together. Without parking each instance keeps its
    /// sandboxes, so `pool.max` limits instances too.
    pub(crate) fn max_instances(&self) -> usize {
        if self.is_shared() {
            1
        } else if self.can_park() {
            self.manifest.max_clients
        } else {
            self.manifest.max_clients.min(self.manifest.pool.max)
        }
    }

    /// The bytes of the groups' snapshots. A microVM's snapshot counts as none, because it is a
    /// file, which the kernel keeps in memory only while there is room.
    pub(crate) fn snapshots_size(&self) -> usize {
        if self.isolation.is_micro_vm() {
            return 0;
        }
        self.templates.iter().map(Template::snapshot_size).sum()
    }

    /// How many spare instances to keep ready, on all workers together: `pool.warm`, but no more
    /// than the chain or its tenant may have, and no more than fit in half of the tenant's memory.
    pub(crate) fn warm_target(&self) -> usize {
        let quota = &self.tenant.quota;
        let mut warm = self.manifest.pool.warm.min(self.max_instances());
        if let Some(instances) = quota.instances {
            warm = warm.min(instances);
        }
        if let Some(memory) = quota.memory {
            warm = warm.min(memory / 2 / self.spare_size);
        }
        warm
    }

    /// The bytes that the warm pools of all workers take when they are full.
    pub(crate) fn warm_pools_size(&self) -> usize {
        self.spare_size * self.warm_target()
    }

    /// Whether this version listens on the protocol and port of an arrival (a received packet,
    /// datagram or connection), and in packet mode on its address.
    pub(crate) fn listens_for(&self, Arrival { key, route, .. }: &Arrival) -> bool {
        let listen = match key.protocol as u8 {
            wire::UDP => Listen::Udp { port: key.service_port },
            wire::TCP => Listen::Tcp { port: key.service_port },
            _ => Listen::Icmp,
        };
        self.manifest.listen.contains(&listen)
            && (!route.has_packets() || self.manifest.addresses.contains(&key.service_address()))
    }

    /// Whether the connection with this flow comes from one of the chain's load balancers.
    pub(crate) fn trusts_header_from(&self, flow: &FlowKey) -> bool {
        let settings = self.manifest.proxy_protocol.as_ref();
        settings.is_some_and(|settings| settings.trusts(flow.client_address()))
    }

    /// Whether the host may answer a SYN for this chain with a SYN cookie. That needs the built-in
    /// `tcp` stage, which can take up a connection whose handshake the host has done.
    pub(crate) fn accepts_syn_cookies(&self) -> bool {
        self.manifest.stages().any(|stage| stage.socket.as_deref() == Some("tcp"))
    }

    /// How long the flow may be idle before it is closed.
    pub(crate) fn flow_timeout_ns(&self, flow: &Flow) -> u64 {
        if flow.is_connection() {
            self.manifest.connection_timeout_ns
        } else {
            self.manifest.idle_timeout_ns.unwrap_or(DEFAULT_FLOW_TIMEOUT_NS)
        }
    }

    /// Whether the chain may need TCP sockets of the host's, for clients or for backends.
    pub(crate) fn has_streams(&self) -> bool {
        !self.backends.is_empty()
            || self.takes_calls
            || self.manifest.listen.iter().any(|listen| matches!(listen, Listen::Tcp { .. }))
    }

    /// How many groups, counted from the first, the host itself tells when a flow opens or closes.
    ///
    /// A middlebox's groups do not pass those events on, because a packet from the uplink reaches
    /// the last group first. So the host tells all groups of a middlebox. In a service, the host
    /// tells the service's own first group, and any groups that the operator put before that, since
    /// those come from a middlebox.
    pub(crate) fn groups_told_of_flows(&self) -> usize {
        let groups = &self.manifest.groups;
        if self.manifest.is_middlebox() {
            return groups.len();
        }
        groups.iter().take_while(|group| group.is_required).count() + 1
    }

    /// Counts a new instance for this arrival until `release`. Fails if that would exceed one of
    /// the chain's limits or of the tenant's quotas. `is_new_session` says that the arrival is a call
    /// for a client without a cookie.
    pub(crate) fn admit(
        &self,
        arrival: &Arrival,
        is_new_session: bool,
        now_ns: u64,
    ) -> Result<(), Dropped> {
        // A shared chain has one instance, but its successor may start while that one is finishing.
        let mut limit = if self.is_shared() { 2 } else { self.max_instances() };
        // The uplink may send to an address at which there is no client. Such traffic, unless it is
        // for a subscriber, must leave a quarter of the instances to the rest. So must new sessions.
        let is_unsolicited = arrival.direction == REPLY && arrival.client.subscriber == 0;
        if is_unsolicited || is_new_session {
            limit -= limit / 4;
        }

        let increment = |live| (live < limit).then_some(live + 1);
        if self.instance_count.fetch_update(Relaxed, Relaxed, increment).is_err() {
            let is_limited_by_clients = self.max_instances() == self.manifest.max_clients;
            return Err(if is_limited_by_clients { Dropped::MaxClients } else { Dropped::PoolMax });
        }
        let admitted = self.tenant.admit(arrival.key.client_address(), self.spare_size, now_ns);
        if admitted.is_err() {
            self.instance_count.fetch_sub(1, Relaxed);
        }
        admitted
    }

    /// Whether an instance from another host, whose diff has this size, is within every limit.
    /// `others` is how many the chain's other serving versions have.
    pub(crate) fn has_room_for_moved(&self, size: usize, others: usize) -> bool {
        self.instance_count.load(Relaxed) + others < self.max_instances()
            && self.tenant.has_room_for_instance(size)
    }

    /// Counts an instance from another daemon until `release`, whatever the limits.
    pub(crate) fn count_imported(&self) {
        self.instance_count.fetch_add(1, Relaxed);
        self.tenant.count_instance();
    }

    /// Stops counting an instance that `admit` counted.
    pub(crate) fn release(&self) {
        self.instance_count.fetch_sub(1, Relaxed);
        self.tenant.release();
    }
}

impl Chain {
    /// The snapshot of each group, or none for microVMs. This may run the inits again.
    pub(crate) fn snapshots(&self) -> anyhow::Result<Vec<NamedSnapshot>> {
        let snapshots = self.templates.iter().map(Template::named_snapshot);
        Ok(snapshots.filter_map(Result::transpose).collect::<Result<_, _>>()?)
    }
}

impl LogSource for Chain {
    fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    fn backtrace(&self, group: usize, crash: &Crash) -> Vec<String> {
        self.lines[group].backtrace(&crash.frames)
    }
}
