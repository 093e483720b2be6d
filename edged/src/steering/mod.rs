//! The operator's edits of the lookup's policy, and how a new policy gets to the workers.

mod clients;
mod plugin;

pub use plugin::verify_standard_input;

use crate::manifest::{Listen, Manifest};
use anyhow::{Context, Result, bail};
use clients::{Client, Clients};
use plugin::Hex;
use serde::Deserialize;
use serde_json::Value;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use switch::lookup::{Policy, Rules};
use switch::wire;

/// `replace` first empties what is edited.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Change {
    Plugin { name: String, object: Hex },
    NoPlugin,
    Map { name: String, replace: bool, remove: Vec<Hex>, set: Vec<(Hex, Hex)> },
    Clients { chain: usize, replace: bool, remove: Vec<String>, set: Vec<Client> },
}

#[derive(Clone)]
pub struct Editor {
    pub policy: Policy,
    plugin_name: String,
    /// By chain.
    clients: Vec<Arc<Clients>>,
}

/// Within a tenant, the closest fit wins. Between tenants there is nobody to decide.
fn check_clashes(chains: &[&Manifest]) -> Result<()> {
    let middleboxes: Vec<_> = chains.iter().filter(|chain| chain.is_middlebox()).collect();
    for (index, one) in middleboxes.iter().enumerate() {
        for other in middleboxes[..index].iter().filter(|other| other.tenant != one.tenant) {
            if one.matches.iter().any(|a| other.matches.iter().any(|b| a.overlaps(b))) {
                bail!(
                    "chains {}/{} and {}/{} match some of the same traffic.\nGive each tenant its own `client` prefixes, `vlan` or ports.",
                    other.tenant,
                    other.name,
                    one.tenant,
                    one.name
                );
            }
        }
    }
    Ok(())
}

impl Editor {
    pub fn new(chains: &[&Manifest]) -> Result<Self> {
        check_clashes(chains)?;
        let protocol = |listen: &Listen| match listen {
            Listen::Udp { .. } => wire::UDP,
            Listen::Tcp { .. } => wire::TCP,
            Listen::Icmp => wire::ICMP,
        };
        let rules = chains.iter().map(|chain| Rules {
            sharing: chain.instance,
            matches: chain.matches.clone(),
            protocols: chain.listen.iter().map(protocol).collect(),
            rank: chains.iter().filter(|other| other.name < chain.name).count(),
        });
        Ok(Self {
            policy: Policy::new(rules.collect()),
            plugin_name: String::new(),
            clients: vec![Arc::default(); chains.len()],
        })
    }

    /// A copy with the changes made.
    pub fn apply(&self, changes: Vec<Change>, chains: &[&Manifest]) -> Result<Self> {
        let mut edited = self.clone();
        for change in changes {
            match change {
                Change::Plugin { name, object } => edited.load_plugin(name, &object.0)?,
                Change::NoPlugin => edited.policy.plugin = None,
                Change::Map { name, replace, remove, set } => {
                    edited.edit_map(&name, replace, &remove, &set)?
                }
                Change::Clients { chain, replace, remove, set } => {
                    let manifest = chains.get(chain).context("no such chain")?;
                    let subscribers = Arc::make_mut(&mut edited.clients[chain])
                        .edit(manifest, replace, &remove, set)?;
                    edited.policy.subscribers[chain] = subscribers.into();
                }
            }
        }
        Ok(edited)
    }

    pub fn list_clients(&self, chain: usize) -> Result<Value> {
        Ok(self.clients.get(chain).context("no such chain")?.list())
    }
}

/// The policy in force.
pub struct Steering(Mutex<Arc<Policy>>);

impl Steering {
    pub fn new(policy: Policy) -> Self {
        Self(Mutex::new(policy.into()))
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Never waits. A worker that finds the lock taken is asked again.
    pub fn newer_than(&self, own: &Arc<Policy>) -> Option<Arc<Policy>> {
        self.0
            .try_lock()
            .ok()
            .filter(|current| !Arc::ptr_eq(current, own))
            .map(|current| current.clone())
    }

    /// Calls `ask` until no worker has the old policy, which is then freed here and not by one of them.
    pub fn publish(&self, policy: Policy, ask: impl Fn()) {
        let new = Arc::new(policy);
        let old =
            std::mem::replace(&mut *self.0.lock().unwrap_or_else(PoisonError::into_inner), new);
        while Arc::strong_count(&old) > 1 {
            ask();
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
