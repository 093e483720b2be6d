//! The addresses and ports that identify a flow.

use crate::Route;
use bytemuck::{Pod, Zeroable};
use mma::abi::Peer;
use std::hash::{Hash, Hasher};
use std::net::{IpAddr, Ipv6Addr};

/// IPv4 addresses are held in their IPv6-mapped form. For ping, the identifier is the client's port.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct FlowKey {
    pub client: [u8; 16],
    pub service: [u8; 16],
    pub client_port: u16,
    pub service_port: u16,
    pub vlans: [u16; 2],
    /// The IP protocol number, and `THROUGH`.
    pub protocol: u16,
}

impl Hash for FlowKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(bytemuck::bytes_of(self));
    }
}

impl FlowKey {
    /// Marks a flow that passes through a middlebox. Its service is the remote end.
    pub(crate) const THROUGH: u16 = 0x100;

    pub fn is_through(&self) -> bool {
        self.protocol & Self::THROUGH != 0
    }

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

    /// Whether it is a TCP connection that ends on this host.
    pub fn is_tcp(&self) -> bool {
        self.protocol == libc::IPPROTO_TCP as u16
    }

    pub fn peer(&self, route: &Route) -> Peer {
        let v4 = self.client_address().is_ipv4();
        let for_guest = |mut address: [u8; 16]| {
            if v4 {
                address.copy_within(12.., 0);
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
            ip_version: if v4 { 4 } else { 6 },
            protocol: self.protocol as u8,
        }
    }
}
