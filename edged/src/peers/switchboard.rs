//! The state of all streams and links, and what each frame does to it. It has no socket: `sockets` gives
//! it the frames that arrive, and sends each link's `output`. `calls`, `tunnel`, `moving` and
//! `hand_over` have more of its methods.

use super::failures::{Failure, Failures};
use super::frames::{Frame, StreamId};
use super::link::Links;
use super::stream::{Phase, Stream, Urgency, Violation, WINDOW};
use super::streams::{Entry, MAX_STREAMS, StreamKey, Streams, Tombstone};
use crate::datapath::context::Directory;
use crate::datapath::context::peer_port::{PeerQueues, WorkerPort};
use crate::keys::{HostNumber, Membership, SpacesByChain, THIS_HOST};
use ahash::RandomState;
use anyhow::Result;
use mma::Doorbell;
use mma::pipe::Pipes;
use rand::SeedableRng;
use rand::rngs::{StdRng, SysRng};
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// How long a stream outlasts its link.
pub const RESUME_NS: u64 = 6_000_000_000;
/// How long a stream waits for its other end to arrive at the host to which that is being moved.
pub const FOLLOW_NS: u64 = 15_000_000_000;
/// Streams wait while their link has this much to send.
pub const CONGESTED_SIZE: usize = 256 << 10;

/// What the `peers` thread has of the workers.
pub struct Workers {
    pub ports: Vec<WorkerPort>,
    pub queues: Arc<PeerQueues>,
    /// Each worker's, and then the `peers` thread's own.
    pub doorbells: Arc<[Doorbell]>,
    /// The hash by which workers agree on the owner of an instance.
    pub hasher: RandomState,
}

pub struct Switchboard {
    pub now_ns: u64,
    pub membership: Arc<Membership>,
    pub workers: Workers,
    /// The chains that this host serves, their names by number, and the key spaces that it knows.
    pub directory: Arc<Directory>,
    pub chain_names: HashMap<u32, String>,
    pub spaces: Arc<SpacesByChain>,
    pub links: Links,
    pub streams: Streams,
    /// The calls that no host has, by when they are next tried.
    pub waiting: BTreeSet<(u64, StreamKey)>,
    pub pipes: Pipes,
    pub failures: Failures,
    /// The packets that the tunnel has sent and received.
    pub tunnelled: [u64; 2],
    pub random: StdRng,
    pub scratch: Vec<u8>,
}

impl Switchboard {
    pub fn new(membership: Arc<Membership>, workers: Workers, failures: Failures) -> Result<Self> {
        let mut links = Links::default();
        links[THIS_HOST].is_up = true;
        Ok(Self {
            now_ns: pool::clock::now_ns(),
            membership,
            directory: Arc::default(),
            chain_names: HashMap::new(),
            spaces: Arc::default(),
            links,
            streams: Streams::new(workers.ports.len()),
            waiting: BTreeSet::new(),
            pipes: Pipes::new(MAX_STREAMS, workers.doorbells.clone())?,
            workers,
            failures,
            tunnelled: [0; 2],
            random: StdRng::try_from_rng(&mut SysRng)?,
            scratch: vec![0; mma::abi::MAX_LEN.max(WINDOW)],
        })
    }

    fn doorbell(&self) -> &Doorbell {
        &self.workers.doorbells[self.workers.ports.len()]
    }

    /// Whether `run` has anything to do before a frame comes or a timer is due.
    pub fn has_work(&mut self) -> bool {
        self.streams.has_ready()
            || self.doorbell().has_rung()
            || !self.workers.queues.diverted.is_empty()
            || self.links[THIS_HOST].is_urgent
            || self.workers.ports.iter_mut().any(|port| port.packets.has_input())
    }

    /// Takes what the workers have given, serves the streams that have news, and wakes the workers.
    pub fn run(&mut self) {
        self.run_loop_link();
        self.take_diverted_calls();
        self.retry_due_calls();
        self.send_packets();
        let Self { workers, streams, .. } = self;
        workers.doorbells[workers.ports.len()].answer(|key| streams.mark_ready(key as StreamKey));
        while let Some(key) = self.streams.pop_ready() {
            self.serve(key);
        }
        // Calls are published last, so that each finds its first data in its pipe.
        for (port, doorbell) in self.workers.ports.iter_mut().zip(&*self.workers.doorbells) {
            if port.publish() {
                doorbell.wake();
            }
        }
    }

