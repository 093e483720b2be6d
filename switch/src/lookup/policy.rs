//! Everything that decides where a flow goes: each chain's rules and subscribers, and the plugin.
//!
//! Workers share a `Policy`, and it is never changed: a new policy takes its place.

use super::{Match, Subscribers};
use crate::client_key::{ClientKey, Origin};
use crate::plugin::{Action, Answer, ChosenKey, Plugin};
use crate::wire::{ICMP, TCP, UDP};
use crate::{Arrival, Dropped, FlowKey};
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

/// Which of a chain's flows share an instance: `instance` in chain.yaml.
#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Sharing {
    PerClient,
    PerFlow,
    Shared,
    /// Only calls from other chains reach such a chain, and each call names its key.
    PerKey,
}

/// The chain and the client that a message is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Target {
    /// The chain's number.
    pub chain: u32,
    /// The index of the chain's shard among a worker's shards, from `Rules::slot`.
    pub slot: u32,
    pub client: ClientKey,
}

/// What to do with a message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Chain(Target),
    /// No chain wants the message. The gateway forwards a message that is on its way to another
    /// link.
    Pass,
    Drop(Dropped),
}

/// What the lookup has to know of one chain.
pub struct Rules {
    pub sharing: Sharing,
    /// The passing traffic that a middlebox takes. It is empty for a service.
    pub matches: Vec<Match>,
    /// The IP protocols that a service listens for.
    pub protocols: Vec<u8>,
    /// Breaks ties: among chains that fit a flow equally well, the first in the alphabet wins.
    pub name: String,
    /// The index at which each worker keeps its shard of the chain's newest version.
    pub slot: u32,
    pub subscribers: Arc<Subscribers>,
}

impl Rules {
    /// Whether the chain can handle this kind of flow, which a plugin's choice does not guarantee.
    fn can_take(&self, key: &FlowKey) -> bool {
        if key.is_through() {
            return !self.matches.is_empty();
        }
        match key.protocol as u8 {
            protocol @ (TCP | UDP) => self.protocols.contains(&protocol),
            _ => self.protocols.contains(&ICMP),
        }
    }

    /// Returns the key of the client that a flow belongs to. `chosen` is the key that the plugin
    /// gave, if any.
    fn client_of(&self, flow: &FlowKey, chosen: Option<ChosenKey>) -> ClientKey {
        let subscriber = self.subscribers.prefixes.find(flow.client_address());
        let mut client = match (self.sharing, chosen) {
            (Sharing::Shared, _) => return ClientKey::of_shared(),
            (_, Some(chosen)) => ClientKey::new(&chosen, Origin::Plugin),
            (Sharing::PerFlow | Sharing::PerKey, None) => {
                ClientKey::new(bytemuck::bytes_of(flow), Origin::Flow)
            }
            (Sharing::PerClient, None) => {
                // All of a subscriber's addresses are one client, so the address is left out.
                let client = if subscriber.is_some() { [0; 16] } else { flow.client };
                ClientKey::of_address(&FlowKey { client, ..*flow })
            }
        };
        client.subscriber = subscriber.unwrap_or(0);
        client
    }
}

#[derive(Default)]
pub struct Policy {
    /// By the chain's number.
    pub rules: BTreeMap<u32, Rules>,
    pub plugin: Option<Plugin>,
}

impl Policy {
    /// Returns the number of the service that listens for the message, or of the middlebox whose
    /// rules fit the message most closely.
    fn chain_by_rules(&self, arrival: &Arrival) -> Option<u32> {
        if !arrival.key.is_through() {
            return (arrival.chain != Arrival::UNCLAIMED).then_some(arrival.chain);
        }
        let candidates = self.rules.iter().filter_map(|(&chain, rules)| {
            let fit = rules.matches.iter().filter_map(|rule| rule.fit(&arrival.key)).max()?;
            Some((fit, Reverse(&rules.name), chain))
        });
        let (_fit, _name, chain) = candidates.max()?;
        Some(chain)
    }

    /// Whether a middlebox might want a packet between these addresses. A plugin might want any.
    pub(super) fn may_want(&self, addresses: &FlowKey) -> bool {
        let mut matches = self.rules.values().flat_map(|rules| &rules.matches);
        self.plugin.is_some() || matches.any(|rule| rule.address_fit(addresses).is_some())
    }

    /// The verdict of the chains' own rules. `chosen` is the client's key, if a plugin gave one.
    pub(super) fn by_rules(&self, arrival: &Arrival, chosen: Option<ChosenKey>) -> Verdict {
        match self.chain_by_rules(arrival) {
            Some(chain) => self.for_chain(chain, &arrival.key, chosen),
            None => Verdict::Pass,
        }
    }

    /// The verdict that follows from a plugin's answer.
    pub(super) fn by_answer(&self, arrival: &Arrival, answer: &Answer) -> Verdict {
        let flow = &arrival.key;
        let can_take = |chain| self.rules.get(&chain).is_some_and(|rules| rules.can_take(flow));
        match answer.action {
            Action::ByRules => self.by_rules(arrival, answer.key),
            Action::Chain(chain) if can_take(chain) => self.for_chain(chain, flow, answer.key),
            Action::Chain(_) => Verdict::Drop(Dropped::NoChain),
            Action::Pass => Verdict::Pass,
            Action::Drop => Verdict::Drop(Dropped::Plugin),
        }
    }

    fn for_chain(&self, chain: u32, flow: &FlowKey, chosen: Option<ChosenKey>) -> Verdict {
        let Some(rules) = self.rules.get(&chain) else { return Verdict::Drop(Dropped::NoChain) };
        Verdict::Chain(Target { chain, slot: rules.slot, client: rules.client_of(flow, chosen) })
    }
}
