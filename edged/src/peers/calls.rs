//! Finds the host for a call whose partition is not local, and takes the calls of other hosts.
//!
//! Only the caller's host keeps a call waiting. A host that cannot take a call refuses it, and names a
//! later owner if it knows one. A call goes to a second host only when the first is known not to have
//! delivered it: that host has refused it, or has said after a break that the `Open` never came.

use super::failures::Failure;
use super::frames::{Frame, Open, StreamId};
use super::stream::{Phase, Stream, Violation};
use super::streams::{Entry, StreamKey, Tombstone};
use super::switchboard::Switchboard;
use crate::datapath::context::peer_port::Diverted;
use crate::datapath::context::{Callee, KeyedCall};
use crate::keys::{HostNumber, Key, KeySpace, Standing, THIS_HOST};
use mma::pipe::End;
use rand::RngExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use switch::lookup::ClientKey;
use switch::{Arrival, FlowKey, Incoming, Payload, Route};

/// How long a call waits for a host that takes it.
pub const CALL_WAIT_NS: u64 = 10_000_000_000;
/// The time before a call's next try doubles from the first of these to the second. A new table, lease
/// or link ends it early.
const FIRST_RETRY_NS: u64 = 1_000_000;
const LAST_RETRY_NS: u64 = 64_000_000;
/// How often a call follows a refusal to another host without a pause.
const MAX_HOPS: u32 = 4;
/// A link that has this much to send gets no new calls.
const MAX_OUTPUT_FOR_OPEN: usize = 2 << 20;

pub struct Call {
    pub space: Arc<KeySpace>,
    pub client: FlowKey,
    pub keyed: KeyedCall,
    client_key: ClientKey,
    pub give_up_ns: u64,
    /// The call's place in `Switchboard::waiting`.
    pub retry_ns: u64,
    pause_ns: u64,
    hops: u32,
    /// The owner and epoch that a refusal has named, which may be ahead of this host's table.
    hint: Option<(HostNumber, u64)>,
    /// Its data is then held back until a host has accepted it.
    pub has_been_refused: bool,
    /// The count of its link's `opens_sent` after its last `Open`.
    pub open_number: u64,
}

impl Call {
    pub fn new(space: Arc<KeySpace>, client: FlowKey, keyed: KeyedCall, give_up_ns: u64) -> Self {
        Self {
            space,
            client,
            keyed,
            client_key: keyed.key_use.key.client_key(),
            give_up_ns,
            retry_ns: 0,
            pause_ns: 0,
            hops: 0,
            hint: None,
            has_been_refused: false,
            open_number: 0,
        }
    }

    fn next_pause_ns(&mut self) -> u64 {
        self.pause_ns = (2 * self.pause_ns).clamp(FIRST_RETRY_NS, LAST_RETRY_NS);
        self.pause_ns
    }
}

/// Why a call has to wait.
#[derive(Clone, Copy, thiserror::Error, Debug)]
enum Obstacle {
    #[error("this host's lease has run out")]
    NoLease,
    #[error("its key has no owner")]
    NoOwner,
    #[error("this host owns its key, but does not serve the chain")]
    NotServed,
    #[error("its key's owner cannot be reached")]
    NoLink,
    #[error("its key's owner did not take it")]
    NotTaken,
}

impl Switchboard {
    /// The version that takes a key space's calls on this host.
    fn callee(&self, space: &Arc<KeySpace>) -> Option<&Callee> {
        let is_its = |own: &Arc<KeySpace>| Arc::ptr_eq(own, space);
        let callee = self.directory.get(&space.chain)?;
        callee.chain.key_space.as_ref().is_some_and(is_its).then_some(callee)
    }

    /// Queues a call for the worker that owns its key. Gives the end back if that cannot be done.
    fn deliver(&mut self, call: &Call, end: End) -> Result<(), Option<End>> {
        let Some(Callee { chain, slot }) = self.callee(&call.space) else { return Err(Some(end)) };
        let arrival = Arrival {
            time_ns: self.now_ns,
            client: call.client_key,
            slot: *slot as u32,
            ..Arrival::new(chain.number, call.client, Route::default(), Arrival::ACCEPTED)
        };
        let worker = chain.owning_worker(&arrival, 0, &self.workers.hasher);
        let data = bytemuck::bytes_of(&call.keyed);
        let mut payload = Payload { data, connection: Some(Incoming::Call(end)) };
        if self.workers.ports[worker].push_call(&arrival, &mut payload) {
            return Ok(());
        }
        Err(match payload.connection {
            Some(Incoming::Call(end)) => Some(end),
            _ => None,
        })
    }