    fn run_loop_link(&mut self) {
        let link = &mut self.links[THIS_HOST];
        link.is_urgent = false;
        let output = std::mem::take(&mut link.output);
        let mut input = &output[..];
        while let Ok(Some(frame)) = Frame::parse(&mut input) {
            let _ = self.on_frame(THIS_HOST, frame);
        }
        self.unblock(THIS_HOST);
    }

    /// Lets a link's blocked streams go on, in order, if it has room.
    pub fn unblock(&mut self, host: HostNumber) {
        let link = &mut self.links[host];
        if link.output.len() < CONGESTED_SIZE {
            for key in link.blocked.drain(..) {
                if let Some(entry) = self.streams.get_mut(key) {
                    entry.is_blocked = false;
                }
                self.streams.mark_ready(key);
            }
        }
    }

    /// Moves a stream's bytes between its pipe and its link.
    fn serve(&mut self, key: StreamKey) {
        let entry = &mut self.streams[key];
        let stream = &mut entry.stream;
        let link = &mut self.links[stream.peer];
        if !stream.receive(self.now_ns) {
            link.send_with_the_next(&Frame::Gone { id: stream.far_id() });
            self.remove(key);
            return;
        }
        let holds_data = entry.call.as_ref().is_some_and(|call| call.has_been_refused);
        match stream.phase {
            Phase::Waiting if stream.end.is_reset() => return drop(self.remove(key)),
            Phase::Waiting => {}
            Phase::Seeking { ref mut has_asked, moving_from: Some(source), .. } => {
                if !std::mem::replace(has_asked, true) {
                    for host in [stream.peer, source] {
                        self.links[host].want(self.now_ns);
                        self.links[host].send(&stream.resume_frame(false));
                    }
                }
            }
            Phase::Seeking { .. } if !link.is_up => link.want(self.now_ns),
            Phase::Seeking { ref mut has_asked, .. } => {
                if !std::mem::replace(has_asked, true) {
                    link.send(&stream.resume_frame(false));
                }
            }
            Phase::Flowing if holds_data => {}
            Phase::Flowing if link.output.len() >= CONGESTED_SIZE => {
                if !std::mem::replace(&mut entry.is_blocked, true) {
                    link.blocked.push(key);
                }
                link.is_urgent = true;
            }
            Phase::Flowing => {
                let urgency = stream.send(&mut link.output, &mut self.scratch, self.now_ns);
                link.is_urgent |= urgency == Urgency::Now;
            }
        }
        if !entry.update_charge() {
            let tenant = &entry.charge.tenant.name;
            let message = format_args!("tenant {tenant} has no memory left for a forwarded call");
            self.failures.report(Failure::Memory, message);
            self.abort(key);
        }
    }

    pub fn remove(&mut self, key: StreamKey) -> Entry {
        let entry = self.streams.remove(key);
        if let Some(call) = &entry.call {
            self.waiting.remove(&(call.retry_ns, key));
        }
        entry
    }

    /// Resets a stream at both ends.
    pub fn abort(&mut self, key: StreamKey) {
        let stream = self.remove(key).stream;
        stream.end.abort();
        if stream.phase != Phase::Waiting {
            self.links[stream.peer].send(&Frame::Gone { id: stream.far_id() });
        }
    }

    /// Aborts a stream whose other end cannot be found. That is no loss if its instance has left too.
    fn lose(&mut self, key: StreamKey, why: &str) {
        let stream = &self.streams[key].stream;
        if stream.end.peer_state() < mma::pipe::State::Closed {
            let host = self.membership.name_of(stream.peer);
            let message = format_args!("a forwarded call was reset: host {host} {why}");
            self.failures.report(Failure::StreamLost, message);
        }
        self.abort(key);
    }

