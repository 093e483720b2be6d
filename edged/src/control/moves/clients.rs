//! Moves a chain's `per-client` instances, a few at a time so that none waits for long. Each moves or
//! stays by itself.

use super::messages::Subject;
use super::sending::{BUSY, Sender};
use crate::control::protocol::{MoveClientsReply, MoveClientsRequest};
use crate::control::state::Control;
use crate::control::transfer::Exporter;
use crate::datapath::shard::Filter;
use anyhow::Result;
use std::time::{Duration, Instant};

/// How long the others of its set wait for an instance that is at work.
const PATIENCE: Duration = Duration::from_millis(50);
/// The sets grow from one instance on each worker, for as long as each takes less than this.
const SET_TIME: Duration = Duration::from_millis(4);
const MAX_SET_SIZE: usize = 256;

const HAS_SOCKETS: &str =
    "a connection to a backend, or a client's TCP connection in socket mode, cannot move";

impl MoveClientsReply {
    fn add_stayed(&mut self, reason: &str, count: usize) {
        if count > 0 {
            *self.stayed.entry(reason.into()).or_default() += count;
        }
    }
}

impl Control {
    pub(in crate::control) fn move_clients(
        &self,
        MoveClientsRequest { chain, to }: &MoveClientsRequest,
    ) -> Result<MoveClientsReply> {
        let is_socket_mode = self.registry().listeners.mode.is_sockets();
        let mut sender = Sender::connect(self, chain, to, Subject::Clients { is_socket_mode })?;
        let mut reply = MoveClientsReply::default();
        for (&slot, reason) in &sender.refused {
            reply.add_stayed(reason, self.count_instances(slot));
        }
        let mut size = 1;
        loop {
            let start = Instant::now();
            if !sender.exporter.select_next(&mut self.registry(), size) {
                break;
            }
            if let Err(error) = move_set(&mut sender, &mut reply) {
                let left = sender.release() + sender.exporter.count_rest(&mut self.registry());
                reply.add_stayed(&format!("{error:#}"), left);
                break;
            }
            let time = start.elapsed();
            reply.pause_ns = reply.pause_ns.max(time.as_nanos() as u64);
            size = if time < SET_TIME { MAX_SET_SIZE.min(2 * size) } else { size.div_ceil(2) };
        }
        reply.add_stayed(HAS_SOCKETS, sender.exporter.count_with_sockets());
        Ok(reply)
    }

    /// Counts a version's instances, without what earlier moves have left behind.
    fn count_instances(&self, slot: usize) -> usize {
        let registry = &mut self.registry();
        let mut exporter = Exporter::new(registry, &[slot], Filter::WithoutSockets);
        exporter.count_rest(registry) + exporter.count_with_sockets()
    }
}

/// Moves the instances that the exporter holds.
fn move_set(sender: &mut Sender, reply: &mut MoveClientsReply) -> Result<()> {
    sender.settle(PATIENCE);
    sender.send_images()?;
    let (refused, reasons): (Vec<_>, Vec<_>) = sender.prepare()?.into_iter().unzip();
    let (count, done) = sender.commit(&refused, true);
    reply.uncertain += if done.is_err() { count } else { 0 };
    done?;
    reply.moved += count;
    reasons.iter().for_each(|reason| reply.add_stayed(reason, 1));
    reply.add_stayed(BUSY, sender.release().saturating_sub(refused.len()));
    Ok(())
}
