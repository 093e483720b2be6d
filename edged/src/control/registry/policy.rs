//! Builds the lookup's policy from the chain registry, and applies the operator's changes to it.
//!
//! The policy says which chain and client each packet belongs to. It holds each chain's rules and
//! subscribers, and the plugin. A policy is immutable: after any change, `publish` builds a new one
//! and has every worker swap it in.

use super::ChainRegistry;
use super::entry::{State, Version};
use crate::control::steering::{Change, Draft, Edit, Edited, Occasion, vale};
use crate::datapath::context::Directory;
use crate::datapath::worker::{Callee, PolicyUpdate, Worker};
use anyhow::Result;
use pool::Isolation;
use serde_json::Value;
use std::collections::HashMap;
use std::iter::repeat;
use std::sync::Arc;
use switch::lookup::{Policy, Rules, Subscribers};

/// The subscribers that one version is to have after an edit. `slot` identifies the version.
struct VersionSubscribers {
    slot: usize,
    subscribers: Subscribers,
}

fn rules_of(version: &Version) -> Rules {
    let manifest = &version.chain.manifest;
    Rules {
        sharing: manifest.instance,
        matches: manifest.matches.clone(),
        protocols: manifest.listen.iter().map(|listen| listen.protocol()).collect(),
        name: manifest.name.clone(),
        slot: version.slot as u32,
        subscribers: version.subscribers.clone(),
    }
}

impl ChainRegistry {
    /// Brings every worker up to date with the registry, and blocks until they all are. `changed`
    /// has the numbers of the chains whose versions or subscribers have changed.
    pub(super) fn publish(&mut self, changed: impl IntoIterator<Item = u32>) {
        let entries = changed.into_iter().filter_map(|number| self.chains.get(&number));
        let updates: Vec<_> = entries.flat_map(|entry| entry.version_updates()).collect();
        self.command(repeat(updates), Worker::update_versions);

        let rules = self
            .chains
            .iter()
            .filter_map(|(&number, entry)| Some((number, rules_of(entry.newest()?))))
            .collect();
        let shortest_deadline_ns =
            self.newest().filter_map(|chain| chain.manifest.deadline_ns).min();
        let has_processes = self.newest().any(|chain| chain.isolation == Isolation::Process);
        let update = PolicyUpdate {
            directory: self.directory(),
            policy: Arc::new(Policy { rules, plugin: self.plugin_editor.plugin.clone() }),
            shortest_deadline_ns,
            needs_priority: shortest_deadline_ns.is_some() && has_processes,
        };
        self.command(repeat(update), Worker::set_policy);
        if self.peers.is_running() {
            self.publish_key_spaces();
        }
    }

    fn directory(&self) -> Arc<Directory> {
        let callees = self.chains.values().filter_map(|entry| entry.newest()).map(|version| {
            let Version { chain, slot, .. } = version;
            let name = format!("{}/{}", chain.manifest.tenant, chain.manifest.name);
            (name, Callee { chain: chain.clone(), slot: *slot })
        });
        Arc::new(callees.collect())
    }

    /// In a host pool, tells the workers and the `peers` thread which key spaces and chains there are.
    pub(crate) fn publish_key_spaces(&mut self) {
        let updates = self.peers.publish(self.directory());
        self.command(updates, Worker::update_peer_port);
    }

    /// Stops the `peers` thread for a reload, and has the workers take all that it has queued for them.
    pub(crate) fn pause_peers(&mut self) {
        if self.peers.is_running() {
            self.peers.pause();
            self.command(repeat(()), Worker::drain_peer_port);
        }
    }

    /// Changes the plugin, its maps and the subscribers. Makes all of the changes, or none if any
    /// fails. Returns whether the change of plugin also went to the kernel, for a VALE switch.
    pub(crate) fn steer(&mut self, changes: Vec<Change>, occasion: Occasion) -> Result<bool> {
        self.check_can_change()?;
        // First everything that can fail, on copies.
        let mut plugin_editor = self.plugin_editor.clone();
        let changes_plugin = changes.iter().any(Change::concerns_plugin);
        let mut drafts = HashMap::<u32, Draft>::new();
        for change in changes {
            match change {
                Change::Plugin { name, object } => plugin_editor.load(name, &object.0)?,
                Change::NoPlugin => plugin_editor.plugin = None,
                Change::Map(edit) => plugin_editor.edit_map(&edit)?,
                Change::Subscribers { chain, edit } => {
                    let number = self.number_of(&chain)?;
                    let before = &self.chains[&number].subscriptions;
                    drafts.entry(number).or_default().add(&chain, before, edit)?;
                }
            }
        }
        let mut subscriptions_by_chain = HashMap::new();
        let mut subscribers_by_slot = Vec::new();
        for (number, draft) in drafts {
            let edited = draft.apply(&self.chains[&number].subscriptions)?;
            subscribers_by_slot.extend(self.encode_for_versions(number, &edited)?);
            subscriptions_by_chain.insert(number, edited.subscriptions);
        }
        let mode = &self.listeners.mode;
        let plugin = plugin_editor.plugin.as_ref();
        let is_in_kernel = match occasion {
            Occasion::HostStart => vale::install_at_start(plugin, mode)?,
            Occasion::Request if changes_plugin => vale::install(plugin, mode)?,
            Occasion::Request => false,
        };

        // Then the changes take effect.
        self.plugin_editor = plugin_editor;
        let mut old_subscribers = Vec::new();
        for VersionSubscribers { slot, subscribers } in subscribers_by_slot {
            let version = self.version(slot)?;
            old_subscribers
                .push(std::mem::replace(&mut version.subscribers, Arc::new(subscribers)));
        }
        let changed: Vec<_> = subscriptions_by_chain.keys().copied().collect();
        for (number, subscriptions) in subscriptions_by_chain {
            self.chains.entry(number).or_default().subscriptions = Arc::new(subscriptions);
        }
        self.publish(changed);
        // These references outlast the workers', so that no worker frees the old subscribers.
        drop(old_subscribers);
        Ok(is_in_kernel)
    }

    /// Returns each version's subscribers after the edit. The edit must fit the newest version and
    /// any that is waiting for its `switch`, but need not fit an older version, which takes no more
    /// new clients.
    fn encode_for_versions(&self, number: u32, edited: &Edited) -> Result<Vec<VersionSubscribers>> {
        let entry = &self.chains[&number];
        let mut encoded = Vec::new();
        for version in &entry.versions {
            let updated = edited.update(&version.subscribers, &version.chain.manifest);
            let must_fit = entry.is_newest(version.slot) || version.state == State::Waiting;
            if must_fit && let Some(error) = updated.first_error {
                return Err(error);
            }
            encoded
                .push(VersionSubscribers { slot: version.slot, subscribers: updated.subscribers });
        }
        Ok(encoded)
    }

    /// Fails if this edit of a chain's subscribers could not be made. Changes nothing.
    pub(crate) fn check_edit(&self, chain: &str, edit: Edit) -> Result<()> {
        let number = self.number_of(chain)?;
        let before = &self.chains[&number].subscriptions;
        let mut draft = Draft::default();
        draft.add(chain, before, edit)?;
        self.encode_for_versions(number, &draft.apply(before)?)?;
        Ok(())
    }

    pub(crate) fn list_subscribers(&self, chain: &str) -> Result<Value> {
        Ok(self.chains[&self.number_of(chain)?].subscriptions.list())
    }

    pub(crate) fn show_subscriber(&self, chain: &str, name: &str) -> Result<Value> {
        Ok(self.chains[&self.number_of(chain)?].subscriptions.show(name))
    }
}
