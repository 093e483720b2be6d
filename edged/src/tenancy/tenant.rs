//! Each tenant's use of its quota, on all workers together, and the host's list of tenants.
//!
//! Workers call `Tenant`'s methods, so those neither allocate nor block: all that they change is
//! atomic. Only control threads use `Tenants`.

use crate::bundle::manifest::Manifest;
use crate::tenancy::budget::{Budget, Pressure, Usage};
use crate::tenancy::machine_memory;
use crate::tenancy::quota::{Quota, Quotas};
use crate::tenancy::rate::RateLimit;
use ahash::RandomState;
use anyhow::{Result, ensure};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use switch::stream::Account;
use switch::{Dropped, source_of};

/// The number of rate limits for `new_clients_per_source`. A keyed hash of a source's address
/// chooses its limit, so sources whose hashes collide share a rate.
const SOURCE_BUCKETS: usize = 16_384;
/// The most tenants that one host takes. A tenant is never removed.
pub(crate) const MAX_TENANTS: usize = 4096;

/// Totals over all tenants.
#[derive(Default)]
struct HostCounts {
    tenants: AtomicUsize,
    connections: AtomicUsize,
}

pub struct Tenant {
    pub name: String,
    /// The tenant's position in `Tenants::all`, and so in each worker's scheduler.
    pub index: u32,
    pub quota: Quota,
    /// What counts against the quota `storage`. It is 0 until one of the tenant's stores is opened.
    pub stored_bytes: Arc<AtomicU64>,
    /// In a host pool, the part of `stored_bytes` that is not in this host's partitions.
    pub stored_elsewhere: AtomicU64,
    host: Arc<HostCounts>,

    /// All memory is charged to both budgets, and must fit both.
    own_budget: Arc<Budget>,
    host_budget: Arc<Budget>,
    /// The bytes of the tenant's memory that its sockets take.
    socket_memory: AtomicUsize,
    instances: AtomicUsize,
    /// Open TCP connections, from clients and to backends.
    connections: AtomicUsize,

    // A rate limit is `None`, or empty, where the quota sets none.
    packets: Option<RateLimit>,
    new_clients: Option<RateLimit>,
    new_clients_by_source: Vec<RateLimit>,
    source_hasher: RandomState,
    log_lines: Option<RateLimit>,
    crash_reports: Option<RateLimit>,
    ledger_writes: Option<RateLimit>,
}

/// A rate limit whose burst is one second's worth.
fn rate(per_second: u32) -> RateLimit {
    RateLimit::new(per_second.into(), per_second.into())
}

/// Takes a token from the limit, if there is a limit. Returns whether the event may go ahead.
fn allows(limit: Option<&RateLimit>, now_ns: u64) -> bool {
    limit.is_none_or(|limit| limit.allow(now_ns))
}

/// Adds one to the count unless it has reached the limit. Returns whether it did.
fn increment_below(count: &AtomicUsize, limit: Option<usize>) -> bool {
    let limit = limit.unwrap_or(usize::MAX);
    count.fetch_update(Relaxed, Relaxed, |count| (count < limit).then_some(count + 1)).is_ok()
}

// Rates. Each `allows_` method uses up a token when it returns true.
impl Tenant {
    /// Applies the quota `packets`. A packet that has no flow yet may use only the upper half of
    /// the token bucket, so that open flows come first.
    pub(crate) fn allows_packet(&self, has_flow: bool, now_ns: u64) -> bool {
        match &self.packets {
            None => true,
            Some(limit) if has_flow => limit.allow(now_ns),
            Some(limit) => limit.allow_if_spare(now_ns),
        }
    }

    /// Applies the quota `log_lines` to a line that a stage logs.
    pub(crate) fn allows_log_line(&self, now_ns: u64) -> bool {
        allows(self.log_lines.as_ref(), now_ns)
    }

    /// Applies the quota `log_lines` to a crash report. Reports have a token bucket of their own,
    /// so that a stage that logs a lot cannot hide a crash.
    pub(crate) fn allows_crash_report(&self, now_ns: u64) -> bool {
        allows(self.crash_reports.as_ref(), now_ns)
    }

    /// Applies the quota `ledger_writes`. The ledgers' writer thread calls this.
    pub(crate) fn allows_ledger_write(&self, now_ns: u64) -> bool {
        allows(self.ledger_writes.as_ref(), now_ns)
    }
}

