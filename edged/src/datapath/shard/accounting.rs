//! Charges a shard's use of processor time and memory to its tenant.

use super::closed_flows::CLOSED_FLOWS_SIZE;
use super::scope::Scope;
use crate::datapath::instances::InstanceTable;
use crate::telemetry::access_log::QUEUE_SIZE;
use crate::telemetry::counters::Count;
use crate::tenancy::budget::Usage;
use pool::scheduler::Class;
use pool::{WarmPool, clock};
use std::sync::atomic::Ordering::Relaxed;

/// The most of each kind of debt that one turn pays, so that a long time without any turn does not
/// all fall on the next.
const MAX_DEBT_NS: u64 = 10_000_000;
/// The bytes of the worker's own records for an instance and its first flow.
const RECORD_SIZE: usize = 640;

/// The processor time that the worker has spent on a shard outside its instances' turns.
///
/// The scheduler charges a tenant only at the end of a turn, so this time is a debt until the
/// shard's next turn in the foreground, which is any turn outside the scheduler's background class.
pub struct CpuAccount {
    scope: Scope,
    /// Time spent on starting, parking and waking instances, and on resetting sandboxes.
    maintenance_debt_ns: u64,
    /// The shard's part of the gateway's time, and the access log's writer's time for the shard.
    gateway_debt_ns: u64,
    /// The shard's messages through the gateway in this round.
    gateway_messages: u64,
    /// Time that other threads spent on the shard's host calls.
    call_debt_ns: u64,
}

/// Times a piece of maintenance. When stopwatches nest, only the outer one counts.
pub struct Stopwatch {
    start_ns: u64,
    debt_at_start_ns: u64,
}

/// The maintenance debt as it was when a turn began.
pub struct DebtBeforeTurn(u64);

impl CpuAccount {
    pub fn new(scope: Scope) -> Self {
        Self {
            scope,
            maintenance_debt_ns: 0,
            gateway_debt_ns: 0,
            gateway_messages: 0,
            call_debt_ns: 0,
        }
    }

    pub fn start_stopwatch(&self) -> Stopwatch {
        Stopwatch { start_ns: clock::now_ns(), debt_at_start_ns: self.maintenance_debt_ns }
    }

    /// Adds the time since `start_stopwatch` to the maintenance debt.
    pub fn stop_stopwatch(&mut self, stopwatch: Stopwatch) {
        let elapsed_ns = clock::now_ns() - stopwatch.start_ns;
        self.maintenance_debt_ns = (stopwatch.debt_at_start_ns + elapsed_ns).min(MAX_DEBT_NS);
    }

    pub fn count_gateway_messages(&mut self, messages: u64) {
        self.gateway_messages += messages;
    }

    /// Turns this round's messages into debt, at `message_ns` each.
    pub fn charge_gateway_messages(&mut self, message_ns: u64) {
        let used_ns = std::mem::take(&mut self.gateway_messages) * message_ns;
        self.gateway_debt_ns += used_ns;
        self.scope.counters().add(Count::GatewayNs, used_ns as usize);
    }

    /// Adds time that another thread has spent on the shard to the debt.
    pub fn add_indirect_debt(&mut self, ns: u64) {
        self.gateway_debt_ns += ns;
    }

    pub fn charge_other_thread(&mut self, cost_ns: u64) {
        self.call_debt_ns += cost_ns;
        self.scope.counters().add(Count::CpuNs, cost_ns as usize);
    }

    pub fn begin_turn(&self) -> DebtBeforeTurn {
        DebtBeforeTurn(self.maintenance_debt_ns)
    }

    /// Returns the time to charge the tenant for a turn that took `turn_ns`.
    ///
    /// Waking the instance for this turn may have added to the maintenance debt. `turn_ns` includes
    /// that time already, so only the debt from `before` the turn counts.
    pub fn end_turn(&mut self, before: DebtBeforeTurn, class: Class, turn_ns: u64) -> u64 {
        let counters = self.scope.counters();
        if class == Class::Background {
            // The background has a share of the processor of its own, so debts wait for a turn in
            // the foreground.
            self.maintenance_debt_ns = before.0;
            counters.add(Count::CpuNs, turn_ns as usize);
            return turn_ns;
        }
        self.maintenance_debt_ns = 0;
        let own_ns = turn_ns + before.0;
        counters.add(Count::CpuNs, own_ns as usize);

        let mut indirect_ns = std::mem::take(&mut self.gateway_debt_ns);
        if let Some(ledger) = &self.scope.chain.services.ledger {
            indirect_ns += ledger.service.take_cost_ns();
        }
        let calls_ns = self.call_debt_ns.min(MAX_DEBT_NS);
        self.call_debt_ns -= calls_ns;
        own_ns + calls_ns + indirect_ns.min(MAX_DEBT_NS)
    }
}

/// The memory that a shard has reported to its tenant's budget. Dropping the account gives all of
/// that memory back.
pub struct MemoryAccount {
    scope: Scope,
    /// Whether this shard also accounts for the images and snapshots that all workers share. Only
    /// the shard on the chain's first worker does.
    pays_for_shared: bool,
    /// The bytes that the shard has for its access log.
    access_log_size: usize,
    reported: Usage,
}

impl MemoryAccount {
    pub fn new(scope: Scope) -> Self {
        let pays_for_shared = scope.chain.place(scope.worker) == 0;
        let has_access_log = scope.chain.manifest.has_access_log();
        let access_log_size = if has_access_log { QUEUE_SIZE + CLOSED_FLOWS_SIZE } else { 0 };
        Self { scope, pays_for_shared, access_log_size, reported: Usage::default() }
    }

    /// Brings the tenant's budget, and the gauges that `edgectl status` shows, up to date.
    pub fn report(&mut self, instances: &InstanceTable, pool: &WarmPool) {
        let chain = &self.scope.chain;
        let mut usage = Usage {
            needed: instances.memory()
                + instances.len() * RECORD_SIZE
                + self.access_log_size
                + chain.calls_size(),
            spare: pool.size() + pool.spare() * chain.overhead,
        };
        let mut image_size = 0;
        if self.pays_for_shared {
            image_size = chain.image_size;
            usage.needed += image_size;
            // The snapshots of a chain without clients can be dropped, and taken again later.
            if chain.instance_count.load(Relaxed) == 0 {
                usage.spare += chain.snapshots_size();
            } else {
                usage.needed += chain.snapshots_size();
            }
        }
        if usage != self.reported {
            chain.tenant.change_usage(self.reported, usage);
            self.reported = usage;
        }

        let counters = self.scope.counters();
        let sandbox_sets = pool.ready() + instances.count_in_sandboxes();
        counters.set(Count::Warm, pool.ready());
        counters.set(Count::Sandboxes, sandbox_sets * chain.templates.len());
        counters.set(Count::Parked, instances.count_parked());
        counters.set(Count::Memory, usage.needed + usage.spare - image_size);
    }
}

impl Drop for MemoryAccount {
    fn drop(&mut self) {
        self.scope.chain.tenant.change_usage(self.reported, Usage::default());
    }
}
