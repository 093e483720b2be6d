//! A chain's subscribers, as the operator gave them. An edit costs what it changes.

use crate::bundle::manifest::{Manifest, Sharing, check_name, setting};
use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use mma::abi::MAX_SETTINGS;
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::sync::Arc;
use switch::CowMap;
use switch::lookup::{MAX_SUBSCRIBERS, Prefixes, Subscriber, Subscribers};

const MAX_PREFIXES: usize = 64;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Request {
    name: String,
    prefixes: Vec<IpNet>,
    /// By the stage's name, as it reads them.
    settings: BTreeMap<String, BTreeMap<String, String>>,
    /// The same as the operator wrote them, to show again.
    given: Value,
}

#[derive(PartialEq)]
struct Setting {
    /// Shared, or a long name with many settings could fill the memory.
    stage: Arc<str>,
    name: String,
    value: String,
}

/// A `Request` in a fraction of its memory: each of its small maps takes some 600 bytes.
#[derive(Deserialize)]
#[serde(from = "Request")]
struct Subscription {
    name: String,
    prefixes: Box<[IpNet]>,
    settings: Box<[Setting]>,
    /// As JSON.
    given: Box<str>,
}

impl From<Request> for Subscription {
    fn from(Request { name, prefixes, settings, given }: Request) -> Self {
        let settings = settings.into_iter().flat_map(|(stage, own)| {
            let stage = Arc::<str>::from(stage);
            own.into_iter().map(move |(name, value)| Setting { stage: stage.clone(), name, value })
        });
        let (prefixes, given) = (prefixes.into(), given.to_string().into());
        Self { name, prefixes, settings: settings.collect(), given }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Edit {
    /// First removes all.
    replace: bool,
    remove: Vec<String>,
    set: Vec<Subscription>,
    /// Last come these parts of an agent's records, in order. Each gives subscribers by name, or
    /// null for one that must be gone, whether it is there or not.
    #[serde(default)]
    parts: Vec<BTreeMap<String, Option<Subscription>>>,
}

struct Entry {
    subscription: Subscription,
    id: u32,
    revision: u32,
}

#[derive(Clone)]
pub(crate) struct Subscriptions {
    by_name: CowMap<Arc<str>, Arc<Entry>>,
    prefixes: Prefixes,
    /// The last id or revision that was given out.
    count: u32,
}

impl Default for Subscriptions {
    fn default() -> Self {
        Self { by_name: CowMap::new(MAX_SUBSCRIBERS), prefixes: Prefixes::default(), count: 0 }
    }
}

/// What one or more edits of a chain's subscribers come to. Only their outcome has to be valid.
#[derive(Default)]
pub(crate) struct Draft {
    replace: bool,
    /// None removes.
    changes: BTreeMap<String, Option<Subscription>>,
}

/// The subscribers after a draft, and how they differ from those before.
pub(crate) struct Edited {
    pub subscriptions: Subscriptions,
    /// Whether all that were there before are gone, unless they are in `set`.
    replace: bool,
    removed: Vec<u32>,
    set: Vec<Arc<Entry>>,
}

/// For each group. The operator's own stages take none.
fn encode(subscription: &Subscription, chain: &Manifest) -> Result<Vec<Vec<u8>>> {
    let mut groups = Vec::new();
    for group in &chain.groups {
        let mut bytes = Vec::new();
        for (index, stage) in (0..).zip(&group.stages).filter(|_| !group.is_required) {
            let own = subscription.settings.iter().filter(|it| *it.stage == stage.name);
            for Setting { name, value, .. } in own {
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

impl Entry {
    /// Settings for a stage that the chain does not have are left out.
    fn add_to(&self, subscribers: &mut Subscribers, chain: &Manifest) -> Result<()> {
        ensure!(
            chain.instance != Sharing::Shared,
            "chain {} has one instance for everyone.\nSubscribers need `instance: per-client`.",
            chain.name
        );
        let settings = encode(&self.subscription, chain)
            .with_context(|| format!("subscriber {:?}", self.subscription.name))?;
        let subscriber = Subscriber { revision: self.revision, settings };
        subscribers.by_id.insert(self.id, Arc::new(subscriber));
        Ok(())
    }

    fn show(&self) -> Value {
        let Subscription { name, prefixes, given, .. } = &self.subscription;
        let given: Value = serde_json::from_str(given).unwrap_or_default();
        json!({"name": name, "prefixes": prefixes, "with": given})
    }
}

impl Draft {
    /// `before` are the chain's subscribers before the draft's first edit.
    pub(crate) fn add(&mut self, chain: &str, before: &Subscriptions, edit: Edit) -> Result<()> {
        if edit.replace {
            *self = Self { replace: true, changes: BTreeMap::new() };
        }
        for name in edit.remove {
            let was_there = || !self.replace && before.by_name.get(&*name).is_some();
            ensure!(
                self.changes.get(&name).map_or_else(was_there, Option::is_some),
                "chain {} has no subscriber {name:?}",
                chain.trim_start_matches("default/")
            );
            self.changes.insert(name, None);
        }
        let set = edit.set.into_iter().map(|it| (it.name.clone(), Some(it)));
        self.changes.extend(set.chain(edit.parts.into_iter().flatten()));
        Ok(())
    }

    pub(crate) fn apply(self, before: &Subscriptions) -> Result<Edited> {
        let Self { replace, changes } = self;
        let mut after = match replace {
            true => Subscriptions { count: before.count, ..Subscriptions::default() },
            false => before.clone(),
        };
        // All give up their prefixes first, since one may pass from one subscriber to another.
        let mut removed = Vec::new();
        for (name, change) in &changes {
            let Some(old) = after.by_name.remove(&**name) else { continue };
            old.subscription.prefixes.iter().for_each(|prefix| after.prefixes.remove(prefix));
            removed.extend(change.is_none().then_some(old.id));
        }
        let set = changes.into_iter().filter_map(|(name, change)| {
            Some(after.add(&name, change?, before.by_name.get(&*name).map(Arc::as_ref)))
        });
        let set = set.collect::<Result<_>>()?;
        ensure!(
            after.by_name.len() <= MAX_SUBSCRIBERS,
            "a chain may have {MAX_SUBSCRIBERS} subscribers"
        );
        Ok(Edited { subscriptions: after, replace, removed, set })
    }
}

impl Edited {
    /// Brings one version's subscribers up to date. Also returns an error if any does not fit that
    /// version, in which case it keeps the settings that it had there.
    pub(crate) fn update(&self, old: &Subscribers, chain: &Manifest) -> (Subscribers, Result<()>) {
        let mut new = if self.replace { Subscribers::default() } else { old.clone() };
        new.prefixes = self.subscriptions.prefixes.clone();
        for id in &self.removed {
            new.by_id.remove(id);
        }
        let mut outcome = Ok(());
        for entry in &self.set {
            if let Err(error) = entry.add_to(&mut new, chain) {
                outcome = outcome.and(Err(error));
                if let Some(kept) = old.by_id.get(&entry.id) {
                    new.by_id.insert(entry.id, kept.clone());
                }
            }
        }
        (new, outcome)
    }
}

impl Subscriptions {
    /// The name must be free. `old` is the subscriber that had it, whose instances go on.
    fn add(&mut self, name: &str, new: Subscription, old: Option<&Entry>) -> Result<Arc<Entry>> {
        check_name("subscriber", name)?;
        ensure!(
            (1..=MAX_PREFIXES).contains(&new.prefixes.len()),
            "subscriber {name:?}: it needs 1 to {MAX_PREFIXES} prefixes"
        );
        self.count = self.count.wrapping_add(1).max(1);
        let id = old.map_or(self.count, |old| old.id);
        let same = old.filter(|old| old.subscription.settings == new.settings);
        let revision = same.map_or(self.count, |old| old.revision);
        for prefix in &new.prefixes {
            if let Some(owner) = self.prefixes.insert(prefix, id).filter(|&owner| owner != id) {
                let other = self.by_name.iter().find(|(_, it)| it.id == owner);
                let other = other.map_or("", |(name, _)| name);
                let (first, second) = (other.min(name), other.max(name));
                bail!(
                    "subscribers {first} and {second} both have {prefix}.\nTake it from one of them."
                );
            }
        }
        let entry = Arc::new(Entry { subscription: new, id, revision });
        self.by_name.insert(name.into(), entry.clone());
        Ok(entry)
    }

    /// For a new version of the chain.
    pub(crate) fn for_version(&self, chain: &Manifest) -> Result<Subscribers> {
        let mut all = Subscribers { prefixes: self.prefixes.clone(), ..Subscribers::default() };
        self.by_name.iter().try_for_each(|(_, entry)| entry.add_to(&mut all, chain))?;
        Ok(all)
    }

    /// By name.
    pub(crate) fn list(&self) -> Value {
        let mut entries: Vec<_> = self.by_name.iter().collect();
        entries.sort_unstable_by_key(|&(name, _)| name);
        entries.into_iter().map(|(_, entry)| entry.show()).collect()
    }

    /// A list with the subscriber of this name, or an empty one.
    pub(crate) fn show(&self, name: &str) -> Value {
        self.by_name.get(name).map(|entry| entry.show()).into_iter().collect()
    }
}
