//! The host's listening sockets, in socket mode.
//!
//! A claim's sockets are *in force* while the workers read them for a chain. Before that they may be
//! *reserved*: bound early in a start, or inherited in a reload. Clients then wait in their queues.
//!
//! A reload may change the host's addresses, and an inherited socket on a former address is *stale*.
//!
//! | The stale socket is | For example | What happens |
//! | --- | --- | --- |
//! | Apart from the new addresses | 10.0.0.1 to 10.0.0.2 | It closes with the old daemon. |
//! | Within a new address | 10.0.0.1 to 0.0.0.0 | It stays in force beside the new socket. |
//! | Around a new address | 0.0.0.0 to 10.0.0.1 | It serves until the reload has committed, since the new socket would take the old daemon's clients. |

use crate::control::claims::ClaimTable;
use anyhow::{Context, Result, anyhow};
use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use switch::{Claim, ListeningSockets, MAX_LISTENERS, Part};

pub(crate) struct Sockets {
    /// The addresses on which the host is to listen.
    addresses: Vec<IpAddr>,
    held: HashMap<Claim, Held>,
}

/// The sockets of one claim.
pub(crate) struct Held {
    pub sockets: ListeningSockets,
    /// The index of their listener in every worker's gateway, which the routes of UDP flows name.
    /// Reserved sockets have one if they were in force in the daemon that they came from.
    pub index: Option<usize>,
    /// The number of the chain for which they are in force, or `None` while they are reserved.
    chain: Option<u32>,
    /// The workers' listeners are out of date.
    has_grown: bool,
    /// The sockets are stale, and are to be released although they overlap a claim.
    is_replaced: bool,
}

/// The sockets for a new claim, which no worker reads yet.
pub(crate) struct Bound {
    claim: Claim,
    sockets: ListeningSockets,
}

/// What `Sockets::apply` leaves to be done.
pub(super) struct Changes {
    pub parts_by_worker: Vec<Vec<Part>>,
    /// To be closed once the workers have let go of them.
    pub released: Vec<ListeningSockets>,
}

