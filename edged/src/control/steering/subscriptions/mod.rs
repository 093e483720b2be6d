//! A chain's subscribers: named clients, each with its address prefixes and its own stage settings.
//!
//! `Subscriptions` holds them as the operator gave them, for all versions of the chain. The workers
//! use the lookup's `Subscribers`, in which the settings are encoded for one version's stages.
//!
//! One or more `Edit`s are gathered in a `Draft`. Applying that gives an `Edited`, which holds the
//! new `Subscriptions` and can update each version's `Subscribers`. The tables are copy-on-write,
//! so an edit's cost depends on its own size, and not on the number of subscribers.

mod saved;

pub(crate) use saved::SavedSubscriptions;

use crate::bundle::check::check_name;
use crate::bundle::manifest::{Group, Manifest, Sharing};
use crate::bundle::settings::encode_setting;
use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use mma::abi::MAX_SETTINGS;
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use switch::CowMap;
use switch::lookup::{MAX_SUBSCRIBERS, Prefixes, Subscriber, Subscribers};

/// The most prefixes that one subscriber may have.
const MAX_PREFIXES: usize = 64;

/// A subscriber, as JSON has it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SubscriptionJson {
    name: String,
    prefixes: Vec<IpNet>,
    /// By the stage's name and then the setting's, with each value as the stage reads it.
    settings: BTreeMap<String, BTreeMap<String, String>>,
    /// The settings as the operator wrote them, which are kept only to be shown again.
    given: Value,
}

#[derive(PartialEq)]
struct Setting {
    /// The stage's name. Its settings share one copy, since a copy of a long name for each of many
    /// settings could fill the memory.
    stage: Arc<str>,
    name: String,
    value: String,
}

/// A subscriber, in compact form. Each small map in a `SubscriptionJson` takes some 600 bytes.
#[derive(Deserialize)]
#[serde(from = "SubscriptionJson")]
struct Subscription {
    name: String,
    prefixes: Box<[IpNet]>,
    settings: Box<[Setting]>,
    /// `SubscriptionJson::given`, as JSON text.
    given: Box<str>,
}

impl From<SubscriptionJson> for Subscription {
    fn from(json: SubscriptionJson) -> Self {
        let mut settings = Vec::new();
        for (stage, values) in json.settings {
            let stage = Arc::<str>::from(stage);
            for (name, value) in values {
                settings.push(Setting { stage: stage.clone(), name, value });
            }
        }
        Self {
            name: json.name,
            prefixes: json.prefixes.into(),
            settings: settings.into(),
            given: json.given.to_string().into(),
        }
    }
}

impl Subscription {
    /// Encodes the settings for this group's stages. A group that the operator puts around every
    /// chain gets none.
    fn encode_settings(&self, group: &Group) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if group.is_required {
            return Ok(bytes);
        }
        for (index, stage) in (0..).zip(&group.stages) {
            let of_stage = self.settings.iter().filter(|setting| *setting.stage == stage.name);
            for Setting { name, value, .. } in of_stage {
                ensure!(!name.contains('\0') && !value.contains('\0'), "a setting has a zero byte");
                bytes.extend(encode_setting(index, name, value));
            }
        }
        ensure!(
            bytes.len() <= MAX_SETTINGS,
            "its settings for group {} are larger than 64 KiB",
            group.name
        );
        Ok(bytes)
    }
}

/// A subscriber that has been added to a chain.
struct Entry {
    subscription: Subscription,
    /// Identifies the subscriber to the workers. An edit keeps the id, so the subscriber keeps its
    /// instances.
    id: u32,
    /// A serial number that changes when the settings do, which tells a worker to send them to the
    /// subscriber's instances.
    revision: u32,
}

impl Entry {
    /// Adds the subscriber to one version's table. Settings for a stage that the version does not
    /// have are left out.
    fn add_to(&self, subscribers: &mut Subscribers, manifest: &Manifest) -> Result<()> {
        ensure!(
            manifest.instance != Sharing::Shared,
            "chain {} has one instance for everyone.\nSubscribers need `instance: per-client`.",
            manifest.name
        );
        let settings = manifest
            .groups
            .iter()
            .map(|group| self.subscription.encode_settings(group))
            .collect::<Result<_>>()
            .with_context(|| format!("subscriber {:?}", self.subscription.name))?;
        let subscriber = Subscriber { revision: self.revision, settings };
        subscribers.by_id.insert(self.id, Arc::new(subscriber));
        Ok(())
    }

