//! All that decides where a flow goes. It is never changed: a new one takes its place.

use super::{ClientKey, Match, Subscribers, Target, Verdict};
use crate::plugin::{self, Action, Answer, Plugin};
use crate::wire::{self, TCP, UDP};
use crate::{Arrival, Dropped, FlowKey};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::Arc;

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Sharing {
    PerClient,
    PerFlow,
    Shared,
}

/// What a lookup has to know of a chain.
pub struct Rules {
    pub sharing: Sharing,
    /// Only a middlebox has any.
    pub matches: Vec<Match>,
    /// Those that an endpoint listens for.
    pub protocols: Vec<u8>,
    /// The first in the alphabet wins among chains that fit a flow equally well.
    pub name: String,
    /// Where workers keep its newest version.
    pub slot: u32,
    pub subscribers: Arc<Subscribers>,
}

#[derive(Default)]
pub struct Policy {
    /// By the chain's number.
    pub rules: BTreeMap<u32, Rules>,
    pub plugin: Option<Plugin>,
}

impl Policy {
    fn chain_by_rules(&self, arrival: &Arrival) -> Option<u32> {
        if !arrival.key.is_through() {
            return Some(arrival.chain).filter(|&chain| chain != Arrival::UNCLAIMED);
        }
        let fits = self.rules.iter().filter_map(|(&chain, rules)| {
            let fit = rules.matches.iter().filter_map(|each| each.fit(&arrival.key)).max()?;
            Some((fit, std::cmp::Reverse(&rules.name), chain))
        });
        fits.max().map(|(.., chain)| chain)
    }

    pub(super) fn may_want(&self, key: &FlowKey) -> bool {
        let mut matches = self.rules.values().flat_map(|rules| &rules.matches);
        self.plugin.is_some() || matches.any(|each| each.fit_of_addresses(key).is_some())
    }

    /// `chosen` is the client's key, if a plugin gave one.
    pub(super) fn by_rules(&self, arrival: &Arrival, chosen: Option<plugin::Key>) -> Verdict {
        self.verdict(self.chain_by_rules(arrival), arrival, chosen)
    }

    pub(super) fn by_answer(&self, arrival: &Arrival, answer: &Answer) -> Verdict {
        match answer.action {
            Action::ByRules => self.by_rules(arrival, answer.key),
            Action::Chain(chain) if self.takes(chain, &arrival.key) => {
                self.verdict(Some(chain), arrival, answer.key)
            }
            Action::Chain(_) => Verdict::Drop(Dropped::NoChain),
            Action::Pass => Verdict::Pass,
            Action::Drop => Verdict::Drop(Dropped::Plugin),
        }
    }

    fn takes(&self, chain: u32, key: &FlowKey) -> bool {
        self.rules.get(&chain).is_some_and(|rules| match key.protocol as u8 {
            _ if key.is_through() => !rules.matches.is_empty(),
            protocol @ (TCP | UDP) => rules.protocols.contains(&protocol),
            _ => rules.protocols.contains(&wire::ICMP),
        })
    }

    fn verdict(
        &self,
        chain: Option<u32>,
        arrival: &Arrival,
        chosen: Option<plugin::Key>,
    ) -> Verdict {
        let Some(chain) = chain else { return Verdict::Pass };
        let Some(rules) = self.rules.get(&chain) else { return Verdict::Drop(Dropped::NoChain) };
        let (key, slot) = (&arrival.key, rules.slot);
        let subscriber = rules.subscribers.prefixes.find(key.client_address());
        let own = FlowKey { vlans: key.vlans, ..FlowKey::default() };
        let mut client = match (rules.sharing, chosen) {
            (Sharing::Shared, _) => {
                return Verdict::Chain(Target { chain, slot, client: ClientKey::of(&[], 0) });
            }
            (_, Some(chosen)) => ClientKey::of(&chosen, ClientKey::CHOSEN),
            (Sharing::PerFlow, _) => ClientKey::of(bytemuck::bytes_of(key), ClientKey::FLOW),
            _ if subscriber.is_some() => ClientKey::of(bytemuck::bytes_of(&own), 0),
            _ => ClientKey::of(bytemuck::bytes_of(&FlowKey { client: key.client, ..own }), 0),
        };
        client.subscriber = subscriber.unwrap_or(0);
        Verdict::Chain(Target { chain, slot, client })
    }
}
