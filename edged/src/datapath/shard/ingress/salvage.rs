//! When an instance ends, its unread datagrams go to the client's next instance.
//!
//! The datagrams are read back from the guest's inbox, so the guest may have changed them, but only
//! into what the client could have sent itself. Three kinds of traffic are dropped instead: that of
//! a shared instance, which has many clients; TCP, which cannot go on in another instance; and that
//! of a middlebox, which fails closed.

use super::backlog::Backlogs;
use crate::datapath::instances::{BacklogKind, InstanceId};
use crate::datapath::shard::lifecycle::Lifecycle;
use mma::abi::{self, Header};
use pool::pipeline::Pipeline;
use switch::{Arrival, Dropped, Payload};

/// The most datagrams that pass from one instance to the next.
const MAX_SALVAGED: u32 = 64;

/// What the first packet that is still in the inbox has to do with the instance's end.
#[derive(Clone, Copy, PartialEq)]
pub enum FirstPacket {
    /// The first group crashed while it handled this packet, which is therefore not passed on.
    CausedCrash,
    Innocent,
}

/// Queues the unread datagrams of an instance that is about to end, as if they came from a
/// newcomer.
pub fn salvage(
    lifecycle: &mut Lifecycle,
    backlogs: &mut Backlogs,
    id: InstanceId,
    first_packet: FirstPacket,
    now_ns: u64,
    scratch: &mut [u8],
) {
    let Lifecycle { scope, instances, flows, .. } = lifecycle;
    let chain = &scope.chain;
    let instance = &mut instances[id];
    let Some(pipeline) = instance.location.sandboxes_mut() else { return };

    // Each instance uses up at least one packet, or a chain that ends at once would loop for ever.
    let mut skip_next =
        first_packet == FirstPacket::CausedCrash || count_unread(pipeline) >= instance.delivered;
    let mut allowance = if chain.is_shared() || chain.manifest.is_middlebox() {
        0
    } else {
        MAX_SALVAGED.min(instance.delivered.saturating_sub(1))
    };
    // The datagrams keep their age, or a flood that crashes every instance would never time out.
    let time_ns = instance.unfinished.since_ns().unwrap_or(now_ns);

    let mut unread = pipeline.inbox(0).unconsumed();
    while let Ok(Some(message)) = unread.peek() {
        if is_clients_packet(&message.header) && !std::mem::take(&mut skip_next) {
            let flow = flows.table.find_conn(id, message.header.conn).map(|id| &flows.table[id]);
            let queued = match flow {
                Some(flow) if allowance > 0 && !flow.key.is_tcp() => {
                    let mut arrival =
                        Arrival::new(chain.number, flow.key, flow.route, Arrival::OPENS);
                    arrival.client = instance.client;
                    arrival.time_ns = time_ns;
                    let mut payload = Payload::from(&*message.read(scratch));
                    backlogs[BacklogKind::Newcomers].push(&arrival, &mut payload)
                }
                _ => Err(Dropped::InstanceEnded),
            };
            if let Err(reason) = queued {
                scope.counters().count_drop(reason);
            }
            allowance = allowance.saturating_sub(1);
        }
        unread.pop();
    }
}

fn is_clients_packet(header: &Header) -> bool {
    header.event == abi::EVENT_DATA && header.direction == abi::FORWARD
}

/// How many of the client's packets the first group has not consumed.
fn count_unread(pipeline: &mut Pipeline) -> u32 {
    let mut unread = pipeline.inbox(0).unconsumed();
    let mut count = 0;
    while let Ok(Some(message)) = unread.peek() {
        if is_clients_packet(&message.header) {
            count += 1;
        }
        unread.pop();
    }
    count
}
