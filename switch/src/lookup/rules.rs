//! What middleboxes match, and which of several that match a flow gets it.

use crate::FlowKey;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::net::IpAddr;

/// The first and the last.
type Range = (u16, u16);

/// A flow must fit one entry of each list that is not empty.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Match {
    pub protocols: Vec<Range>,
    pub clients: Vec<IpNet>,
    pub remotes: Vec<IpNet>,
    /// At the remote end.
    pub ports: Vec<Range>,
    pub client_ports: Vec<Range>,
    /// The outer tag's; 0 is none.
    pub vlans: Vec<Range>,
}

/// The length of the longest prefix that holds the address.
fn longest(prefixes: &[IpNet], address: IpAddr) -> Option<u8> {
    let holding = prefixes.iter().filter(|prefix| prefix.contains(&address));
    holding.map(IpNet::prefix_len).max().or(prefixes.is_empty().then_some(0))
}

/// The width of the narrowest range that holds the number.
fn narrowest(ranges: &[Range], number: u16) -> Option<Reverse<u16>> {
    let holding = ranges.iter().filter(|&&(first, last)| (first..=last).contains(&number));
    holding
        .map(|(first, last)| last - first)
        .min()
        .or(ranges.is_empty().then_some(u16::MAX))
        .map(Reverse)
}

fn meet<T>(one: &[T], other: &[T], overlap: impl Fn(&T, &T) -> bool) -> bool {
    one.is_empty() || other.is_empty() || one.iter().any(|a| other.iter().any(|b| overlap(a, b)))
}

impl Match {
    pub(super) fn fit_of_addresses(&self, key: &FlowKey) -> Option<impl Ord + use<>> {
        Some((
            longest(&self.clients, key.client_address())?,
            narrowest(&self.vlans, key.vlans[0])?,
            longest(&self.remotes, key.service_address())?,
        ))
    }

    /// How closely it fits the flow, if at all. The greatest wins.
    pub fn fit(&self, key: &FlowKey) -> Option<impl Ord + use<>> {
        Some((
            self.fit_of_addresses(key)?,
            narrowest(&self.ports, key.service_port)?,
            narrowest(&self.client_ports, key.client_port)?,
            narrowest(&self.protocols, key.protocol & 0xff)?,
        ))
    }

    /// Whether some flow fits both.
    pub fn overlaps(&self, other: &Self) -> bool {
        let ranges = |a: &Range, b: &Range| a.0 <= b.1 && b.0 <= a.1;
        let in_family = |v4: bool| {
            let prefixes = |one: &[IpNet], other: &[IpNet]| {
                let any =
                    if v4 { IpNet::V4(Default::default()) } else { IpNet::V6(Default::default()) };
                let nested =
                    |a: &IpNet, b: &IpNet| any.contains(a) && (a.contains(b) || b.contains(a));
                meet(one, other, nested) && meet(one, &[any], nested) && meet(other, &[any], nested)
            };
            prefixes(&self.clients, &other.clients) && prefixes(&self.remotes, &other.remotes)
        };
        meet(&self.protocols, &other.protocols, ranges)
            && meet(&self.ports, &other.ports, ranges)
            && meet(&self.client_ports, &other.client_ports, ranges)
            && meet(&self.vlans, &other.vlans, ranges)
            && (in_family(true) || in_family(false))
    }

    pub fn longest_list(&self) -> usize {
        let ranges = [&self.protocols, &self.ports, &self.client_ports, &self.vlans].map(Vec::len);
        ranges.into_iter().fold(self.clients.len().max(self.remotes.len()), usize::max)
    }
}
