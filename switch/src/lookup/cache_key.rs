//! The key under which the lookup remembers its verdict on a flow (which chain and client the flow
//! is for), and a plugin's answer.

use crate::{Arrival, FlowKey};
use mma::abi::FORWARD;

const FLOW_LEN: usize = size_of::<FlowKey>();
const MAC_LEN: usize = 6;
/// The direction goes in this bit of `FlowKey::protocol`, which is otherwise unused.
const DIRECTION_BIT: u32 = 15;

/// A `FlowKey` with a direction, and then the client's link address. The key is packed into bytes,
/// so that it is hashed and compared in one piece.
pub(super) type CacheKey = [u8; FLOW_LEN + MAC_LEN];

pub(super) fn of(arrival: &Arrival) -> CacheKey {
    let protocol = arrival.key.protocol | (u16::from(arrival.direction) << DIRECTION_BIT);
    let mut key = [0; _];
    key[..FLOW_LEN].copy_from_slice(bytemuck::bytes_of(&FlowKey { protocol, ..arrival.key }));
    key[FLOW_LEN..].copy_from_slice(&arrival.route.macs[usize::from(FORWARD)].source);
    key
}
