//! Sends each instance the stage settings of its subscriber, when the instance starts and when the
//! settings change.

use crate::datapath::instances::Instance;
use mma::abi::{self, Header};
use std::sync::Arc;
use switch::lookup::Subscribers;

/// One subscriber's settings. A client that is no subscriber has revision 0, and an empty
/// `by_group`.
#[derive(Default)]
pub struct Settings<'a> {
    /// A serial number that changes whenever the subscriber's settings do.
    pub revision: u32,
    /// The encoded settings, indexed by group.
    pub by_group: &'a [Vec<u8>],
}

pub struct SubscriberSettings {
    subscribers: Arc<Subscribers>,
    groups: usize,
}

impl SubscriberSettings {
    pub fn new(subscribers: Arc<Subscribers>, groups: usize) -> Self {
        Self { subscribers, groups }
    }

    /// Takes a new table of subscribers, and returns whether it differs from the old. Another
    /// thread must still hold the old table, since a worker may not free memory.
    pub fn replace(&mut self, subscribers: &Arc<Subscribers>) -> bool {
        if Arc::ptr_eq(&self.subscribers, subscribers) {
            return false;
        }
        self.subscribers = subscribers.clone();
        true
    }

    pub fn of(&self, instance: &Instance) -> Settings<'_> {
        match self.subscribers.get(instance.client.subscriber) {
            Some(own) => Settings { revision: own.revision, by_group: &own.settings },
            None => Settings::default(),
        }
    }

    /// Whether the subscriber's settings are not those that the instance was last sent.
    pub fn have_changed_for(&self, instance: &Instance) -> bool {
        instance.settings.revision != self.of(instance).revision
    }

    /// Sends an outdated instance its settings. If an inbox has no room, the instance stays
    /// outdated, and its next turn tries again.
    pub fn send_if_outdated(&self, instance: &mut Instance) {
        if !instance.settings.is_outdated {
            return;
        }
        let Settings { revision, by_group } = self.of(instance);
        let Some(pipeline) = instance.location.sandboxes_mut() else { return };
        let body = |group: usize| by_group.get(group).map_or(&[][..], Vec::as_slice);
        if pipeline
            .push_to_groups(0..self.groups, Header::new(abi::EVENT_SETTINGS, 0), body)
            .is_ok()
        {
            instance.settings.revision = revision;
            instance.settings.is_outdated = false;
        }
    }
}