    pub fn take_diverted_calls(&mut self) {
        for _ in 0..self.workers.queues.diverted.len() {
            let Some(diverted) = self.workers.queues.diverted.pop() else { return };
            if let Some(key) = self.add_call(diverted) {
                self.route(key);
            }
        }
    }

    /// Makes a waiting stream of a call, unless it can be given back to the host that it came from.
    pub fn add_call(&mut self, diverted: Diverted) -> Option<StreamKey> {
        let Diverted { space, tenant, client, call, end } = diverted;
        let call = Call::new(space, client, call, self.now_ns + CALL_WAIT_NS);
        // The partition has left while the call was on its way to a worker. A refusal spares the call a
        // detour through this host.
        if let Some(key) = self.streams.find_opposite(&end)
            && !self.streams[key].stream.has_spoken
        {
            let stream = self.remove(key).stream;
            self.refuse(stream.peer, stream.id, Some(&call), 0);
            return None;
        }
        if !self.streams.has_room_for(&tenant) {
            let message = "a call was reset: this host forwards too many";
            self.failures.report_for(&call.space.chain, Failure::StreamsFull, message);
            return None;
        }
        let stream = Stream::new(self.new_stream_id(), end, THIS_HOST, Phase::Waiting);
        Some(self.streams.insert(stream, Some(call), tenant))
    }

    pub fn new_stream_id(&mut self) -> StreamId {
        loop {
            let id = self.random.random();
            if self.streams.find(id).is_none() && self.streams.find(id ^ 1).is_none() {
                return id;
            }
        }
    }

    pub fn make_call_wait(&mut self, key: StreamKey, pause_ns: u64) {
        let Entry { stream, call: Some(call), .. } = &mut self.streams[key] else { return };
        stream.phase = Phase::Waiting;
        self.waiting.remove(&(call.retry_ns, key));
        call.retry_ns = self.now_ns + pause_ns;
        self.waiting.insert((call.retry_ns, key));
    }

    pub fn retry_due_calls(&mut self) {
        while let Some(&(due_ns, key)) = self.waiting.first()
            && due_ns <= self.now_ns
        {
            self.waiting.pop_first();
            self.route(key);
        }
    }

    pub fn retry_all_calls(&mut self) {
        for (_, key) in std::mem::take(&mut self.waiting) {
            self.make_call_wait(key, 0);
        }
    }

    /// The host to try now, and the epoch in which it owns the call's key.
    fn destination(&mut self, key: StreamKey) -> Result<(HostNumber, u64), Obstacle> {
        let call = self.streams[key].call.as_ref().ok_or(Obstacle::NotTaken)?;
        if !self.membership.has_lease() {
            return Err(Obstacle::NoLease);
        }
        let (host, epoch) = match call.space.standing(Key::partition_of(&call.client_key)) {
            Standing::Waiting => return Err(Obstacle::NoOwner),
            Standing::Local { epoch } => {
                let callee = self.callee(&call.space).ok_or(Obstacle::NotServed);
                return callee.map(|_| (THIS_HOST, epoch));
            }
            Standing::Remote { peer, epoch } => {
                call.hint.filter(|&(_, later)| later > epoch).unwrap_or((peer, epoch))
            }
        };
        let link = &mut self.links[host];
        if host == THIS_HOST {
            Err(Obstacle::NoOwner) // until the partition has arrived here
        } else if link.is_up && link.output.len() < MAX_OUTPUT_FOR_OPEN {
            Ok((host, epoch))
        } else {
            link.want(self.now_ns);
            Err(Obstacle::NoLink)
        }
    }

    /// Sends a waiting call on its way, or has it wait again, or gives it up.
    fn route(&mut self, key: StreamKey) {
        let destination = self.destination(key);
        let Entry { stream, call: Some(call), .. } = &mut self.streams[key] else { return };
        if self.now_ns >= call.give_up_ns || !call.space.is_defined() {
            let obstacle = destination.err().unwrap_or(Obstacle::NotTaken);
            let message = format_args!("a call was reset after waiting for a host: {obstacle}");
            self.failures.report_for(&call.space.chain, Failure::CallTimeout, message);
            return self.abort(key);
        }
        match destination {
            // If nothing has been taken from its pipe, the call needs no stream.
            Ok((THIS_HOST, _)) if stream.outgoing.is_empty() => self.deliver_waiting(key),
            Ok((host, epoch)) => self.open(key, host, epoch),
            Err(_) => {
                let pause_ns = call.next_pause_ns();
                self.make_call_wait(key, pause_ns);
            }
        }
    }

