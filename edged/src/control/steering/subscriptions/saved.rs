//! A chain's subscribers in the form in which a daemon hands them to its successor. They keep their
//! ids and revisions, which their instances refer to.

use super::{Entry, Setting, Subscription, Subscriptions};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use std::sync::Arc;

#[derive(Serialize, Deserialize)]
pub(crate) struct SavedSubscriptions {
    subscribers: Vec<SavedEntry>,
    last_serial: u32,
}

#[derive(Serialize, Deserialize)]
struct SavedEntry {
    name: String,
    id: u32,
    revision: u32,
    prefixes: Box<[IpNet]>,
    stages: Vec<StageSettings>,
    given: Box<str>,
}

#[derive(Serialize, Deserialize)]
struct StageSettings {
    stage: String,
    /// Names and values.
    settings: Vec<(String, String)>,
}

impl SavedEntry {
    fn of(&Entry { ref subscription, id, revision }: &Entry) -> Self {
        let Subscription { name, prefixes, settings, given } = subscription;
        let stages = settings.chunk_by(|one, next| one.stage == next.stage).map(|of_stage| {
            let settings =
                of_stage.iter().map(|setting| (setting.name.clone(), setting.value.clone()));
            StageSettings { stage: of_stage[0].stage.to_string(), settings: settings.collect() }
        });
        let (name, prefixes, given) = (name.clone(), prefixes.clone(), given.clone());
        Self { name, id, revision, prefixes, stages: stages.collect(), given }
    }

    fn into_entry(self) -> Entry {
        let Self { name, id, revision, prefixes, stages, given } = self;
        let settings = stages.into_iter().flat_map(|StageSettings { stage, settings }| {
            let stage = Arc::<str>::from(stage);
            settings.into_iter().map(move |(name, value)| Setting {
                stage: stage.clone(),
                name,
                value,
            })
        });
        let subscription = Subscription { name, prefixes, settings: settings.collect(), given };
        Entry { subscription, id, revision }
    }
}

impl Subscriptions {
    pub(crate) fn save(&self) -> SavedSubscriptions {
        let subscribers = self.by_name.iter().map(|(_, entry)| SavedEntry::of(entry)).collect();
        SavedSubscriptions { subscribers, last_serial: self.last_serial }
    }
}

impl From<SavedSubscriptions> for Subscriptions {
    fn from(SavedSubscriptions { subscribers, last_serial }: SavedSubscriptions) -> Self {
        let mut all = Self { last_serial, ..Self::default() };
        for entry in subscribers.into_iter().map(SavedEntry::into_entry) {
            for prefix in &entry.subscription.prefixes {
                all.prefixes.insert(prefix, entry.id);
            }
            all.by_name.insert(entry.subscription.name.as_str().into(), Arc::new(entry));
        }
        all
    }
}