    fn to_json(&self) -> Value {
        let Subscription { name, prefixes, given, .. } = &self.subscription;
        let given: Value = serde_json::from_str(given).unwrap_or_default();
        json!({"name": name, "prefixes": prefixes, "with": given})
    }
}

/// All of one chain's subscribers.
#[derive(Clone)]
pub(crate) struct Subscriptions {
    by_name: CowMap<Arc<str>, Arc<Entry>>,
    /// Maps each prefix to its subscriber's id.
    prefixes: Prefixes,
    /// The last number that was given out as an id or a revision.
    last_serial: u32,
}

impl Default for Subscriptions {
    fn default() -> Self {
        Self {
            by_name: CowMap::new(MAX_SUBSCRIBERS),
            prefixes: Prefixes::default(),
            last_serial: 0,
        }
    }
}

impl Subscriptions {
    pub(crate) fn id_of(&self, name: &str) -> Option<u32> {
        self.by_name.get(name).map(|entry| entry.id)
    }

    pub(crate) fn names_by_id(&self) -> HashMap<u32, String> {
        self.by_name.iter().map(|(name, entry)| (entry.id, name.to_string())).collect()
    }

    /// Adds a subscriber under a name that is free. `old` is the entry that had the name before the
    /// edit.
    fn add(&mut self, name: &str, new: Subscription, old: Option<&Entry>) -> Result<Arc<Entry>> {
        check_name("subscriber", name)?;
        ensure!(
            (1..=MAX_PREFIXES).contains(&new.prefixes.len()),
            "subscriber {name:?}: it needs 1 to {MAX_PREFIXES} prefixes"
        );
        // The id 0 is skipped, since it stands for a client that is no subscriber.
        self.last_serial = self.last_serial.wrapping_add(1).max(1);
        let id = old.map_or(self.last_serial, |old| old.id);
        let revision = match old {
            Some(old) if old.subscription.settings == new.settings => old.revision,
            _ => self.last_serial,
        };
        for prefix in &new.prefixes {
            if let Some(other_id) = self.prefixes.insert(prefix, id)
                && other_id != id
            {
                let other = self.by_name.iter().find(|(_, entry)| entry.id == other_id);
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

    /// Builds the workers' table for a new version of the chain. A subscriber that does not fit
    /// that version gets no settings there.
    pub(crate) fn encode_for(&self, manifest: &Manifest) -> UpdatedTable {
        let mut subscribers =
            Subscribers { prefixes: self.prefixes.clone(), ..Subscribers::default() };
        let mut first_error = None;
        for (_, entry) in self.by_name.iter() {
            first_error = first_error.or(entry.add_to(&mut subscribers, manifest).err());
        }
        UpdatedTable { subscribers, first_error }
    }

    /// A list of all the subscribers, sorted by name.
    pub(crate) fn list(&self) -> Value {
        let mut entries: Vec<_> = self.by_name.iter().collect();
        entries.sort_unstable_by_key(|&(name, _)| name);
        entries.into_iter().map(|(_, entry)| entry.to_json()).collect()
    }

    /// A list that holds the subscriber of this name, or is empty if there is none.
    pub(crate) fn show(&self, name: &str) -> Value {
        match self.by_name.get(name) {
            Some(entry) => json!([entry.to_json()]),
            None => json!([]),
        }
    }
}

/// An edit of one chain's subscribers. Its steps are taken in the order of the fields.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Edit {
    /// Start by removing all subscribers.
    replace: bool,
    /// The names of subscribers to remove, each of which must exist.
    remove: Vec<String>,
    /// Subscribers to add, each in the place of any that has its name.
    set: Vec<Subscription>,
    /// Records from the agent's store, in order. Each maps a name to a subscriber to set, or to
    /// null for a subscriber to remove if it exists.
    #[serde(default)]
    parts: Vec<BTreeMap<String, Option<Subscription>>>,
}

/// The net effect of one or more edits of a chain's subscribers. Only the end result has to be
/// valid, so one edit may give a subscriber a prefix that a later edit takes from another.
#[derive(Default)]
pub(crate) struct Draft {
    /// Whether all earlier subscribers are removed first.
    replace: bool,
    /// By name. `None` removes the subscriber.
    changes: BTreeMap<String, Option<Subscription>>,
}

impl Draft {
    /// Adds an edit. `before` is the chain's subscribers before the draft's first edit, and `chain`
    /// is its `tenant/name`, for errors.
    pub(crate) fn add(&mut self, chain: &str, before: &Subscriptions, edit: Edit) -> Result<()> {
        if edit.replace {
            *self = Self { replace: true, changes: BTreeMap::new() };
        }
        for name in edit.remove {
            let exists = match self.changes.get(&name) {
                Some(change) => change.is_some(),
                None => !self.replace && before.by_name.get(&*name).is_some(),
            };
            ensure!(
                exists,
                "chain {} has no subscriber {name:?}",
                chain.trim_start_matches("default/")
            );
            self.changes.insert(name, None);
        }
        for subscription in edit.set {
            self.changes.insert(subscription.name.clone(), Some(subscription));
        }
        for part in edit.parts {
            self.changes.extend(part);
        }
        Ok(())
    }

    /// Makes the changes on a copy of `before`. Fails if the result is not valid.
    pub(crate) fn apply(self, before: &Subscriptions) -> Result<Edited> {
        let Self { replace, changes } = self;
        let mut after = if replace {
            Subscriptions { last_serial: before.last_serial, ..Subscriptions::default() }
        } else {
            before.clone()
        };

        // Every changed subscriber is taken out before any is added, since a prefix may pass from
        // one subscriber to another.
        let mut removed_ids = Vec::new();
        for (name, change) in &changes {
            let Some(old) = after.by_name.remove(&**name) else { continue };
            for prefix in &old.subscription.prefixes {
                after.prefixes.remove(prefix);
            }
            if change.is_none() {
                removed_ids.push(old.id);
            }
        }
        let mut set = Vec::new();
        for (name, change) in changes {
            if let Some(new) = change {
                let old = before.by_name.get(&*name).map(Arc::as_ref);
                set.push(after.add(&name, new, old)?);
            }
        }
        ensure!(
            after.by_name.len() <= MAX_SUBSCRIBERS,
            "a chain may have {MAX_SUBSCRIBERS} subscribers"
        );
        Ok(Edited { subscriptions: after, replace, removed_ids, set })
    }
}

/// A chain's subscribers after a draft, and how they differ from those before it.
pub(crate) struct Edited {
    pub subscriptions: Subscriptions,
    /// Whether every earlier subscriber is gone, unless it is in `set`.
    replace: bool,
    removed_ids: Vec<u32>,
    /// The subscribers that were added or changed.
    set: Vec<Arc<Entry>>,
}

/// One version's table of subscribers, with an edit made.
pub(crate) struct UpdatedTable {
    pub subscribers: Subscribers,
    /// Why a subscriber does not fit the version, for the first that does not.
    pub first_error: Option<anyhow::Error>,
}

impl Edited {
    /// Returns one version's table with the edit made. A subscriber that does not fit the version
    /// keeps the settings that it had there.
    pub(crate) fn update(&self, old: &Subscribers, manifest: &Manifest) -> UpdatedTable {
        let mut new = if self.replace { Subscribers::default() } else { old.clone() };
        new.prefixes = self.subscriptions.prefixes.clone();
        for id in &self.removed_ids {
            new.by_id.remove(id);
        }
        let mut first_error = None;
        for entry in &self.set {
            let Err(error) = entry.add_to(&mut new, manifest) else { continue };
            first_error.get_or_insert(error);
            if let Some(kept) = old.by_id.get(&entry.id) {
                new.by_id.insert(entry.id, kept.clone());
            }
        }
        UpdatedTable { subscribers: new, first_error }
    }
}
