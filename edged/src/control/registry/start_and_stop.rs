//! What the registry does for a host that is restoring its chains, or is stopping.

use super::ChainRegistry;
use crate::control::protocol::Reservation;
use crate::datapath::worker::{StopPhase, StopStep, Worker};
use anyhow::Result;
use std::collections::BTreeSet;
use std::iter::repeat;
use switch::Claim;

impl ChainRegistry {
    /// Holds the addresses and ports of chains that are about to be loaded.
    pub(crate) fn reserve(&mut self, reservations: &[Reservation]) -> Result<()> {
        for Reservation { number, listen, addresses } in reservations {
            for address in self.listeners.mode.addresses_among(addresses).to_vec() {
                for listen in listen {
                    let claim = Claim { address, protocol: listen.protocol(), port: listen.port() };
                    self.listeners.reserve(claim, *number, self.command_queues.len());
                }
            }
        }
        self.listen_again()
    }

    /// Gives up what was reserved for a chain that could not be loaded.
    pub(crate) fn unreserve(&mut self, number: u32) -> Result<()> {
        self.listeners.unreserve(number);
        self.listen_again()
    }

    /// The numbers of the chains that have reservations, and for which clients are waiting.
    pub(crate) fn awaited(&self) -> BTreeSet<u32> {
        self.listeners.awaited(&self.shared.awaited)
    }

    /// Closes the listening TCP sockets for good. UDP sockets stay, for the clients that have flows.
    pub(crate) fn stop_accepting(&mut self) -> Result<()> {
        self.listeners.stop_accepting();
        self.listen_again()
    }

    /// Blocks until all that the instances have logged is in the log.
    pub(crate) fn flush_log(&self) {
        self.log_queue.flush();
    }

    /// Has every worker carry on with a phase of the stop. Returns whether any has more to do in it.
    pub(crate) fn approach_stop(&mut self, phase: StopPhase) -> bool {
        let step = StopStep { phase, is_busy: false };
        self.command(repeat(step), Worker::approach_stop).iter().any(|step| step.is_busy)
    }
}
