//! What the shards of one worker share. The worker owns it, and lends it to a shard with each
//! event.

mod calls;
mod network;
pub mod peer_port;
mod stateless_replies;
mod stop;
mod timers;

pub use calls::{Callee, Calls, Directory, KeyedCall, Outgoing};
pub use network::{Network, STREAM_BYTES_PER_MESSAGE};
pub use stop::{Stop, StopPhase};
pub use timers::{Handle, Timers};

use super::instances::arrival_times::ArrivalTimes;
use crate::telemetry::log_queue::LogQueue;
use crate::tenancy::budget::Pressure;
use anyhow::Result;
use peer_port::{Packet, Tunnelled};
use pool::arena::ParkingArena;
use pool::pipeline::SLICE;
use pool::scheduler::Scheduler;
use rand::SeedableRng;
use rand::rngs::{StdRng, SysRng};
use std::time::Duration;
use switch::tap::Tap;
use switch::{Arrival, Dropped};

pub struct WorkerContext {
    /// The time as the worker last read it: when it received a batch, or after a turn.
    pub now_ns: u64,
    pub scheduling: Scheduling,
    pub resources: InstanceResources,
    pub network: Network,
    pub calls: Calls,
    pub telemetry: Telemetry,
    pub round: Round,
    /// Is set once the host has begun an orderly stop.
    pub stop: Option<Stop>,
}

impl WorkerContext {
    /// Sends a client's packet or datagram to the host that its instance has moved to.
    pub fn forward_packet(
        &mut self,
        peer: u16,
        arrival: &Arrival,
        data: &[u8],
    ) -> Result<(), Dropped> {
        let port = self.calls.peers.as_mut().ok_or(Dropped::SendFailed)?;
        port.packets.push(&Packet { kind: Tunnelled::ToInstance, peer, arrival: *arrival, data })
    }
}

/// What decides when each instance runs.
pub struct Scheduling {
    pub scheduler: Scheduler<Handle>,
    pub timers: Timers,
    pub arrival_times: ArrivalTimes,
    /// When a guest was last preempted. The worker makes its tick, the preemption signal, faster
    /// for a while after.
    pub last_preemptions: LastPreemptions,
    /// The time slice of a program, which `Preemption` chooses.
    pub program_slice: Duration,
}

#[derive(Clone, Copy, Default)]
pub struct LastPreemptions {
    pub of_stage_ns: Option<u64>,
    pub of_program_ns: Option<u64>,
}

impl Scheduling {
    pub fn new(tenants: usize, shards: usize, instances: usize) -> Self {
        Self {
            scheduler: Scheduler::with_capacity(tenants, instances),
            timers: Timers::new(instances + shards),
            arrival_times: ArrivalTimes::default(),
            last_preemptions: LastPreemptions::default(),
            program_slice: SLICE,
        }
    }
}

/// What it takes to admit, start and park an instance, besides its sandboxes.
pub struct InstanceResources {
    /// How many more instances the tables in `Scheduling` have room for.
    pub room_for_instances: usize,
    /// The source of each new instance's random seed.
    pub entropy: StdRng,
    /// Holds what is saved of the worker's parked instances.
    pub arena: ParkingArena,
}

impl InstanceResources {
    pub fn new(instances: usize, host_memory: usize) -> Result<Self> {
        Ok(Self {
            room_for_instances: instances,
            entropy: StdRng::try_from_rng(&mut SysRng)?,
            // This reserves only addresses. The memory budgets limit what is parked.
            arena: ParkingArena::new(host_memory.saturating_mul(2))?,
        })
    }
}

/// The worker's ends of the queues that carry its reports to other threads.
pub struct Telemetry {
    pub log_queue: LogQueue,
    /// Copies traffic for a capture, if one is running.
    pub tap: Tap,
}

/// What the worker and its shards tell each other during one round of the loop.
pub struct Round {
    /// The worst memory pressure that a shard met.
    pub pressure: Pressure,
    /// A microVM was given work and may need this core, so the worker is to sleep instead of
    /// polling.
    pub has_woken_micro_vm: bool,
    /// The kernel may have more events than the worker took, and waiting clients may be among them.
    pub has_unread_events: bool,
    /// The messages that the gateway has handled, for any chain or none. The gateway's time is
    /// divided by this number, to charge each shard for its messages.
    pub gateway_messages: u64,
}

impl Default for Round {
    fn default() -> Self {
        Self {
            pressure: Pressure::None,
            has_woken_micro_vm: false,
            has_unread_events: false,
            gateway_messages: 0,
        }
    }
}
