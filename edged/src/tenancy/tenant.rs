//! The operator's quotas, and each tenant's use of them on all workers together.

use crate::bundle::manifest::Manifest;
use crate::tenancy::budget::{Budget, Pressure, Usage};
use crate::tenancy::machine_memory;
use crate::tenancy::rate::RateLimit;
use ahash::RandomState;
use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use switch::stream::Account;
use switch::{Dropped, source_of};

/// Sources are told apart by a keyed hash, and those that meet in one of these share its rate.
const SOURCES: usize = 16_384;
pub(crate) const MAX_TENANTS: usize = 4096;

/// Rates are for each second. `docs/sharing.md` explains each.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Quota {
    pub cpu_share: Option<NonZero<u16>>,
    pub memory: Option<usize>,
    pub instances: Option<usize>,
    pub connections: Option<usize>,
    pub packets: Option<u32>,
    pub new_clients: Option<u32>,
    pub new_clients_per_source: Option<u32>,
    pub log_lines: Option<u32>,
    pub ledger_writes: Option<u32>,
    pub min_deadline: Option<u64>,
    pub max_cpu_limit: Option<u64>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Quotas {
    /// For all tenants together.
    pub memory: Option<usize>,
    pub tenants: BTreeMap<String, Quota>,
    /// For each that is not named.
    pub default: Quota,
}

/// Over all tenants.
#[derive(Default)]
struct HostCounts {
    tenants: AtomicUsize,
    connections: AtomicUsize,
}

pub struct Tenant {
    pub name: String,
    pub index: u32,
    pub quota: Quota,
    /// Its own and the host's.
    budgets: [Arc<Budget>; 2],
    instances: AtomicUsize,
    /// TCP connections, from clients and to backends.
    connections: AtomicUsize,
    /// The part of its memory that is its sockets'.
    socket_memory: AtomicUsize,
    host: Arc<HostCounts>,
    packets: Option<RateLimit>,
    new_clients: Option<RateLimit>,
    sources: Vec<RateLimit>,
    hasher: RandomState,
    log_lines: Option<RateLimit>,
    crashes: Option<RateLimit>,
    ledger_writes: Option<RateLimit>,
}

/// A second's worth may come at once.
fn rate(each_second: u32) -> RateLimit {
    RateLimit::new(each_second.into(), each_second.into())
}

impl Tenant {
    pub(crate) fn cpu_share(&self) -> u32 {
        self.quota.cpu_share.map_or(1, |share| share.get().into())
    }

    /// A packet that has no flow yet gets only what established ones leave.
    pub(crate) fn allows_packet(&self, has_flow: bool, now_ns: u64) -> bool {
        let allow = if has_flow { RateLimit::allow } else { RateLimit::allow_if_spare };
        self.packets.as_ref().is_none_or(|limit| allow(limit, now_ns))
    }

    pub(crate) fn allows_line(&self, now_ns: u64) -> bool {
        self.log_lines.as_ref().is_none_or(|limit| limit.allow(now_ns))
    }

    /// They have the same allowance again, so that chatter cannot hide one.
    pub(crate) fn allows_crash(&self, now_ns: u64) -> bool {
        self.crashes.as_ref().is_none_or(|limit| limit.allow(now_ns))
    }

    /// Counts one more instance, for a client at this address, unless that would pass a quota.
    pub(crate) fn admit(&self, address: IpAddr, size: usize, now_ns: u64) -> Result<(), Dropped> {
        if !self.has_room_for(size) {
            return Err(Dropped::Memory);
        }
        let own = self.sources.get(self.hasher.hash_one(source_of(address)) as usize % SOURCES);
        if !own.into_iter().chain(&self.new_clients).all(|limit| limit.allow(now_ns)) {
            return Err(Dropped::NewClientQuota);
        }
        let limit = self.quota.instances.unwrap_or(usize::MAX);
        let counted = self
            .instances
            .fetch_update(Relaxed, Relaxed, |live| (live < limit).then_some(live + 1));
        counted.map(drop).map_err(|_| Dropped::InstanceQuota)
    }

    pub(crate) fn release(&self) {
        self.instances.fetch_sub(1, Relaxed);
    }

    pub(crate) fn allows_ledger_write(&self, now_ns: u64) -> bool {
        self.ledger_writes.as_ref().is_none_or(|limit| limit.allow(now_ns))
    }

    pub(crate) fn has_neighbours(&self) -> bool {
        self.host.tenants.load(Relaxed) > 1
    }

    /// Those of all tenants together.
    pub(crate) fn host_connections(&self) -> usize {
        self.host.connections.load(Relaxed)
    }

    pub(crate) fn connections(&self) -> usize {
        self.connections.load(Relaxed)
    }

    pub(crate) fn socket_memory(&self) -> usize {
        self.socket_memory.load(Relaxed)
    }

    /// Only finds out whether one more connection would be allowed.
    pub(crate) fn check_connection(&self) -> Result<(), Dropped> {
        match self.quota.connections {
            Some(limit) if self.connections() >= limit => Err(Dropped::ConnectionQuota),
            _ => Ok(()),
        }
    }

    /// Counts one more connection until `release_connection`, unless that would pass the quota.
    pub(crate) fn count_connection(&self) -> Result<(), Dropped> {
        let limit = self.quota.connections.unwrap_or(usize::MAX);
        let add = |open| (open < limit).then_some(open + 1);
        self.connections
            .fetch_update(Relaxed, Relaxed, add)
            .map_err(|_| Dropped::ConnectionQuota)?;
        self.host.connections.fetch_add(1, Relaxed);
        Ok(())
    }

