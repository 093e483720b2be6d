//! What the registry takes from an older daemon in a reload, besides the versions themselves.

use super::ChainRegistry;
use crate::control::steering::{PluginEditor, Subscriptions};
use std::sync::Arc;

impl ChainRegistry {
    /// Each chain's subscribers, with the chain's number.
    pub(crate) fn subscriptions(&self) -> impl Iterator<Item = (u32, &Subscriptions)> {
        self.chains.iter().map(|(&number, entry)| (number, &*entry.subscriptions))
    }

    /// Takes the plugin, and the subscribers of the chains whose versions are about to be added. A
    /// VALE switch has the plugin already.
    pub(crate) fn inherit_steering(
        &mut self,
        plugin_editor: PluginEditor,
        subscriptions: Vec<(u32, Subscriptions)>,
    ) {
        self.is_inheriting = true;
        self.plugin_editor = plugin_editor;
        for (number, subscriptions) in subscriptions {
            self.chains.entry(number).or_default().subscriptions = Arc::new(subscriptions);
        }
        self.publish([]);
    }

    /// Comes once all of the older daemon's versions have been added.
    pub(crate) fn finish_inheriting(&mut self) {
        self.is_inheriting = false;
        self.chains.retain(|_, entry| !entry.versions.is_empty());
    }
}
