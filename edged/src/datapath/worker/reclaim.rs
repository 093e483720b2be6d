//! Frees memory when a tenant or the host runs short: first the spare sandboxes in all workers'
//! warm pools, then idle instances.

use super::shards::Shards;
use crate::datapath::context::WorkerContext;
use crate::datapath::handoff::Handoff;
use crate::tenancy::budget::{Budget, Pressure};

/// While memory is short, all workers are woken this often, so that even idle ones give up spares.
const ALERT_INTERVAL_NS: u64 = 50_000_000;
/// How long the host may be a little over its limit before instances are ended to free memory. By
/// then the other workers have parked what they can, and have held tenants to their own quotas.
const HOST_GRACE_NS: u64 = 2 * ALERT_INTERVAL_NS;
const EVICTIONS_PER_ROUND: usize = 16;

#[derive(Default)]
pub struct Reclaimer {
    next_alert_ns: u64,
    /// When this worker first saw the host over its memory limit. `None` while it is within it.
    host_over_since_ns: Option<u64>,
}

impl Reclaimer {
    /// Acts on the memory pressure that the shards met in this round.
    pub fn run(
        &mut self,
        shards: &mut Shards,
        handoff: &Handoff,
        host_budget: &Budget,
        context: &mut WorkerContext,
    ) {
        let now_ns = context.now_ns;
        let pressure = std::mem::replace(&mut context.round.pressure, Pressure::None);
        if pressure >= Pressure::Tight && now_ns >= self.next_alert_ns {
            self.next_alert_ns = now_ns + ALERT_INTERVAL_NS;
            handoff.wake_all();
        }
        let may_end_for_host = self.is_host_past_grace(host_budget.pressure(), now_ns);
        if pressure < Pressure::Over {
            return;
        }
        for _ in 0..EVICTIONS_PER_ROUND {
            let candidates = shards
                .iter()
                .filter_map(|(slot, shard)| Some((shard.next_to_evict(may_end_for_host)?, slot)));
            let Some((candidate, slot)) = candidates.min() else { break };
            if let Some(shard) = shards.activate(slot) {
                shard.evict(candidate.id, context);
            }
        }
    }

    /// Whether the host is so far over its limit, or has been over it for so long, that instances
    /// may end.
    fn is_host_past_grace(&mut self, host_pressure: Pressure, now_ns: u64) -> bool {
        if host_pressure < Pressure::Over {
            self.host_over_since_ns = None;
            return false;
        }
        let since_ns = *self.host_over_since_ns.get_or_insert(now_ns);
        host_pressure >= Pressure::WellOver || now_ns > since_ns + HOST_GRACE_NS
    }
}