impl Sockets {
    pub(super) fn new(addresses: Vec<IpAddr>) -> Self {
        Self { addresses, held: HashMap::new() }
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = (Claim, &Held)> {
        self.held.iter().map(|(&claim, held)| (claim, held))
    }

    /// Keeps sockets for a claim that no chain has made yet.
    pub(crate) fn keep(&mut self, claim: Claim, sockets: ListeningSockets, index: Option<usize>) {
        let held = Held { sockets, index, chain: None, has_grown: false, is_replaced: false };
        self.held.insert(claim, held);
    }

    /// Binds sockets for a claim that a chain is expected to make, unless the claim has some.
    pub(crate) fn reserve(&mut self, claim: Claim, workers: usize) -> io::Result<()> {
        if !self.held.contains_key(&claim) {
            self.keep(claim, ListeningSockets::bind(claim, workers)?, None);
        }
        Ok(())
    }

    pub(crate) fn reserved(&self) -> impl Iterator<Item = (Claim, &ListeningSockets)> {
        let reserved = self.all().filter(|(_, held)| held.chain.is_none());
        reserved.map(|(claim, held)| (claim, &held.sockets))
    }

    /// Closes the sockets that no chain has claimed.
    pub(crate) fn release_reserved(&mut self) {
        self.release_reserved_if(|_| true);
    }

    pub(super) fn release_reserved_if(&mut self, condition: impl Fn(&Claim) -> bool) {
        let is_released = |claim: &Claim, held: &mut Held| held.chain.is_none() && condition(claim);
        for (_, held) in self.held.extract_if(is_released) {
            held.sockets.close();
        }
    }

    fn stale(&self) -> impl Iterator<Item = (Claim, &Held)> {
        self.all().filter(|(claim, _)| !self.addresses.contains(&claim.address))
    }

    /// Binds sockets for each claim in `table` that has none. While the sockets are borrowed from
    /// an older daemon, this leaves out the claims that would take that daemon's clients.
    pub(super) fn bind(
        &self,
        table: &ClaimTable,
        workers: usize,
        is_borrowed: bool,
    ) -> Result<Vec<Bound>> {
        let stale: Vec<_> = self.stale().collect();
        let mut bound = Vec::new();
        for (&claim, claimant) in table.iter().filter(|(claim, _)| !self.held.contains_key(claim)) {
            let explain = |error: io::Error| {
                let address = SocketAddr::new(claim.address, claim.port);
                let name = &claimant.manifest.name;
                anyhow!("chain {name} cannot listen on {address}: {error}{}", bind_advice(&error))
            };
            if is_borrowed && stale.iter().any(|(other, _)| other.covers(&claim)) {
                // The port is ours, so only the address could fail the later bind.
                UdpSocket::bind((claim.address, 0)).map_err(explain)?;
                continue;
            }
            let overlapping = stale.iter().filter(|(other, _)| other.overlaps(&claim));
            let overlapping: Vec<_> = overlapping.map(|(_, held)| &held.sockets).collect();
            let sockets = if overlapping.is_empty() {
                ListeningSockets::bind(claim, workers)
            } else {
                ListeningSockets::bind_beside(claim, workers, &overlapping)
            };
            bound.push(Bound { claim, sockets: sockets.map_err(explain)? });
        }
        Ok(bound)
    }

    /// Puts in force the sockets that serve a claim in `table`, and gives up the others that were
    /// in force. A listener that has no index yet gets the lowest free one.
    pub(super) fn apply(
        &mut self,
        table: &ClaimTable,
        bound: Vec<Bound>,
        workers: usize,
    ) -> Result<Changes> {
        for Bound { claim, sockets } in bound {
            self.keep(claim, sockets, None);
        }
        let chain_of = |claim: &Claim, held: &Held| {
            let candidates = self.addresses.iter().map(|&address| Claim { address, ..*claim });
            let mut served = candidates.filter(|other| other.overlaps(claim) && !held.is_replaced);
            served.find_map(|other| table.get(&other)).map(|claimant| claimant.number)
        };
        let mut parts_by_worker: Vec<Vec<Part>> = (0..workers).map(|_| Vec::new()).collect();
        let removal = |index| Part::Listener { index, listener: None };

        let mut released = Vec::new();
        let is_over = |claim: &Claim, held: &mut Held| {
            held.chain.is_some() && chain_of(claim, held).is_none()
        };
        for (_, held) in self.held.extract_if(is_over) {
            parts_by_worker.iter_mut().for_each(|parts| parts.extend(held.index.map(removal)));
            released.push(held.sockets);
        }

        let used: HashSet<_> = self.held.values().filter_map(|held| held.index).collect();
        let mut free_indices = (0..MAX_LISTENERS).filter(|index| !used.contains(index));
        let outdated =
            self.held.iter_mut().filter(|(_, held)| held.chain.is_none() || held.has_grown);
        for (claim, held) in outdated {
            let Some(chain) = chain_of(claim, held) else { continue };
            let index = held.index.or_else(|| free_indices.next());
            let index = index.context("this host has too many listening sockets")?;
            for (worker, parts) in parts_by_worker.iter_mut().enumerate() {
                let listener = Some(held.sockets.listener(chain, worker, workers));
                parts.extend([removal(index), Part::Listener { index, listener }]);
            }
            held.index = Some(index);
            held.chain = Some(chain);
            held.has_grown = false;
        }
        Ok(Changes { parts_by_worker, released })
    }

    /// Binds a socket for each worker that has none of its own, because a reload added the worker.
    /// The next `apply` puts them in force. A claim for which this fails is still served.
    pub(crate) fn grow(&mut self, workers: usize) {
        for held in self.held.values_mut() {
            held.has_grown |= held.sockets.grow(workers).unwrap_or(false);
        }
    }

    /// Whether any sockets take traffic beyond the host's addresses.
    pub(crate) fn has_too_wide(&self) -> bool {
        self.held.keys().any(|claim| is_too_wide(claim, &self.addresses))
    }

    /// Has the next `apply` release the sockets that take traffic beyond the host's addresses.
    pub(crate) fn replace_too_wide(&mut self) {
        for (claim, held) in &mut self.held {
            held.is_replaced = is_too_wide(claim, &self.addresses);
        }
    }
}

fn is_too_wide(claim: &Claim, addresses: &[IpAddr]) -> bool {
    !addresses.iter().any(|&address| Claim { address, ..*claim }.covers(claim))
}

fn bind_advice(error: &io::Error) -> &'static str {
    match error.kind() {
        ErrorKind::AddrInUse => {
            "\nStop the program that has the port (`ss -tulpn` shows it), or change `listen`."
        }
        ErrorKind::PermissionDenied => {
            "\nA port below 1024 needs root or CAP_NET_BIND_SERVICE; or choose a higher one."
        }
        ErrorKind::AddrNotAvailable => {
            "\nGive --bind an address that this machine has, or change `bind` in host.yaml."
        }
        _ if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {
            "\nThis machine has no IPv6. Write `--bind all`, which uses whatever the machine has."
        }
        _ => "",
    }
}
