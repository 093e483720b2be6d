//! What a host says of itself, its tenants and their chains.

use crate::bundle::manifest::Group;
use crate::control::mode::Mode;
use crate::control::registry::{Lineage, Version};
use crate::control::requests::Control;
use crate::telemetry::counters::{Count, Drops, Totals, count};
use serde::Serialize;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Serialize)]
struct Row<'a> {
    #[serde(flatten)]
    about: Value,
    instances: usize,
    #[serde(flatten)]
    totals: Totals<'a>,
}

/// With what all versions of these chains have counted together.
fn row<'a>(about: Value, chains: &[&'a Lineage]) -> Row<'a> {
    let versions = || chains.iter().flat_map(|it| &it.versions).map(|version| &*version.chain);
    let counters = versions().flat_map(|chain| &chain.counters);
    let totals = Totals(counters.chain(chains.iter().map(|it| &it.past)).collect());
    Row { about, instances: versions().map(|chain| chain.live.load(Relaxed)).sum(), totals }
}

#[derive(Serialize)]
struct Status<'a> {
    #[serde(flatten)]
    about: Value,
    drops: Drops<'a>,
    tenants: Vec<Row<'a>>,
    chains: Vec<Row<'a>>,
}

pub(crate) fn version(version: &Version) -> Value {
    let counters: Vec<_> = version.chain.counters.iter().collect();
    json!({
        "digest": version.chain.digest,
        "instances": version.chain.live.load(Relaxed),
        "started": count(&counters, Count::Started),
        "crashed": count(&counters, Count::Crashed),
    })
}

fn chain_row<'a>(mode: &Mode, lineage: &'a Lineage) -> Option<Row<'a>> {
    let group = |group: &Group| {
        let stages = group
            .stages
            .iter()
            .map(|stage| json!({"name": stage.name, "built_in": stage.built_in}));
        json!({"name": group.name, "required": group.is_required, "stages": stages.collect::<Value>()})
    };
    let chain = &lineage.newest()?.chain;
    let manifest = &chain.manifest;
    let about = json!({
        "tenant": manifest.tenant,
        "name": manifest.name,
        "number": chain.number,
        "digest": chain.digest,
        "isolation": chain.isolation,
        "image_memory": chain.image_size,
        "instance": manifest.instance,
        "addresses": mode.addresses(manifest),
        "listen": manifest.listen.iter().map(ToString::to_string).collect::<Value>(),
        "matches": manifest.matches,
        "groups": manifest.groups.iter().map(group).collect::<Value>(),
        "deadline_ns": manifest.deadline_ns,
        "older_versions": lineage.serving().rev().skip(1).map(version).collect::<Value>(),
    });
    Some(row(about, &[lineage]))
}

/// As JSON. With a tenant's name, it leaves out the other tenants.
pub(crate) fn status(control: &Control, tenant: Option<&str>) -> serde_json::Result<String> {
    let registry = control.registry();
    let (common, mode) = (&registry.common, &registry.listeners.mode);
    let (mut by_tenant, mut chains) = (BTreeMap::new(), Vec::new());
    for lineage in registry.chains.values() {
        let own = lineage.newest().map(|newest| &newest.chain.tenant);
        if let Some(own) = own.filter(|own| tenant.is_none_or(|name| name == own.name)) {
            by_tenant.entry(own.index).or_insert((own, Vec::new())).1.push(lineage);
            chains.extend(chain_row(mode, lineage));
        }
    }
    let tenants = by_tenant.into_values().map(|(it, chains)| {
        let about = json!({
            "name": it.name,
            "quota": it.quota,
            "connections": it.connections(),
            "socket_memory": it.socket_memory(),
        });
        row(about, &chains)
    });
    let about = json!({
        "pid": std::process::id(),
        "interface": if let Mode::Packets { interface, .. } = mode { Some(interface) } else { None },
        "uplink": if let Mode::Packets { uplink, .. } = mode { uplink.as_ref() } else { None },
        "ports": registry.listeners.ports,
        "plugin": registry.editor.describe_plugin(),
        "workers": common.counters.len(),
        "packet_path_allocations": crate::process::allocations::count(common.counters.len()),
        "log_lines_lost": control.loader.log.lost(),
        "memory": common.memory.used(),
        "memory_limit": common.memory.limit,
    });
    let kernel_losses = registry.listeners.kernel_losses();
    let drops = Drops(&common.counters.iter().chain([&kernel_losses]).collect::<Vec<_>>());
    serde_json::to_string(&Status { about, drops, tenants: tenants.collect(), chains })
}
