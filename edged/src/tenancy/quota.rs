//! The operator's quotas, as `edgectl` passes them to the daemon. The module `tenant` enforces
//! them, and `docs/sharing.md` explains each.

use crate::bundle::manifest::Manifest;
use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::num::NonZero;
use std::time::Duration;

/// One tenant's limits, over all its chains and all workers. `None` sets no limit.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Quota {
    /// The tenant's weight in each worker's scheduler. `None` is 1.
    pub cpu_share: Option<NonZero<u16>>,
    /// In bytes.
    pub memory: Option<usize>,
    pub instances: Option<usize>,
    /// TCP connections, from clients and to backends.
    pub connections: Option<usize>,
    #[serde(default)]
    pub access_logs: DiskQuota,
    /// The bytes in the stores of all the tenant's chains.
    pub storage: Option<u64>,

    // Rates, per second.
    pub packets: Option<u32>,
    pub new_clients: Option<u32>,
    pub new_clients_per_source: Option<u32>,
    pub log_lines: Option<u32>,
    pub ledger_writes: Option<u32>,

    // Bounds on what a chain's manifest may ask for, in nanoseconds.
    pub min_deadline: Option<u64>,
    pub max_cpu_limit: Option<u64>,
    pub max_start_timeout: Option<u64>,
}

/// The bytes that a tenant's files may take. Unlike the other quotas, it is limited by default.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct DiskQuota(pub Option<u64>);

impl Default for DiskQuota {
    fn default() -> Self {
        Self(Some(1 << 30))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Quotas {
    /// The bytes of memory that all tenants together may use. `None` is three quarters of what the
    /// daemon may use at all.
    pub memory: Option<usize>,
    /// By the tenant's name.
    pub tenants: BTreeMap<String, Quota>,
    /// The quota of each tenant that `tenants` does not name.
    pub default: Quota,
}

impl Quotas {
    pub(super) fn of(&self, tenant: &str) -> Quota {
        *self.tenants.get(tenant).unwrap_or(&self.default)
    }
}

impl Quota {
    /// Fails if the chain asks for a shorter deadline, or a longer `cpu_limit` or `start_timeout`,
    /// than this quota allows.
    pub(super) fn check(&self, manifest: &Manifest) -> Result<()> {
        let Manifest { name, tenant, .. } = manifest;
        let shown = |ns| humantime::format_duration(Duration::from_nanos(ns));
        let shortest_deadline_ns = self.min_deadline.unwrap_or(0);
        ensure!(
            manifest.deadline_ns.is_none_or(|deadline_ns| deadline_ns >= shortest_deadline_ns),
            "chain {name}: its deadline is shorter than tenant {tenant} may claim.\nSet `deadline` to {} or more, or lower the quota `min_deadline`.",
            shown(shortest_deadline_ns)
        );
        let longest_cpu_limit_ns = self.max_cpu_limit.unwrap_or(u64::MAX);
        ensure!(
            manifest.cpu_limit_ns <= longest_cpu_limit_ns,
            "chain {name}: its cpu_limit of {} is longer than tenant {tenant} may claim.\nSet `cpu_limit` to {} or less, or raise the quota `max_cpu_limit`.",
            shown(manifest.cpu_limit_ns),
            shown(longest_cpu_limit_ns)
        );
        let longest_start_ns = self.max_start_timeout.unwrap_or(u64::MAX);
        for program in manifest.groups.iter().filter_map(|group| group.program.as_ref()) {
            ensure!(
                program.start_timeout_ns <= longest_start_ns,
                "chain {name}: its start_timeout of {} is longer than tenant {tenant} may claim.\nSet `start_timeout` to {} or less, or raise the quota `max_start_timeout`.",
                shown(program.start_timeout_ns),
                shown(longest_start_ns)
            );
        }
        Ok(())
    }
}