    /// Makes a stream ready for a frame that has come. Any such frame shows that a call has been
    /// accepted.
    fn hear_from(&mut self, key: StreamKey) -> &mut Stream {
        self.streams.mark_ready(key);
        let entry = &mut self.streams[key];
        if let Some(call) = entry.call.take()
            && entry.stream.peer != THIS_HOST
        {
            call.space.counts.calls_forwarded.fetch_add(1, Relaxed);
        }
        &mut entry.stream
    }

    fn find_opened(&self, id: StreamId) -> Option<StreamKey> {
        self.streams.find(id).filter(|&key| self.streams[key].stream.phase != Phase::Waiting)
    }

    /// A frame for a stream that this does not find is a late one, and is to be ignored.
    pub fn find_with_peer(&self, host: HostNumber, id: StreamId) -> Option<StreamKey> {
        self.find_opened(id).filter(|&key| self.streams[key].stream.peer == host)
    }

    /// After a violation, the link has to be closed.
    pub fn on_frame(&mut self, host: HostNumber, frame: Frame) -> Result<(), Violation> {
        match frame {
            Frame::Sync { opens } if !self.links[host].is_up => self.on_link_up(host, opens),
            Frame::Hello(_) | Frame::Sync { .. } => return Err(Violation),
            _ if !self.links[host].is_up => return Err(Violation),
            Frame::Ping => {}
            Frame::Open(open) => return self.on_open(host, open),
            Frame::Refuse { id, epoch, owner } => return self.on_refuse(host, id, epoch, owner),
            Frame::Label { id, label } => {
                let label = label.at(self.now_ns);
                if let Some(key) = self.find_with_peer(host, id) {
                    self.hear_from(key).on_label(label);
                }
            }
            Frame::Data { id, offset, data } => {
                return self.apply(host, id, |stream| stream.on_data(offset, data));
            }
            Frame::Ack { id, offset } => return self.apply(host, id, |it| it.on_ack(offset)),
            Frame::Close { id, closing } => return self.apply(host, id, |it| it.on_close(closing)),
            Frame::Gone { id } => {
                if let Some(key) = self.find_with_peer(host, id) {
                    self.remove(key).stream.end.abort();
                }
            }
            Frame::Resume { id, moves, offset, is_answer } => {
                return self.on_resume(host, id, moves, offset, is_answer);
            }
            Frame::Unknown { id } => {
                if let Some(key) = self.find_with_peer(host, id)
                    && let Phase::Seeking { moving_from: None, .. } = self.streams[key].stream.phase
                {
                    self.lose(key, "no longer has it");
                }
            }
            Frame::Moved { id, moves, host: new } => {
                let new = self.membership.number_of(new).map_err(|_| Violation)?;
                let phase = Phase::following(host, self.now_ns);
                let key = self.find_opened(id);
                if let Some(key) = key.filter(|&key| moves > self.streams[key].stream.far_moves) {
                    let stream = self.hear_from(key);
                    (stream.peer, stream.far_moves, stream.phase) = (new, moves, phase);
                }
            }
            Frame::Packet(packet) => self.on_packet(host, packet),
        }
        Ok(())
    }

    /// A stream whose rules have been broken is reset, or it would resume and break the link again.
    fn apply(
        &mut self,
        host: HostNumber,
        id: StreamId,
        change: impl FnOnce(&mut Stream) -> Result<(), Violation>,
    ) -> Result<(), Violation> {
        let Some(key) = self.find_with_peer(host, id) else { return Ok(()) };
        change(self.hear_from(key)).inspect_err(|_| self.abort(key))
    }

    fn on_resume(
        &mut self,
        host: HostNumber,
        id: StreamId,
        moves: u64,
        offset: u64,
        is_answer: bool,
    ) -> Result<(), Violation> {
        let Some(key) = self.find_opened(id) else {
            let id = id ^ 1;
            self.links[host].send(&match self.streams.tombstone(id ^ 1) {
                Some(Tombstone::Refused) => Frame::Refuse { id, epoch: 0, owner: "" },
                Some(Tombstone::Moved { moves, host }) => Frame::Moved { id, moves: *moves, host },
                None => Frame::Unknown { id },
            });
            return Ok(());
        };
        if moves < self.streams[key].stream.far_moves {
            return Ok(());
        }
        let stream = self.hear_from(key);
        if is_answer && stream.phase == Phase::Flowing && stream.peer == host {
            return self.apply(host, id, |stream| stream.on_ack(offset));
        }
        (stream.peer, stream.far_moves, stream.phase) = (host, moves, Phase::Flowing);
        stream.rewind();
        if !is_answer {
            let answer = stream.resume_frame(true);
            self.links[host].send(&answer);
        }
        self.streams[key].is_blocked = false; // it may have been so on another link
        self.apply(host, id, |stream| stream.on_ack(offset))
    }

