//! Packets and connections whose instances have no sandboxes yet.

use super::housekeeping::is_closing_packet;
use super::parking::Claim;
use super::supply::STARTS_IN_ROUND;
use super::{Service, WorkerContext};
use crate::datapath::arrival_queue::{self, Receiver, Sender};
use crate::tenancy::tenant::Tenant;
use mma::Full;
use pool::pipeline::NEVER;
use std::ops::{Index, IndexMut};
use std::{io, sync::Arc};
use strum::{EnumCount, VariantArray};
use switch::stream::Account;
use switch::{Arrival, Dropped, Payload};

/// 1 MiB.
const SLOTS: usize = 16_384;
const ROTATE_EVERY_NS: u64 = 5_000_000;

/// How long a newcomer may wait in a crowd, or while no sandbox can be made. The sender of a packet
/// has given up or tried again by then; the client of a connection is more patient.
const MAX_PACKET_AGE_NS: u64 = 2_000_000_000;
const MAX_CONNECTION_AGE_NS: u64 = 5_000_000_000;
/// More waiting newcomers than this are a crowd. Fewer may only have a chain that is slow to start.
const CROWD: usize = 64;
/// How long anything else may wait.
const MAX_AGE_NS: u64 = 60_000_000_000;
const EXPIRED_IN_ROUND: usize = 64;
/// Whether there is a crowd or a failure can change, so the oldest arrival's age is checked this often.
const CHECK_AGE_EVERY_NS: u64 = 250_000_000;

/// A service's backlogs, in the order in which they are served.
#[derive(Clone, Copy, PartialEq, EnumCount, VariantArray)]
pub enum Queue {
    /// For instances that have started.
    Started,
    Newcomers,
    /// TCP's FINs and resets for parked instances, which housekeeping delivers.
    Closing,
}

pub struct Backlog {
    tail: Sender,
    head: Receiver,
    /// Connections count toward its quota while they wait.
    tenant: Arc<Tenant>,
    pushed: u64,
    popped: u64,
    /// Whether an instance that has sandboxes has packets further back in it.
    has_stragglers: bool,
    /// When it may next be gone through from end to end.
    rotate_ns: u64,
}

impl Backlog {
    fn new(tenant: &Arc<Tenant>) -> io::Result<Self> {
        let ((tail, head), tenant) = (arrival_queue::channel(SLOTS)?, tenant.clone());
        Ok(Self { tail, head, tenant, pushed: 0, popped: 0, has_stragglers: false, rotate_ns: 0 })
    }

    pub fn is_empty(&self) -> bool {
        self.popped == self.pushed
    }

    pub fn is_nearly_full(&self) -> bool {
        self.tail.used_slots() > SLOTS - SLOTS / 16
    }

    pub fn hold(&mut self, arrival: &Arrival, payload: &mut Payload) -> Result<(), Dropped> {
        let is_connection = payload.connection.is_some();
        self.tail.push(arrival, payload).map_err(|Full| Dropped::BacklogFull)?;
        self.tail.publish();
        self.pushed += 1;
        if is_connection {
            self.tenant.count_waiting_connection();
        }
        Ok(())
    }

    pub fn peek(&mut self) -> Option<Arrival> {
        self.head.sync();
        self.head.peek()
    }

    /// Takes the arrival that `peek` gave.
    pub fn pop<'a>(&mut self, scratch: &'a mut [u8]) -> Option<(Arrival, Payload<'a>)> {
        let (arrival, payload) = self.head.pop(scratch)?;
        self.head.release();
        self.tail.sync();
        self.popped += 1;
        if self.is_empty() {
            arrival_queue::rewind(&mut self.tail, &mut self.head);
        }
        if payload.connection.is_some() {
            self.tenant.release_connection();
        }
        Some((arrival, payload))
    }
}

pub struct Backlogs([Backlog; Queue::COUNT]);

impl Backlogs {
    pub fn new(tenant: &Arc<Tenant>) -> io::Result<Self> {
        Ok(Self([Backlog::new(tenant)?, Backlog::new(tenant)?, Backlog::new(tenant)?]))
    }
}

impl Index<Queue> for Backlogs {
    type Output = Backlog;

    fn index(&self, queue: Queue) -> &Backlog {
        &self.0[queue as usize]
    }
}

impl IndexMut<Queue> for Backlogs {
    fn index_mut(&mut self, queue: Queue) -> &mut Backlog {
        &mut self.0[queue as usize]
    }
}

impl Service {
    /// Whether a packet of the instance's is in a backlog. Its later ones then queue behind that.
    pub(super) fn is_held(&self, id: u32) -> bool {
        let instance = &self.instances[id as usize];
        instance.held_until > self.backlogs[instance.held_in].popped
    }

