//! Which chain listens for which traffic. The packet gateway looks each packet up in `Claims`, and
//! socket mode binds a `Listener` for each `Claim`.

use ahash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};
use std::net::IpAddr;

/// An address, protocol and port that a chain listens on. The port is 0 for ICMP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Claim {
    pub address: IpAddr,
    pub protocol: u8,
    pub port: u16,
}

impl Claim {
    /// Whether a socket on this claim's address would get all the traffic of the other claim. `::`
    /// takes IPv4 too.
    pub fn covers(&self, other: &Self) -> bool {
        let is_wildcard_for_other =
            self.address.is_unspecified() && (self.address.is_ipv6() || other.address.is_ipv4());
        (self.protocol, self.port) == (other.protocol, other.port)
            && (self.address == other.address || is_wildcard_for_other)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.covers(other) || other.covers(self)
    }
}

/// All of a host's claims. It is collected from pairs of a claim and its chain's number.
pub struct Claims {
    /// The number of the chain that holds each claim.
    pub(crate) chains: HashMap<Claim, u32>,
    /// The addresses in those claims, for which the gateway answers ARP and neighbour
    /// solicitations.
    pub(crate) addresses: HashSet<IpAddr>,
}

impl FromIterator<(Claim, u32)> for Claims {
    fn from_iter<T: IntoIterator<Item = (Claim, u32)>>(claims: T) -> Self {
        let chains: HashMap<_, _> = claims.into_iter().collect();
        Self { addresses: chains.keys().map(|claim| claim.address).collect(), chains }
    }
}