// Instances and connections.
impl Tenant {
    /// The tenant's weight in each worker's scheduler.
    pub(crate) fn cpu_share(&self) -> u32 {
        self.quota.cpu_share.map_or(1, |share| share.get().into())
    }

    /// Counts a new instance of `size` bytes, for the client at `address`, until `release`. Fails
    /// if that would exceed the quota on memory, on new clients or on instances.
    pub(crate) fn admit(&self, address: IpAddr, size: usize, now_ns: u64) -> Result<(), Dropped> {
        if !self.has_room_for(size) {
            return Err(Dropped::Memory);
        }
        let bucket = self.source_hasher.hash_one(source_of(address)) as usize % SOURCE_BUCKETS;
        // The source's limit comes first, so that one source's flood does not use up the tenant's.
        if !allows(self.new_clients_by_source.get(bucket), now_ns)
            || !allows(self.new_clients.as_ref(), now_ns)
        {
            return Err(Dropped::NewClientQuota);
        }
        if !increment_below(&self.instances, self.quota.instances) {
            return Err(Dropped::InstanceQuota);
        }
        Ok(())
    }

    /// Whether the quotas on instances and on memory allow one more instance of `size` bytes.
    pub(crate) fn has_room_for_instance(&self, size: usize) -> bool {
        let limit = self.quota.instances.unwrap_or(usize::MAX);
        self.instances.load(Relaxed) < limit && self.has_room_for(size)
    }

    /// Counts an instance that has come from another daemon, until `release`.
    pub(crate) fn count_instance(&self) {
        self.instances.fetch_add(1, Relaxed);
    }

    /// Stops counting an instance that `admit` counted.
    pub(crate) fn release(&self) {
        self.instances.fetch_sub(1, Relaxed);
    }

    /// Whether the host has other tenants.
    pub(crate) fn has_other_tenants(&self) -> bool {
        self.host.tenants.load(Relaxed) > 1
    }

    /// The open connections of all tenants together.
    pub(crate) fn host_connections(&self) -> usize {
        self.host.connections.load(Relaxed)
    }

    pub(crate) fn connections(&self) -> usize {
        self.connections.load(Relaxed)
    }

    /// Fails if the quota has no room for another connection. Counts nothing.
    pub(crate) fn check_connection(&self) -> Result<(), Dropped> {
        match self.quota.connections {
            Some(limit) if self.connections() >= limit => Err(Dropped::ConnectionQuota),
            _ => Ok(()),
        }
    }

    /// Counts one more connection until `release_connection`, unless that would exceed the quota.
    pub(crate) fn count_connection(&self) -> Result<(), Dropped> {
        if !increment_below(&self.connections, self.quota.connections) {
            return Err(Dropped::ConnectionQuota);
        }
        self.host.connections.fetch_add(1, Relaxed);
        Ok(())
    }

    /// Counts a connection that waits in a backlog or has come from another daemon, until
    /// `release_connection`. It has already passed `check_connection`, so the quota is not checked.
    pub(crate) fn count_waiting_connection(&self) {
        self.connections.fetch_add(1, Relaxed);
        self.host.connections.fetch_add(1, Relaxed);
    }

    /// Whether half or more is used of any limit that a new client draws on.
    pub(crate) fn is_half_full(&self, now_ns: u64) -> bool {
        self.new_clients.as_ref().is_some_and(|limit| limit.is_half_spent(now_ns))
            || self.quota.instances.is_some_and(|limit| self.instances.load(Relaxed) >= limit / 2)
            || self.quota.connections.is_some_and(|limit| self.connections() >= limit / 2)
            || self.own_budget.is_half_used()
            || self.host_budget.is_half_used()
    }
}

// Memory.
impl Tenant {
    /// Replaces a charge of `from` with a charge of `to`, in the tenant's budget and in the host's.
    pub(crate) fn change_usage(&self, from: Usage, to: Usage) {
        self.own_budget.change(from, to);
        self.host_budget.change(from, to);
    }

    /// The pressure on the tenant's memory or on the host's, whichever is higher.
    pub(crate) fn pressure(&self) -> Pressure {
        self.own_budget.pressure().max(self.host_budget.pressure())
    }

