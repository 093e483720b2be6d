//! A chain's subscribers, as the operator gave them.

use crate::manifest::{Manifest, Sharing, check_name, setting};
use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use mma::abi::MAX_SETTINGS;
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use switch::lookup::{Subscriber, Subscribers};

const MAX_SUBSCRIBERS: usize = 100_000;
const MAX_PREFIXES: usize = 64;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Client {
    name: String,
    prefixes: Vec<IpNet>,
    /// By the stage's name, as it reads them.
    settings: BTreeMap<String, BTreeMap<String, String>>,
    /// The same as the operator wrote them, to show again.
    given: Value,
}

struct Entry {
    prefixes: Vec<IpNet>,
    given: Value,
    subscriber: Arc<Subscriber>,
}

#[derive(Clone, Default)]
pub struct Clients {
    by_name: BTreeMap<String, Arc<Entry>>,
    /// The last id or revision that was given out.
    count: u32,
}

/// For each group. The operator's own stages take none.
fn encode(client: &Client, chain: &Manifest) -> Result<Vec<Vec<u8>>> {
    check_name("subscriber", &client.name)?;
    ensure!(
        (1..=MAX_PREFIXES).contains(&client.prefixes.len()),
        "it needs 1 to {MAX_PREFIXES} prefixes"
    );
    let mut groups = Vec::new();
    for group in &chain.groups {
        let mut bytes = Vec::new();
        for (index, stage) in (0..).zip(&group.stages).filter(|_| !group.is_required) {
            for (name, value) in client.settings.get(&stage.name).into_iter().flatten() {
                ensure!(!name.contains('\0') && !value.contains('\0'), "a setting has a zero byte");
                bytes.extend(setting(index, name, value));
            }
        }
        ensure!(
            bytes.len() <= MAX_SETTINGS,
            "its settings for group {} are larger than 64 KiB",
            group.name
        );
        groups.push(bytes);
    }
    Ok(groups)
}

impl Clients {
    /// Returns all of them as they then are.
    pub fn edit(
        &mut self,
        chain: &Manifest,
        replace: bool,
        remove: &[String],
        set: Vec<Client>,
    ) -> Result<Subscribers> {
        ensure!(
            chain.instance != Sharing::Shared,
            "chain {} has one instance for everyone.\nSubscribers need `instance: per-client`.",
            chain.name
        );
        let before = self.by_name.clone();
        if replace {
            self.by_name.clear();
        }
        for name in remove {
            ensure!(
                self.by_name.remove(name).is_some(),
                "chain {} has no subscriber {name:?}",
                chain.name
            );
        }
        for client in set {
            let settings =
                encode(&client, chain).with_context(|| format!("subscriber {:?}", client.name))?;
            let old = before.get(&client.name).map(|entry| &entry.subscriber);
            let subscriber =
                old.filter(|old| old.settings == settings).cloned().unwrap_or_else(|| {
                    self.count = self.count.wrapping_add(1).max(1);
                    Arc::new(Subscriber {
                        id: old.map_or(self.count, |old| old.id),
                        revision: self.count,
                        settings,
                    })
                });
            self.by_name.insert(
                client.name,
                Arc::new(Entry { prefixes: client.prefixes, given: client.given, subscriber }),
            );
        }
        ensure!(
            self.by_name.len() <= MAX_SUBSCRIBERS,
            "a chain may have {MAX_SUBSCRIBERS} subscribers"
        );

        let (mut subscribers, mut owners) = (Subscribers::default(), HashMap::new());
        for (name, entry) in &self.by_name {
            for prefix in &entry.prefixes {
                if let Some(other) =
                    owners.insert(prefix.trunc(), name).filter(|&other| other != name)
                {
                    bail!(
                        "subscribers {other} and {name} both have {prefix}.\nTake it from one of them."
                    );
                }
            }
            subscribers.add(entry.subscriber.clone(), &entry.prefixes);
        }
        Ok(subscribers)
    }

    pub fn list(&self) -> Value {
        self.by_name
            .iter()
            .map(|(name, it)| json!({"name": name, "prefixes": it.prefixes, "with": it.given}))
            .collect()
    }
}
