//! Keeps instances in step with their subscribers' settings.

use super::{Service, WorkerContext};
use mma::abi::{self, Header};
use std::sync::Arc;
use switch::lookup::{ClientKey, Subscribers};

/// Their revision, and those of each group.
pub(super) fn of<'a>(subscribers: &'a Subscribers, client: &ClientKey) -> (u32, &'a [Vec<u8>]) {
    subscribers.get(client.subscriber).map_or((0, &[]), |it| (it.revision, &it.settings))
}

impl Service {
    /// Whoever made the old ones must still hold them, so that this frees nothing. A parked instance
    /// gets the new ones when it wakes.
    pub fn adopt(&mut self, subscribers: &Arc<Subscribers>, context: &mut WorkerContext) {
        if Arc::ptr_eq(&self.subscribers, subscribers) {
            return;
        }
        self.subscribers = subscribers.clone();
        let end = self.instances.iter().next_back().map_or(0, |(id, _)| id + 1);
        for id in 0..end {
            let Some(instance) = self.instances.get_mut(id) else { continue };
            if instance.pipeline.is_some()
                && instance.revision != of(subscribers, &instance.client).0
            {
                instance.outdated = true;
                self.update_settings(id as u32);
                self.enqueue(id as u32, context);
            }
        }
    }

    /// If an inbox has no room, they stay outdated until the instance's next turn.
    pub(super) fn update_settings(&mut self, id: u32) {
        let instance = &mut self.instances[id as usize];
        let Some(pipeline) = instance.pipeline.as_mut().filter(|_| instance.outdated) else {
            return;
        };
        let (revision, settings) = of(&self.subscribers, &instance.client);
        let body = |group: usize| settings.get(group).map_or(&[][..], Vec::as_slice);
        if pipeline
            .tell(0..self.chain.templates.len(), Header::new(abi::EVENT_SETTINGS, 0), body)
            .is_ok()
        {
            (instance.revision, instance.outdated) = (revision, false);
        }
    }
}
