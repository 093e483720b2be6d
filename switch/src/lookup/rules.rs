//! A middlebox's `match` rules. When several rules match a flow, the policy picks the most
//! specific.

use crate::FlowKey;
use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::net::IpAddr;

/// An inclusive range, `(first, last)`, as a bundle's copy of chain.yaml stores it.
type Range = (u16, u16);

/// One rule. A flow must fit an entry of every list, except that an empty list fits any flow.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Match {
    pub protocols: Vec<Range>,
    pub clients: Vec<IpNet>,
    pub remotes: Vec<IpNet>,
    /// The TCP or UDP ports at the remote end, which is the one that the client talks to.
    pub ports: Vec<Range>,
    pub client_ports: Vec<Range>,
    /// The ids of the outer VLAN tag, where 0 means untagged.
    pub vlans: Vec<Range>,
}

/// How specifically a rule matches a flow. The greater fit wins, and the fields are compared in
/// order: a longer prefix is greater, and so is a narrower range.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Fit {
    addresses: AddressFit,
    port_range: Reverse<u16>,
    client_port_range: Reverse<u16>,
    protocol_range: Reverse<u16>,
}

/// The part of a `Fit` that can be known from a fragment.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct AddressFit {
    client_prefix_len: u8,
    vlan_range: Reverse<u16>,
    remote_prefix_len: u8,
}

/// The length of the longest prefix that contains the address. An empty list counts as a /0.
fn longest_prefix(prefixes: &[IpNet], address: IpAddr) -> Option<u8> {
    if prefixes.is_empty() {
        return Some(0);
    }
    prefixes.iter().filter(|prefix| prefix.contains(&address)).map(IpNet::prefix_len).max()
}

/// The width of the narrowest range that contains the number. An empty list counts as the widest.
fn narrowest_range(ranges: &[Range], number: u16) -> Option<Reverse<u16>> {
    if ranges.is_empty() {
        return Some(Reverse(u16::MAX));
    }
    let containing = ranges.iter().filter(|&&(first, last)| (first..=last).contains(&number));
    containing.map(|(first, last)| last - first).min().map(Reverse)
}

/// Whether some value fits both lists, given a test of two entries. An empty list fits any value.
fn lists_overlap<T>(one: &[T], other: &[T], overlap: impl Fn(&T, &T) -> bool) -> bool {
    one.is_empty() || other.is_empty() || one.iter().any(|a| other.iter().any(|b| overlap(a, b)))
}

fn ranges_overlap(one: &[Range], other: &[Range]) -> bool {
    lists_overlap(one, other, |(a_first, a_last), (b_first, b_last)| {
        a_first <= b_last && b_first <= a_last
    })
}

/// Whether some address within `family`, the /0 of one IP version, fits both lists.
fn prefixes_overlap(one: &[IpNet], other: &[IpNet], family: IpNet) -> bool {
    let nested = |a: &IpNet, b: &IpNet| family.contains(a) && (a.contains(b) || b.contains(a));
    // If one list is empty, the other must still have a prefix of this family.
    lists_overlap(one, other, nested)
        && lists_overlap(one, &[family], nested)
        && lists_overlap(other, &[family], nested)
}

impl Match {
    /// How specifically the rule matches the flow's addresses and VLAN, if it does.
    pub(super) fn address_fit(&self, key: &FlowKey) -> Option<AddressFit> {
        let [outer_vlan, _] = key.vlans;
        Some(AddressFit {
            client_prefix_len: longest_prefix(&self.clients, key.client_address())?,
            vlan_range: narrowest_range(&self.vlans, outer_vlan)?,
            remote_prefix_len: longest_prefix(&self.remotes, key.service_address())?,
        })
    }

    /// How specifically the rule matches the flow, if it does.
    pub fn fit(&self, key: &FlowKey) -> Option<Fit> {
        let ip_protocol = key.protocol as u8;
        Some(Fit {
            addresses: self.address_fit(key)?,
            port_range: narrowest_range(&self.ports, key.service_port)?,
            client_port_range: narrowest_range(&self.client_ports, key.client_port)?,
            protocol_range: narrowest_range(&self.protocols, ip_protocol.into())?,
        })
    }

    /// Whether some flow matches both rules.
    pub fn overlaps(&self, other: &Self) -> bool {
        // Both ends of a flow have the same IP version.
        let families = [IpNet::V4(Ipv4Net::default()), IpNet::V6(Ipv6Net::default())];
        let addresses_overlap = |family| {
            prefixes_overlap(&self.clients, &other.clients, family)
                && prefixes_overlap(&self.remotes, &other.remotes, family)
        };
        ranges_overlap(&self.protocols, &other.protocols)
            && ranges_overlap(&self.ports, &other.ports)
            && ranges_overlap(&self.client_ports, &other.client_ports)
            && ranges_overlap(&self.vlans, &other.vlans)
            && families.into_iter().any(addresses_overlap)
    }

    /// The number of entries in the rule's longest list.
    pub fn longest_list(&self) -> usize {
        let lengths = [
            self.protocols.len(),
            self.clients.len(),
            self.remotes.len(),
            self.ports.len(),
            self.client_ports.len(),
            self.vlans.len(),
        ];
        lengths.into_iter().fold(0, usize::max)
    }
}