    fn deliver_waiting(&mut self, key: StreamKey) {
        let Entry { stream, call: Some(mut call), charge, .. } = self.remove(key) else { return };
        stream.end.stop_listening();
        if let Err(Some(end)) = self.deliver(&call, stream.end) {
            let pause_ns = call.next_pause_ns();
            let stream = Stream::new(stream.id, end, THIS_HOST, Phase::Waiting);
            let key = self.streams.insert(stream, Some(*call), charge.tenant.clone());
            self.make_call_wait(key, pause_ns);
        }
    }

    fn open(&mut self, key: StreamKey, host: HostNumber, epoch: u64) {
        let id = self.new_stream_id();
        self.streams.rename(key, id);
        self.streams.mark_ready(key);
        let Entry { stream, call: Some(call), is_blocked, .. } = &mut self.streams[key] else {
            return;
        };
        (stream.peer, stream.phase, *is_blocked) = (host, Phase::Flowing, false);
        stream.rewind();
        let link = &mut self.links[host];
        link.memory.opens_sent += 1;
        call.open_number = link.memory.opens_sent;
        link.send(&Frame::Open(Open {
            id: stream.far_id(),
            epoch,
            wants_answer: call.has_been_refused,
            label: stream.label_to_open(self.now_ns),
            client: call.client,
            call: call.keyed,
            chain: &call.space.chain,
        }));
    }

    pub fn on_open(&mut self, host: HostNumber, open: Open) -> Result<(), Violation> {
        self.links[host].memory.opens_received += 1;
        if self.streams.find(open.id).is_some() {
            return Err(Violation);
        }
        let space = self.spaces.get(open.chain).cloned();
        let call = space.map(|space| Call::new(space, open.client, open.call, 0));
        if call.as_ref().and_then(|call| self.accept(host, &open, call)).is_none() {
            self.refuse(host, open.id, call.as_ref(), open.epoch);
        }
        Ok(())
    }

    fn accept(&mut self, host: HostNumber, open: &Open, call: &Call) -> Option<()> {
        call.space.local_epoch(Key::partition_of(&call.client_key))?;
        let tenant = self.callee(&call.space)?.chain.tenant.clone();
        let Some((near, far)) = self.pipes.open().filter(|_| self.streams.has_room_for(&tenant))
        else {
            let message = "a call has to wait: its key's owner has too many from other hosts";
            self.failures.report_for(open.chain, Failure::StreamsFull, message);
            return None;
        };
        near.set_label(open.label.at(self.now_ns));
        self.deliver(call, far).ok()?;
        let mut stream = Stream::new(open.id, near, host, Phase::Flowing);
        stream.owes_ack = open.wants_answer;
        self.streams.insert(stream, None, tenant);
        if host != THIS_HOST {
            call.space.counts.calls_received.fetch_add(1, Relaxed);
        }
        Some(())
    }

    /// `id` is that of the end which this host would have had. `believed` is the epoch of the `Open`.
    fn refuse(&mut self, host: HostNumber, id: StreamId, call: Option<&Call>, believed: u64) {
        let standing = call.map(|call| call.space.standing(Key::partition_of(&call.client_key)));
        let (owner, epoch) = match standing {
            Some(Standing::Remote { peer, epoch }) if epoch > believed => {
                (self.membership.name_of(peer), epoch)
            }
            _ => Default::default(),
        };
        self.streams.bury(id, Tombstone::Refused, self.now_ns);
        self.links[host].send(&Frame::Refuse { id: id ^ 1, epoch, owner: &owner });
    }

    pub fn on_refuse(
        &mut self,
        host: HostNumber,
        id: StreamId,
        epoch: u64,
        owner: &str,
    ) -> Result<(), Violation> {
        let Some(key) = self.find_with_peer(host, id) else { return Ok(()) };
        let Some(call) = &mut self.streams[key].call else {
            self.abort(key);
            return Err(Violation); // it had accepted the call
        };
        call.has_been_refused = true;
        let owner = self.membership.number_of(owner).ok();
        let pause_ns = match owner.filter(|_| call.hint.is_none_or(|(_, known)| epoch > known)) {
            Some(owner) if call.hops < MAX_HOPS => {
                call.hint = Some((owner, epoch));
                call.hops += 1;
                0
            }
            _ => call.next_pause_ns(),
        };
        self.make_call_wait(key, pause_ns);
        Ok(())
    }
}
