//! Which chain listens for which traffic.

use ahash::{HashMap, HashSet};
use std::net::IpAddr;

/// The traffic that a chain gets. The port is 0 for ICMP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Claim {
    pub address: IpAddr,
    pub protocol: u8,
    pub port: u16,
}

/// Which chain listens for what.
pub struct Claims {
    pub(crate) chains: HashMap<Claim, u32>,
    pub(crate) addresses: HashSet<IpAddr>,
}

impl FromIterator<(Claim, u32)> for Claims {
    fn from_iter<T: IntoIterator<Item = (Claim, u32)>>(claims: T) -> Self {
        let chains: HashMap<_, _> = claims.into_iter().collect();
        Self { addresses: chains.keys().map(|claim| claim.address).collect(), chains }
    }
}
