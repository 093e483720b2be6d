//! The operator's edits of the lookup's policy, and how a new policy gets to the workers.

use super::{ChainRegistry, State};
use crate::control::steering::{Change, Draft, Edit, Edited};
use crate::datapath::worker::{CommandQueue, PolicyUpdate, Worker};
use anyhow::Result;
use pool::Isolation;
use serde_json::Value;
use std::collections::HashMap;
use std::iter::repeat;
use std::sync::Arc;
use switch::lookup::{Policy, Rules, Subscribers};

impl ChainRegistry {
    /// Returns once every worker follows the registry. These chains' versions have changed.
    pub(super) fn publish(&mut self, changed: impl IntoIterator<Item = u32>) {
        let changed = changed.into_iter().filter_map(|number| self.chains.get(&number));
        let standings: Vec<_> = changed.flat_map(|lineage| lineage.standings()).collect();
        CommandQueue::run_on_each(
            &mut self.command_queues,
            repeat(standings),
            Worker::update_versions,
        );

        let rules = self.chains.iter().filter_map(|(&number, lineage)| {
            let version = lineage.newest()?;
            let manifest = &version.chain.manifest;
            let rules = Rules {
                sharing: manifest.instance,
                matches: manifest.matches.clone(),
                protocols: manifest.listen.iter().map(|it| it.protocol_and_port().0).collect(),
                name: manifest.name.clone(),
                slot: version.slot as u32,
                subscribers: version.subscribers.clone(),
            };
            Some((number, rules))
        });
        let policy =
            Arc::new(Policy { rules: rules.collect(), plugin: self.editor.plugin.clone() });
        let shortest_ns = self.newest().filter_map(|chain| chain.manifest.deadline_ns).min();
        let needs_priority =
            shortest_ns.is_some() && self.newest().any(|it| it.isolation == Isolation::Process);
        CommandQueue::run_on_each(
            &mut self.command_queues,
            repeat(PolicyUpdate { policy, shortest_deadline_ns: shortest_ns, needs_priority }),
            Worker::set_policy,
        );
    }

    /// Makes all of the changes or none. Returns whether the plugin was also put in the kernel.
    pub(crate) fn steer(&mut self, changes: Vec<Change>, is_start: bool) -> Result<bool> {
        let (mut editor, mut concerns_plugin) = (self.editor.clone(), false);
        let mut drafts = HashMap::<u32, Draft>::new();
        for change in changes {
            concerns_plugin |= !matches!(change, Change::Subscribers { .. });
            match change {
                Change::Plugin { name, object } => editor.load_plugin(name, &object.0)?,
                Change::NoPlugin => editor.plugin = None,
                Change::Map { name, replace, remove, set } => {
                    editor.edit_map(&name, replace, &remove, &set)?
                }
                Change::Subscribers { chain, edit } => {
                    let number = self.number_of(&chain)?;
                    let before = &self.chains[&number].subscriptions;
                    drafts.entry(number).or_default().add(&chain, before, edit)?;
                }
            }
        }
        let (mut edited, mut encoded) = (HashMap::new(), Vec::new());
        for (number, draft) in drafts {
            let outcome = draft.apply(&self.chains[&number].subscriptions)?;
            encoded.extend(self.encode(number, &outcome)?);
            edited.insert(number, outcome.subscriptions);
        }
        let mode = &self.listeners.mode;
        let in_kernel = match is_start {
            true => editor.start_in_vale(mode)?,
            false => concerns_plugin && editor.install_in_vale(mode)?,
        };

        self.editor = editor;
        let mut replaced = Vec::new();
        for (slot, subscribers) in encoded {
            replaced
                .push(std::mem::replace(&mut self.version(slot)?.subscribers, subscribers.into()));
        }
        let numbers: Vec<_> = edited.keys().copied().collect();
        for (number, subscriptions) in edited {
            self.chains.entry(number).or_default().subscriptions = subscriptions.into();
        }
        self.publish(numbers);
        drop(replaced); // here, and not by a worker
        Ok(in_kernel)
    }

    /// For each version's slot. The edit need not fit a version that takes no new clients.
    fn encode(&self, number: u32, edited: &Edited) -> Result<Vec<(usize, Subscribers)>> {
        let (lineage, mut encoded) = (&self.chains[&number], Vec::new());
        let newest = lineage.newest().map(|version| version.slot);
        for version in &lineage.versions {
            let (subscribers, fits) = edited.update(&version.subscribers, &version.chain.manifest);
            if Some(version.slot) == newest || version.state == State::Waiting {
                fits?;
            }
            encoded.push((version.slot, subscribers));
        }
        Ok(encoded)
    }

    /// Only finds out whether the edit could be made.
    pub(crate) fn try_edit(&self, name: &str, edit: Edit) -> Result<()> {
        let (number, mut draft) = (self.number_of(name)?, Draft::default());
        let before = &self.chains[&number].subscriptions;
        draft.add(name, before, edit)?;
        self.encode(number, &draft.apply(before)?).map(drop)
    }

    pub(crate) fn list_subscribers(&self, name: &str) -> Result<Value> {
        Ok(self.chains[&self.number_of(name)?].subscriptions.list())
    }

    pub(crate) fn show_subscriber(&self, chain: &str, name: &str) -> Result<Value> {
        Ok(self.chains[&self.number_of(chain)?].subscriptions.show(name))
    }
}
