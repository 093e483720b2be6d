//! The addresses and ports that identify a flow. A gateway derives a `FlowKey` from each message,
//! and the lookup and the flow table are indexed by it.

use crate::Route;
use bytemuck::{Pod, Zeroable};
use mma::abi::Peer;
use std::hash::{Hash, Hasher};
use std::net::{IpAddr, Ipv6Addr};

/// A frame's VLAN ids, the outer first. An absent tag is 0.
pub(crate) type Vlans = [u16; 2];

/// Where an IPv4 address starts in its IPv6-mapped form.
pub(crate) const MAPPED_IPV4_AT: usize = 12;

/// Identifies a flow, and is the same for both of its directions.
///
/// IPv4 addresses are held in their IPv6-mapped form. For ping, the echo identifier stands in for
/// the client's port.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct FlowKey {
    pub client: [u8; 16],
    /// The service's address; or for a flow through a middlebox, that of whatever the client is
    /// talking to.
    pub service: [u8; 16],
    pub client_port: u16,
    pub service_port: u16,
    pub vlans: Vlans,
    /// The IP protocol number in the low byte, and the `THROUGH` flag.
    pub protocol: u16,
}

impl Hash for FlowKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(bytemuck::bytes_of(self));
    }
}

impl FlowKey {
    /// Set in `protocol` for a flow that passes through this host, and does not end on it.
    pub(crate) const THROUGH: u16 = 0x100;

    /// Whether the flow passes through this host, between the clients' link and the uplink, which
    /// leads to the rest of the network.
    pub fn is_through(&self) -> bool {
        self.protocol & Self::THROUGH != 0
    }

    /// Converts an address to the form in which a key holds it.
    pub fn octets(address: IpAddr) -> [u8; 16] {
        match address {
            IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
            IpAddr::V6(address) => address.octets(),
        }
    }

    pub fn client_address(&self) -> IpAddr {
        Ipv6Addr::from(self.client).to_canonical()
    }

    pub fn service_address(&self) -> IpAddr {
        Ipv6Addr::from(self.service).to_canonical()
    }

    /// Whether the flow is a TCP connection that ends on this host. TCP that passes through is not.
    pub fn is_tcp(&self) -> bool {
        self.protocol == libc::IPPROTO_TCP as u16
    }

    /// Describes the flow to a guest, as `struct fwp_peer`.
    pub fn peer(&self, route: &Route) -> Peer {
        let is_ipv4 = self.client_address().is_ipv4();
        // A guest gets an IPv4 address in the first four bytes, not in its mapped form.
        let for_guest = |mut address: [u8; 16]| {
            if is_ipv4 {
                address.copy_within(MAPPED_IPV4_AT.., 0);
                address[4..].fill(0);
            }
            address
        };
        Peer {
            address: for_guest(self.client),
            local_address: for_guest(self.service),
            port: self.client_port,
            local_port: self.service_port,
            mtu: route.mtu.min(u16::MAX.into()) as u16,
            ip_version: if is_ipv4 { 4 } else { 6 },
            protocol: self.protocol as u8,
        }
    }
}