    /// Whether both budgets take a new client whose instance needs this many bytes.
    pub(crate) fn has_room_for(&self, newcomer_size: usize) -> bool {
        self.own_budget.has_room_for(newcomer_size) && self.host_budget.has_room_for(newcomer_size)
    }

    /// The bytes that the tenant can take before it reaches its own limit or the host's.
    pub(crate) fn memory_left(&self) -> usize {
        self.own_budget.left().min(self.host_budget.left())
    }

    /// Whether the tenant exceeds its own quota `memory`, whatever the state of the host's.
    pub(crate) fn is_over_own_memory(&self) -> bool {
        self.own_budget.pressure() >= Pressure::Over
    }

    /// The bytes that further spare sandboxes may take.
    pub(crate) fn room_for_spares(&self) -> usize {
        self.own_budget.room_for_spares().min(self.host_budget.room_for_spares())
    }

    pub(crate) fn socket_memory(&self) -> usize {
        self.socket_memory.load(Relaxed)
    }
}

/// Lets the host's TCP sockets charge their buffers to the tenant.
impl Account for Tenant {
    fn id(&self) -> u32 {
        self.index
    }

    fn can_afford(&self, bytes: usize) -> bool {
        self.own_budget.can_afford(bytes) && self.host_budget.can_afford(bytes)
    }

    fn change_memory(&self, from: usize, to: usize) {
        // A decrease wraps around, and so does the addition.
        self.socket_memory.fetch_add(to.wrapping_sub(from), Relaxed);
        self.change_usage(Usage { needed: from, spare: 0 }, Usage { needed: to, spare: 0 });
    }

    fn release_connection(&self) {
        self.connections.fetch_sub(1, Relaxed);
        self.host.connections.fetch_sub(1, Relaxed);
    }
}

/// Every tenant that has had a chain on this host.
pub struct Tenants {
    counts: Arc<HostCounts>,
    quotas: Quotas,
    /// The host's budget, which all tenants share.
    pub(crate) memory: Arc<Budget>,
    /// In the order of registration.
    pub(crate) all: Vec<Arc<Tenant>>,
}

impl Default for Tenants {
    fn default() -> Self {
        Self::new(Quotas::default())
    }
}

impl Tenants {
    pub fn new(quotas: Quotas) -> Self {
        let available = machine_memory::limit();
        let limit = match quotas.memory {
            Some(chosen) => chosen.min(available),
            None => available / 4 * 3,
        };
        let memory = Arc::new(Budget::new(limit));
        Self { counts: Arc::default(), quotas, memory, all: Vec::new() }
    }

    /// Returns the chain's tenant, which is added if it is new. Fails if the chain asks for more
    /// than the tenant's quota allows.
    pub fn register(&mut self, manifest: &Manifest) -> Result<Arc<Tenant>> {
        let quota = self.quotas.of(&manifest.tenant);
        quota.check(manifest)?;
        if let Some(known) = self.all.iter().find(|known| known.name == manifest.tenant) {
            return Ok(known.clone());
        }
        ensure!(self.all.len() < MAX_TENANTS, "a host takes up to {MAX_TENANTS} tenants");
        let new_clients_by_source = match quota.new_clients_per_source {
            Some(per_second) => (0..SOURCE_BUCKETS).map(|_| rate(per_second)).collect(),
            None => Vec::new(),
        };
        let tenant = Arc::new(Tenant {
            name: manifest.tenant.clone(),
            index: self.all.len() as u32,
            quota,
            host: self.counts.clone(),
            own_budget: Arc::new(Budget::new(quota.memory.unwrap_or(usize::MAX))),
            host_budget: self.memory.clone(),
            stored_bytes: Arc::default(),
            stored_elsewhere: AtomicU64::new(0),
            socket_memory: AtomicUsize::new(0),
            instances: AtomicUsize::new(0),
            connections: AtomicUsize::new(0),
            packets: quota.packets.map(rate),
            new_clients: quota.new_clients.map(rate),
            new_clients_by_source,
            source_hasher: RandomState::new(),
            log_lines: quota.log_lines.map(rate),
            crash_reports: quota.log_lines.map(rate),
            ledger_writes: quota.ledger_writes.map(rate),
        });
        self.all.push(tenant.clone());
        self.counts.tenants.store(self.all.len(), Relaxed);
        Ok(tenant)
    }
}
