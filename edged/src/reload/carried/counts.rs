//! The counters and histograms behind `edgectl status` and the metrics.

use crate::control::registry::ChainRegistry;
use crate::control::state::Control;
use crate::telemetry::counters::{Count, Names, Saved};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Serialize, Deserialize)]
pub(super) struct Counts {
    names: Names,
    /// The drops that belong to no chain.
    host: Saved,
    /// By the chain's number.
    chains: BTreeMap<u32, ChainCounts>,
}

#[derive(Serialize, Deserialize)]
struct ChainCounts {
    freed: Saved,
    access_log: Saved,
    versions: Vec<VersionCounts>,
}

#[derive(Serialize, Deserialize)]
struct VersionCounts {
    slot: usize,
    counts: Saved,
    recent_responses: u32,
}

impl Counts {
    pub(super) fn collect(control: &Control, registry: &ChainRegistry) -> Self {
        let mut chains = BTreeMap::new();
        for (&number, entry) in &registry.chains {
            let versions = entry.versions.iter().map(|version| VersionCounts {
                slot: version.slot,
                counts: Saved::sum(&version.chain.counters),
                recent_responses: version.chain.recent_responses.save(),
            });
            let counts = ChainCounts {
                freed: Saved::sum([&entry.freed_counters]),
                access_log: Saved::sum([&*entry.access_log_counters]),
                versions: versions.collect(),
            };
            chains.insert(number, counts);
        }
        Self { names: Names::default(), host: Saved::sum(&control.shared.counters), chains }
    }

    /// Adds the counts to this daemon's own. No other thread may be counting.
    pub(super) fn restore(self, control: &Control, registry: &ChainRegistry) {
        let adder = self.names.adder();
        adder.add(&self.host, &control.shared.counters[0]);
        for (number, counts) in self.chains {
            let Some(entry) = registry.chains.get(&number) else { continue };
            adder.add(&counts.freed, &entry.freed_counters);
            adder.add(&counts.access_log, &entry.access_log_counters);
            for VersionCounts { slot, counts, recent_responses } in counts.versions {
                match entry.versions.iter().find(|version| version.slot == slot) {
                    Some(version) => {
                        adder.add(&counts, &version.chain.counters[0]);
                        version.chain.recent_responses.restore(recent_responses);
                    }
                    // The version was ending, and has not been taken over.
                    None => adder.add(&counts, &entry.freed_counters),
                }
            }
        }
    }
}

/// A chain's counts of its access log's lines, which grow until the old daemon has written its last.
#[derive(Serialize, Deserialize)]
pub(super) struct AccessLines {
    chain: u32,
    written: u64,
    lost: u64,
}

impl AccessLines {
    pub(super) fn collect(registry: &ChainRegistry) -> Vec<Self> {
        let rows = registry.chains.iter().map(|(&chain, entry)| Self {
            chain,
            written: entry.access_log_counters.get(Count::AccessLines),
            lost: entry.access_log_counters.get(Count::AccessLinesLost),
        });
        rows.collect()
    }

    /// This daemon must have written no line yet.
    pub(super) fn restore(self, registry: &ChainRegistry) {
        if let Some(entry) = registry.chains.get(&self.chain) {
            entry.access_log_counters.set(Count::AccessLines, self.written as usize);
            entry.access_log_counters.set(Count::AccessLinesLost, self.lost as usize);
        }
    }
}