    /// Takes the host's greeting on a new connection, and returns the `Sync` to send on it. The old
    /// connection must have been closed, so that the count is final.
    pub fn on_greeting(&mut self, host: HostNumber, incarnation: u64) -> Frame<'static> {
        let memory = &mut self.links[host].memory;
        if std::mem::replace(&mut memory.incarnation, incarnation) != incarnation {
            (memory.opens_sent, memory.opens_received) = (0, 0);
            // The new daemon cannot say which calls the old one has had, so none may be made again.
            for key in self.streams.keys_where(|entry| entry.stream.peer == host) {
                if let Some(call) = &mut self.streams[key].call {
                    call.open_number = 0;
                }
            }
        }
        Frame::Sync { opens: self.links[host].memory.opens_received }
    }

    /// `opens` of this host's calls have reached the other. The rest may go to any host.
    pub fn on_link_up(&mut self, host: HostNumber, opens: u64) {
        let link = &mut self.links[host];
        (link.is_up, link.failed_dials, link.memory.opens_sent) = (true, 0, opens);
        link.output.append(&mut link.packets);
        link.is_urgent = true;
        for key in self.streams.keys_where(|entry| entry.stream.peer == host) {
            let Entry { stream, call, .. } = &mut self.streams[key];
            let Phase::Seeking { has_asked, .. } = &mut stream.phase else { continue };
            *has_asked = false;
            if call.as_ref().is_some_and(|call| call.open_number > opens) {
                self.make_call_wait(key, 0);
            }
            self.streams.mark_ready(key);
        }
        self.retry_all_calls();
    }

    pub fn on_link_down(&mut self, host: HostNumber) {
        let link = &mut self.links[host];
        (link.is_up, link.is_urgent, link.output) = (false, false, Vec::new());
        self.unblock(host);
        for key in self.streams.keys_where(|entry| entry.stream.peer == host) {
            let stream = &mut self.streams[key].stream;
            if stream.phase == Phase::Flowing {
                stream.phase = Phase::seeking(self.now_ns);
            }
            self.streams.mark_ready(key);
        }
    }

    /// The periodic work: gives streams up, sends the acknowledgements that had no frame to go with,
    /// and frees buffers.
    pub fn tick(&mut self) {
        self.streams.expire_tombstones(self.now_ns);
        for key in self.streams.keys_where(|_| true) {
            let entry = &mut self.streams[key];
            entry.stream.trim();
            entry.update_charge();
            let stream = &mut entry.stream;
            match stream.phase {
                Phase::Waiting => {}
                _ if self.now_ns >= stream.linger_until_ns => self.abort(key),
                Phase::Seeking { until_ns, .. } if self.now_ns >= until_ns => {
                    self.lose(key, "did not resume it in time");
                }
                Phase::Seeking { ref mut has_asked, moving_from, .. } => {
                    *has_asked &= moving_from.is_none();
                    self.streams.mark_ready(key);
                }
                Phase::Flowing if stream.has_unsent_ack() => {
                    stream.owes_ack = true;
                    self.streams.mark_ready(key);
                }
                Phase::Flowing => {}
            }
        }
        let looped = &mut self.links[THIS_HOST];
        looped.is_urgent |= !looped.output.is_empty();
    }
}

impl Phase {
    pub fn seeking(now_ns: u64) -> Self {
        Self::Seeking { until_ns: now_ns + RESUME_NS, has_asked: false, moving_from: None }
    }

    pub fn following(source: HostNumber, now_ns: u64) -> Self {
        Self::Seeking { until_ns: now_ns + FOLLOW_NS, has_asked: false, moving_from: Some(source) }
    }
}
