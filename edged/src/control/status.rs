//! The reports that the control socket gives: on the host, its tenants, their chains and their
//! flows.
//!
//! Workers keep counting while a report is made, so its numbers are not all from one instant.

use crate::bundle::manifest::Group;
use crate::control::mode::Mode;
use crate::control::registry::{ChainEntry, Version};
use crate::control::state::Control;
use crate::process::allocations;
use crate::telemetry::counters::{self, Count, Drops, Totals};
use crate::tenancy::tenant::Tenant;
use serde::Serialize;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Serialize)]
struct Status<'a> {
    #[serde(flatten)]
    description: Value,
    /// The drops that belong to no chain.
    drops: Drops<'a>,
    tenants: Vec<Row<'a>>,
    chains: Vec<Row<'a>>,
}

/// A tenant or a chain, with its counters.
#[derive(Serialize)]
struct Row<'a> {
    #[serde(flatten)]
    description: Value,
    instances: usize,
    #[serde(flatten)]
    totals: Totals<'a>,
}

impl<'a> Row<'a> {
    /// Adds up the counters of all versions of these chains, including versions that have been
    /// freed.
    fn new(description: Value, chains: &[&'a ChainEntry]) -> Self {
        let mut counters = Vec::new();
        let mut instances = 0;
        for entry in chains {
            counters.extend([&entry.freed_counters, &entry.access_log_counters]);
            for version in &entry.versions {
                counters.extend(&version.chain.counters);
                instances += version.chain.instance_count.load(Relaxed);
            }
        }
        Self { description, instances, totals: Totals(counters) }
    }
}

/// The host's status, as JSON. With `only_tenant`, other tenants and their chains are left out.
pub(crate) fn host_json(
    control: &Control,
    only_tenant: Option<&str>,
) -> serde_json::Result<String> {
    let registry = control.registry();
    let shared = &control.shared;
    let mode = &registry.listeners.mode;
    let ports = &registry.listeners.ports;

    let mut chains = Vec::new();
    let mut by_tenant_index = BTreeMap::new();
    for entry in registry.chains.values() {
        let Some(newest) = entry.newest() else { continue };
        let tenant = &newest.chain.tenant;
        if only_tenant.is_none_or(|name| name == tenant.name) {
            let mut description = describe_chain(mode, entry, newest);
            let access_log = shared.access_logs.path(&newest.chain.manifest);
            description["access_log"] = json!(access_log.map(|path| path.display().to_string()));
            chains.push(Row::new(description, &[entry]));
            let (_, entries) = by_tenant_index.entry(tenant.index).or_insert((tenant, Vec::new()));
            entries.push(entry);
        }
    }
    let tenants = by_tenant_index
        .into_values()
        .map(|(tenant, entries)| Row::new(describe_tenant(tenant), &entries))
        .collect();

    let workers = shared.counters.len();
    let mut description = json!({
        "pid": std::process::id(),
        "interface": mode.interface(),
        "uplink": mode.uplink(),
        "ports": ports.names,
        "plugin": registry.plugin_editor.describe(),
        "workers": workers,
        // The workers' calls to the allocator, which should be 0. Null if they are not counted.
        "packet_path_allocations": allocations::count(workers),
        "log_lines_lost": control.loader.log.lost(),
        "memory": shared.memory.used(),
        "memory_limit": shared.memory.limit,
    });
    if let Some(peers) = control.peers.status().filter(|_| only_tenant.is_none()) {
        description["peers"] = peers;
    }
    let kernel_losses = ports.kernel_losses();
    let host_counters: Vec<_> = shared.counters.iter().chain([&kernel_losses]).collect();
    serde_json::to_string(&Status { description, drops: Drops(&host_counters), tenants, chains })
}

/// The flows that stages have counted. With `only_tenant`, other tenants' flows are left out.
pub(crate) fn flows(control: &Control, only_tenant: Option<&str>) -> Value {
    // The chains are cloned, so that the registry is not locked while a long list is made.
    let mut chains: Vec<_> = control.registry().newest().cloned().collect();
    chains.retain(|chain| only_tenant.is_none_or(|name| name == chain.tenant.name));
    let manifests = chains.iter().map(|chain| (chain.number, &chain.manifest)).collect();
    control.shared.flow_statistics.list(&manifests)
}

/// A short report on one version of a chain, without the counts of the chain's other versions.
pub(crate) fn version(version: &Version) -> Value {
    let chain = &version.chain;
    let all: Vec<_> = chain.counters.iter().collect();
    let requests: u64 = Count::RESPONSES.iter().map(|&class| counters::sum(&all, class)).sum();
    let abandoned = counters::sum(&all, Count::AbandonedRequests);
    json!({
        "digest": chain.digest,
        "instances": chain.instance_count.load(Relaxed),
        "started": counters::sum(&all, Count::Started),
        "crashed": counters::sum(&all, Count::Crashed),
        "responses": requests.saturating_sub(abandoned),
        "abandoned_requests": abandoned,
        "responses_5xx": counters::sum(&all, Count::Responses5xx),
    })
}

/// What a rollout needs to judge a version: `version`, and which of its last responses were 5xx.
pub(crate) fn version_health(of: &Version) -> Value {
    let mut report = version(of);
    let responses = report["responses"].as_u64().unwrap_or(0);
    report["recent_5xx"] = json!(of.chain.recent_responses.errors(responses));
    report["reports_responses"] = json!(of.chain.manifest.reports_responses());
    report
}

fn describe_tenant(tenant: &Tenant) -> Value {
    json!({
        "name": tenant.name,
        "quota": tenant.quota,
        "connections": tenant.connections(),
        "socket_memory": tenant.socket_memory(),
        "stored_bytes": tenant.stored_bytes.load(Relaxed),
    })
}

/// Describes a chain by `newest`, the version that takes its new clients.
fn describe_chain(mode: &Mode, entry: &ChainEntry, newest: &Version) -> Value {
    let chain = &newest.chain;
    let manifest = &chain.manifest;
    json!({
        "tenant": manifest.tenant,
        "name": manifest.name,
        "number": chain.number,
        "digest": chain.digest,
        "isolation": chain.isolation,
        // The bytes of code, constants and line tables, which all instances share.
        "image_memory": chain.image_size,
        // chain.yaml's `instance`: which traffic shares an instance.
        "instance": manifest.instance,
        // chain.yaml's `storage`: the bytes that each key may store.
        "storage": manifest.storage,
        "has_program": manifest.groups.iter().any(|group| group.program.is_some()),
        "addresses": mode.addresses(manifest),
        "listen": manifest.listen.iter().map(ToString::to_string).collect::<Value>(),
        "matches": manifest.matches,
        "groups": manifest.groups.iter().map(describe_group).collect::<Value>(),
        "keyless": chain.is_keyless(),
        "deadline_ns": manifest.deadline_ns,
        "older_versions": older_versions(entry),
    })
}

/// Newest first. An adopted version of the newest revision is not an older one.
fn older_versions(entry: &ChainEntry) -> Value {
    let mut versions = entry.live_versions().rev();
    let newest = versions.next().map(|newest| newest.slot);
    versions.filter(|it| it.host_slot != newest).map(version).collect()
}

fn describe_group(group: &Group) -> Value {
    let stages =
        group.stages.iter().map(|stage| json!({"name": stage.name, "built_in": stage.built_in}));
    json!({"name": group.name, "required": group.is_required, "stages": stages.collect::<Value>()})
}