    /// Holds the arrival, unless `allowed` is an error. An instance that is left with nothing to
    /// start on ends.
    pub(super) fn hold_for(
        &mut self,
        id: u32,
        allowed: Result<(), Dropped>,
        (arrival, payload): (&Arrival, &mut Payload),
        context: &mut WorkerContext,
    ) -> Result<(), Dropped> {
        let (is_held, instance) = (self.is_held(id), &mut self.instances[id as usize]);
        let queue = if is_held {
            instance.held_in
        } else if !instance.has_started() {
            Queue::Newcomers
        } else if is_closing_packet(arrival, payload.data) {
            Queue::Closing
        } else {
            Queue::Started
        };
        let held = allowed.and_then(|()| self.backlogs[queue].hold(arrival, payload));
        match held {
            // A close has no data to keep in order, so the client's later packets need not wait for it.
            Ok(()) if queue == Queue::Closing => {}
            Ok(()) => {
                (instance.held_in, instance.held_until) = (queue, self.backlogs[queue].pushed)
            }
            Err(_) if !instance.has_started() && !is_held => self.remove(id, context),
            Err(_) => {}
        }
        held
    }

    pub(super) fn replay_backlogs(&mut self, context: &mut WorkerContext, scratch: &mut [u8]) {
        for queue in [Queue::Started, Queue::Newcomers] {
            if !self.backlogs[queue].is_empty()
                && (queue == Queue::Started || self.backlogs[Queue::Started].is_empty())
            {
                self.replay(queue, context, scratch);
            }
        }
    }

    /// Starts waiting instances in the order in which they came, as far as there are sandboxes.
    fn replay(&mut self, queue: Queue, context: &mut WorkerContext, scratch: &mut [u8]) {
        let end = self.backlogs[queue].pushed;
        let (mut rotating, mut moves) = (false, 0);
        while self.backlogs[queue].popped < end {
            let Some(arrival) = self.backlogs[queue].peek() else { break };
            if self.is_too_old(queue, &arrival, context.now_ns) {
                break;
            }
            let flow = self.find_flow(&arrival, 0, context);
            let found = self.find_or_admit(&arrival, flow, context);
            let housed = found.and_then(|id| {
                moves += usize::from(self.instances[id as usize].pipeline.is_none());
                let claim = if moves > STARTS_IN_ROUND { Claim::Spare } else { Claim::Idle };
                self.house(id, if rotating { Claim::Nothing } else { claim }, context)
            });
            if let (Ok(false), false, Ok(id)) = (housed, rotating, found) {
                // Those that did start must not wait behind the rest for their later packets. So go
                // round the whole backlog, but not for each of many quick sandboxes.
                rotating = self.backlogs[queue].has_stragglers
                    && context.now_ns >= self.backlogs[queue].rotate_ns;
                if !rotating {
                    if !self.is_held(id) {
                        let instance = &mut self.instances[id as usize];
                        (instance.held_in, instance.held_until) =
                            (queue, self.backlogs[queue].popped + 1);
                    }
                    break;
                }
                self.backlogs[queue].rotate_ns = context.now_ns + ROTATE_EVERY_NS;
                self.backlogs[queue].has_stragglers = false;
            }
            let Some((_, mut payload)) = self.backlogs[queue].pop(scratch) else { break };
            let taken = found.and_then(|id| match housed {
                Ok(true) => {
                    self.backlogs[queue].has_stragglers |= !rotating && self.is_held(id);
                    self.deliver(id, flow, &arrival, &mut payload, context)
                }
                _ => self.hold_for(id, housed.map(drop), (&arrival, &mut payload), context),
            });
            taken.unwrap_or_else(|reason| self.refuse(&arrival, reason, context));
        }
    }

    /// Refuses what has waited for too long. Returns when it wants to be called again.
    pub(super) fn expire_backlogs(
        &mut self,
        context: &mut WorkerContext,
        scratch: &mut [u8],
    ) -> u64 {
        let mut due_ns = NEVER;
        for &queue in Queue::VARIANTS {
            if !self.backlogs[queue].is_empty() {
                due_ns = due_ns.min(self.expire(queue, context, scratch));
            }
        }
        due_ns
    }

    fn is_too_old(&self, queue: Queue, arrival: &Arrival, now_ns: u64) -> bool {
        let is_hopeless = self.waiting > CROWD || self.pool.is_failing();
        let max_age_ns = if queue != Queue::Newcomers || !is_hopeless {
            MAX_AGE_NS
        } else if arrival.role == Arrival::ACCEPTED {
            MAX_CONNECTION_AGE_NS
        } else {
            MAX_PACKET_AGE_NS
        };
        now_ns >= arrival.time_ns + max_age_ns
    }

    fn expire(&mut self, queue: Queue, context: &mut WorkerContext, scratch: &mut [u8]) -> u64 {
        for _ in 0..EXPIRED_IN_ROUND {
            let Some(oldest) = self.backlogs[queue].peek() else { return NEVER };
            if !self.is_too_old(queue, &oldest, context.now_ns) {
                return context.now_ns + CHECK_AGE_EVERY_NS;
            }
            self.backlogs[queue].pop(scratch);
            self.refuse(&oldest, Dropped::BacklogTimeout, context);
            if let Some(id) = self.find_client(&oldest.client)
                && !self.instances[id as usize].has_started()
                && !self.is_held(id)
            {
                self.remove(id, context);
            }
        }
        context.now_ns
    }
}
