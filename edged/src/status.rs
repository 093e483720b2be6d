//! What a host says of itself, its tenants and their chains.

use crate::chain::Chain;
use crate::counters::{fill, total_drops};
use crate::gateways::Mode;
use crate::log::Log;
use crate::manifest::Group;
use crate::worker::Common;
use serde_json::{Value, json};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// The row, with what these chains count together.
fn counted(mut row: Value, chains: &[&Chain]) -> Value {
    row["instances"] = chains.iter().map(|chain| chain.live.load(Relaxed)).sum::<usize>().into();
    fill(&mut row, &chains.iter().flat_map(|chain| &chain.counters).collect::<Vec<_>>());
    row
}

/// Of a host that has finished.
pub fn report(mode: &Mode, common: &Common, log: &Log) -> Value {
    let status = status(mode, common);
    json!({
        "drops": status["drops"],
        "chains": status["chains"],
        "flows": common.tallies.list(&common.chains),
        "logs": log.after(0, Duration::ZERO),
    })
}

pub fn status(mode: &Mode, common: &Common) -> Value {
    let group = |group: &Group| {
        let stages = group
            .stages
            .iter()
            .map(|stage| json!({"name": stage.name, "built_in": stage.built_in}));
        json!({"name": group.name, "required": group.is_required, "stages": stages.collect::<Vec<_>>()})
    };
    let chains = common.chains.iter().map(|chain| {
        let manifest = &chain.manifest;
        let row = json!({
            "tenant": manifest.tenant,
            "name": manifest.name,
            "digest": chain.digest,
            "isolation": chain.isolation,
            "instance": manifest.instance,
            "addresses": mode.addresses(manifest),
            "listen": manifest.listen.iter().map(ToString::to_string).collect::<Vec<_>>(),
            "matches": manifest.matches,
            "groups": manifest.groups.iter().map(group).collect::<Vec<_>>(),
            "deadline_ns": manifest.deadline_ns,
        });
        counted(row, &[chain])
    });
    let mut by_tenant = vec![Vec::new(); common.tenants.all.len()];
    common.chains.iter().for_each(|chain| by_tenant[chain.tenant.index as usize].push(&**chain));
    let tenants = common.tenants.all.iter().zip(by_tenant);
    let tenants =
        tenants.map(|(it, chains)| counted(json!({"name": it.name, "quota": it.quota}), &chains));
    json!({
        "pid": std::process::id(),
        "interface": if let Mode::Packets { interface, .. } = mode { Some(interface) } else { None },
        "uplink": if let Mode::Packets { uplink, .. } = mode { uplink.as_ref() } else { None },
        "workers": common.counters.len(),
        "packet_path_allocations": crate::allocations::count(),
        "drops": total_drops(&common.counters.iter().collect::<Vec<_>>()),
        "memory": common.tenants.memory.used(),
        "memory_limit": common.tenants.memory.limit,
        "tenants": tenants.collect::<Vec<_>>(),
        "chains": chains.collect::<Vec<_>>(),
    })
}
