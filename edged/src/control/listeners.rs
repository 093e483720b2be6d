//! Keeps the workers' gateways listening for exactly the traffic in a table of claims. A *claim* is
//! an address, protocol and port on which a chain listens.
//!
//! In socket mode each worker has a share of each claim's listening sockets, which `sockets` keeps.
//! In packet mode each worker gets a copy of the table, and the XDP filter, if there is one, is
//! told of each change.
//!
//! A change takes two steps, so that a TCP or UDP port that is in use fails a deploy before
//! anything has changed: `bind` opens the new sockets, and `apply` hands them to the workers.
//!
//! A host that is starting *reserves* the claims of the chains that it is about to load. Their
//! sockets are bound and left unread, so that clients queue in the kernel. In packet mode the
//! gateways answer for their addresses, and drop their packets.

use crate::control::claims::ClaimTable;
use crate::control::mode::Mode;
use crate::control::ports::Ports;
use crate::control::sockets::{Bound, Sockets};
use crate::datapath::awaited::AwaitedChains;
use crate::datapath::worker::{CommandQueue, GatewayUpdate, Worker};
use anyhow::{Result, ensure};
use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use switch::wire::TCP;
use switch::{Claim, MAX_LISTENERS, Part};

pub(crate) struct Listeners {
    pub mode: Mode,
    /// The network interfaces of packet mode.
    pub ports: Ports,
    /// The listening sockets of socket mode.
    pub sockets: Sockets,
    /// The claims that the XDP filter has been told of, in packet mode.
    filtered: HashSet<Claim>,
    /// The sockets and the ports are those of an older daemon, which may yet go on with them.
    pub is_borrowed: bool,
    /// The number of the chain for which each reserved claim is held.
    reserved: HashMap<Claim, u32>,
    /// The host is stopping, and so has no listening TCP sockets.
    is_stopping: bool,
}

impl Listeners {
    pub(crate) fn new(mode: Mode, ports: Ports) -> Self {
        let addresses = match &mode {
            Mode::Sockets(addresses) => addresses.clone(),
            Mode::Packets { .. } => Vec::new(),
        };
        let sockets = Sockets::new(addresses);
        Self {
            mode,
            ports,
            sockets,
            filtered: HashSet::new(),
            is_borrowed: false,
            reserved: HashMap::new(),
            is_stopping: false,
        }
    }

    /// Holds a claim for the chain with this number, until an `apply` puts it in force. A claim that
    /// cannot be had is left for the chain's load to report.
    pub(crate) fn reserve(&mut self, claim: Claim, number: u32, workers: usize) {
        if !self.is_stopping
            && (!self.mode.is_sockets() || self.sockets.reserve(claim, workers).is_ok())
        {
            self.reserved.insert(claim, number);
        }
    }

    pub(crate) fn unreserve(&mut self, number: u32) {
        self.sockets.release_reserved_if(|claim| self.reserved.get(claim) == Some(&number));
        self.reserved.retain(|_, holder| *holder != number);
    }

    /// The chains for whose reserved claims a client has come. The workers note that in `by_packets`.
    pub(crate) fn awaited(&self, by_packets: &AwaitedChains) -> BTreeSet<u32> {
        let queued = self.sockets.reserved().filter(|(_, sockets)| sockets.has_waiting_client());
        let by_sockets = queued.filter_map(|(claim, _)| self.reserved.get(&claim));
        let by_packets = self.reserved.values().filter(|&&number| by_packets.contains(number));
        by_sockets.chain(by_packets).copied().collect()
    }

    /// Gives up all reservations, and has the next `apply` close the listening TCP sockets.
    pub(crate) fn stop_accepting(&mut self) {
        self.is_stopping = true;
        self.reserved.clear();
        self.sockets.release_reserved();
    }

    /// The claims in `table` that are to have sockets.
    fn with_sockets<'a>(&self, table: &ClaimTable<'a>) -> ClaimTable<'a> {
        let mut table = table.clone();
        table.retain(|claim, _| !self.is_stopping || claim.protocol != TCP);
        table
    }

    /// Binds sockets for each claim in `table` that has none. Packet mode needs none.
    pub(crate) fn bind(&self, table: &ClaimTable, workers: usize) -> Result<Vec<Bound>> {
        ensure!(table.len() < MAX_LISTENERS, "a host takes up to {MAX_LISTENERS} claims");
        if !self.mode.is_sockets() {
            return Ok(Vec::new());
        }
        self.sockets.bind(&self.with_sockets(table), workers, self.is_borrowed)
    }

    /// Has the workers listen for the claims in `table` and for nothing else. `bound` is what
    /// `bind` returned for that table, and may be empty if the table has no new claim.
    pub(crate) fn apply(
        &mut self,
        table: &ClaimTable,
        bound: Vec<Bound>,
        command_queues: &mut [Arc<CommandQueue>],
    ) -> Result<()> {
        let workers = command_queues.len();
        self.reserved.retain(|claim, _| !table.contains_key(claim));
        if self.mode.is_sockets() {
            let changes = self.sockets.apply(&self.with_sockets(table), bound, workers)?;
            let result = update_gateways(command_queues, changes.parts_by_worker);
            if !self.is_borrowed {
                changes.released.into_iter().for_each(|sockets| sockets.close());
            }
            return result;
        }

        let mut claims = self.reserved.clone();
        claims.extend(table.iter().map(|(&claim, claimant)| (claim, claimant.number)));
        // The workers get the table even if the filter cannot be updated.
        let filter_result = self.update_filter(&claims);
        let copy_of_table = || Part::Claims(claims.clone().into_iter().collect());
        update_gateways(command_queues, (0..workers).map(|_| vec![copy_of_table()]).collect())?;
        filter_result
    }

    /// Tells the XDP filter of the claims that have gone, and of those that are new in `table`. The
    /// work goes on past an error, and returns the first.
    fn update_filter(&mut self, table: &HashMap<Claim, u32>) -> Result<()> {
        let mut result = Ok(());
        let mut set = |claim: &Claim, is_claimed: bool| {
            if let Some(filter) = &self.ports.filter
                && let Err(error) = filter.set(claim, is_claimed)
                && result.is_ok()
            {
                result = Err(error.into());
            }
        };
        for claim in self.filtered.extract_if(|claim| !table.contains_key(claim)) {
            set(&claim, false);
        }
        for claim in table.keys() {
            if self.filtered.insert(*claim) {
                set(claim, true);
            }
        }
        result
    }
}

/// Swaps the new parts (listeners, or a table of claims) into each worker's gateway.
fn update_gateways(
    command_queues: &mut [Arc<CommandQueue>],
    parts_by_worker: Vec<Vec<Part>>,
) -> Result<()> {
    let updates = parts_by_worker.into_iter().map(|parts| GatewayUpdate { parts, result: Ok(()) });
    for update in CommandQueue::run_on_each(command_queues, updates, Worker::update_gateway) {
        update.result?;
    }
    Ok(())
}