    /// The same for a connection that has passed `check_connection`, while it waits in a backlog.
    pub(crate) fn count_waiting_connection(&self) {
        self.connections.fetch_add(1, Relaxed);
        self.host.connections.fetch_add(1, Relaxed);
    }

    /// Whether half of any quota that a newcomer draws on is used.
    pub(crate) fn is_half_full(&self, now_ns: u64) -> bool {
        self.new_clients.as_ref().is_some_and(|limit| limit.is_half_spent(now_ns))
            || self.quota.instances.is_some_and(|limit| self.instances.load(Relaxed) >= limit / 2)
            || self.quota.connections.is_some_and(|limit| self.connections() >= limit / 2)
            || self.budgets.iter().any(|budget| budget.used() >= budget.limit / 2)
    }

    pub(crate) fn account(&self, from: Usage, to: Usage) {
        self.budgets.iter().for_each(|budget| budget.change(from, to));
    }

    pub(crate) fn pressure(&self) -> Pressure {
        self.budgets[0].pressure().max(self.budgets[1].pressure())
    }

    pub(crate) fn has_room_for(&self, newcomer_size: usize) -> bool {
        self.budgets.iter().all(|budget| budget.has_room_for(newcomer_size))
    }

    pub(crate) fn is_over_own_memory(&self) -> bool {
        self.budgets[0].pressure() >= Pressure::Over
    }

    pub(crate) fn room_for_spares(&self) -> usize {
        self.budgets[0].room_for_spares().min(self.budgets[1].room_for_spares())
    }
}

impl Account for Tenant {
    fn can_afford(&self, bytes: usize) -> bool {
        self.budgets.iter().all(|budget| budget.can_afford(bytes))
    }

    fn change_memory(&self, from: usize, to: usize) {
        self.socket_memory.fetch_add(to.wrapping_sub(from), Relaxed);
        self.account(Usage { needed: from, spare: 0 }, Usage { needed: to, spare: 0 });
    }

    fn release_connection(&self) {
        self.connections.fetch_sub(1, Relaxed);
        self.host.connections.fetch_sub(1, Relaxed);
    }
}

pub struct Tenants {
    counts: Arc<HostCounts>,
    quotas: Quotas,
    pub(crate) memory: Arc<Budget>,
    pub(crate) all: Vec<Arc<Tenant>>,
}

impl Default for Tenants {
    fn default() -> Self {
        Self::new(Quotas::default())
    }
}

impl Tenants {
    pub fn new(quotas: Quotas) -> Self {
        let here = machine_memory::limit();
        let memory = Arc::new(Budget::new(quotas.memory.map_or(here / 4 * 3, |it| it.min(here))));
        Self { counts: Arc::default(), quotas, memory, all: Vec::new() }
    }

    /// The chain's tenant, if the chain claims no more than that may.
    pub fn enrol(&mut self, manifest: &Manifest) -> Result<Arc<Tenant>> {
        let Manifest { name, tenant, .. } = manifest;
        let quota = *self.quotas.tenants.get(tenant).unwrap_or(&self.quotas.default);
        let shown = |ns| humantime::format_duration(Duration::from_nanos(ns));
        let (shortest, longest) =
            (quota.min_deadline.unwrap_or(0), quota.max_cpu_limit.unwrap_or(u64::MAX));
        ensure!(
            manifest.deadline_ns.is_none_or(|deadline| deadline >= shortest),
            "chain {name}: its deadline is shorter than tenant {tenant} may claim.\nSet `deadline` to {} or more, or lower the quota `min_deadline`.",
            shown(shortest)
        );
        ensure!(
            manifest.cpu_limit_ns <= longest,
            "chain {name}: its cpu_limit of {} is longer than tenant {tenant} may claim.\nSet `cpu_limit` to {} or less, or raise the quota `max_cpu_limit`.",
            shown(manifest.cpu_limit_ns),
            shown(longest)
        );
        if let Some(known) = self.all.iter().find(|known| known.name == *tenant) {
            return Ok(known.clone());
        }
        ensure!(self.all.len() < MAX_TENANTS, "a host takes up to {MAX_TENANTS} tenants");
        let sources =
            quota.new_clients_per_source.map(|each| (0..SOURCES).map(move |_| rate(each)));
        let new = Arc::new(Tenant {
            name: tenant.clone(),
            index: self.all.len() as u32,
            quota,
            budgets: [
                Arc::new(Budget::new(quota.memory.unwrap_or(usize::MAX))),
                self.memory.clone(),
            ],
            instances: AtomicUsize::new(0),
            connections: AtomicUsize::new(0),
            socket_memory: AtomicUsize::new(0),
            host: self.counts.clone(),
            packets: quota.packets.map(rate),
            new_clients: quota.new_clients.map(rate),
            sources: sources.into_iter().flatten().collect(),
            hasher: RandomState::new(),
            log_lines: quota.log_lines.map(rate),
            crashes: quota.log_lines.map(rate),
            ledger_writes: quota.ledger_writes.map(rate),
        });
        self.all.push(new.clone());
        self.counts.tenants.store(self.all.len(), Relaxed);
        Ok(new)
    }
}
