//! Three hosts without sockets. Pairs of instances talk while they are moved about, moves are refused,
//! and links break with frames on them. Every byte has to arrive once and in order.

use crate::bundle::manifest::Manifest;
use crate::datapath::context::peer_port::{PeerPort, PeerQueues};
use crate::keys::{HostNumber, Membership};
use crate::peers::StreamTicket;
use crate::peers::failures::Failures;
use crate::peers::frames::Frame;
use crate::peers::streams::MAX_STREAMS;
use crate::peers::switchboard::{FOLLOW_NS, Switchboard, Workers};
use crate::tenancy::quota::{Quota, Quotas};
use crate::tenancy::tenant::{Tenant, Tenants};
use fastrand::Rng;
use mma::Doorbell;
use mma::pipe::{End, Read};
use serde_json::{Value, json};
use std::sync::Arc;

const NAMES: [&str; 3] = ["a", "b", "c"];

pub struct Host {
    pub board: Switchboard,
    pub tenant: Arc<Tenant>,
}

fn tenant(tenants: &mut Tenants, name: &str) -> Arc<Tenant> {
    let manifest = json!({
        "format": 1, "abi": 2, "name": "app", "tenant": name, "addresses": [], "listen": [],
        "matches": [], "instance": "per-key", "cpu_limit_ns": 1, "connection_timeout_ns": 1,
        "max_connections": 1, "backends": {}, "pool": {"warm": 1, "max": 1}, "max_clients": 1,
        "groups": [], "storage": 1 << 20,
    });
    tenants.register(&serde_json::from_value::<Manifest>(manifest).unwrap()).unwrap()
}

impl Host {
    pub fn new(index: usize) -> Self {
        let membership = Arc::new(Membership::default());
        membership.join(NAMES[index]).unwrap();
        let queues = Arc::new(PeerQueues::new().unwrap());
        let ports = vec![PeerPort::new(queues.clone()).unwrap().1];
        let doorbells = (0..2).map(|_| Doorbell::new(MAX_STREAMS, Box::new(|| {}))).collect();
        let workers = Workers { ports, queues, doorbells, hasher: Default::default() };
        let board = Switchboard::new(membership, workers, Failures::new(Arc::default())).unwrap();
        Self { board, tenant: tenant(&mut Tenants::default(), "t") }
    }

    pub fn number_of(&self, other: usize) -> HostNumber {
        self.board.membership.number_of(NAMES[other]).unwrap()
    }

    fn detach(&mut self, end: End, to: usize) -> Value {
        json!(self.board.detach(vec![end], NAMES[to], &self.tenant).unwrap()[0])
    }

    fn attach(&mut self, ticket: Value) -> anyhow::Result<End> {
        self.board.attach(serde_json::from_value::<StreamTicket>(ticket)?, &self.tenant)
    }
}

struct Pool {
    hosts: Vec<Host>,
    /// The bytes on their way, by sender and receiver.
    wires: [[Vec<u8>; 3]; 3],
}

impl Pool {
    fn new() -> Self {
        let mut pool = Self { hosts: (0..3).map(Host::new).collect(), wires: Default::default() };
        (0..3).for_each(|host| pool.reconnect(host, (host + 1) % 3));
        pool
    }

    /// Loses all that is between two hosts, and has them greet each other.
    fn reconnect(&mut self, one: usize, other: usize) {
        for (from, to) in [(one, other), (other, one)] {
            let (peer, board) = (self.hosts[from].number_of(to), &mut self.hosts[from].board);
            board.on_link_down(peer);
            self.wires[from][to].clear();
            board.on_greeting(peer, 1).write(&mut self.wires[from][to]);
        }
    }

    /// Has one host send its frames, and another take up to `count` of them.
    fn carry(&mut self, from: usize, to: usize, count: usize) {
        let (peer, board) = (self.hosts[from].number_of(to), &mut self.hosts[from].board);
        board.run();
        let wire = &mut self.wires[from][to];
        if from == to {
            return;
        }
        wire.append(&mut board.links[peer].output);
        board.unblock(peer);
        let (peer, board) = (self.hosts[to].number_of(from), &mut self.hosts[to].board);
        let mut rest = &wire[..];
        for _ in 0..count {
            let Some(frame) = Frame::parse(&mut rest).unwrap() else { break };
            board.on_frame(peer, frame).unwrap();
        }
        *wire = rest.to_vec();
    }

    fn carry_all(&mut self) {
        for (from, to) in (0..3).flat_map(|from| (0..3).map(move |to| (from, to))) {
            self.carry(from, to, usize::MAX);
        }
    }

    fn tick(&mut self, elapsed_ns: u64) {
        for Host { board, .. } in &mut self.hosts {
            board.now_ns += elapsed_ns;
            board.tick();
        }
    }

    fn assert_empty(&self) {
        for host in &self.hosts {
            let phases: Vec<_> = host.board.streams.iter().map(|it| it.stream.phase).collect();
            assert_eq!((phases, host.tenant.socket_memory()), (Vec::new(), 0));
        }
    }
}

enum Place {
    At(End),
    Moving { ticket: Value, to: usize },
    Finished,
}

struct Instance {
    host: usize,
    place: Place,
    /// It writes `TEXT` up to `len`, and expects it up to `expected`.
    len: usize,
    expected: usize,
    written: usize,
    read: usize,
}

impl Instance {
    fn talk(&mut self, text: &[u8], most: usize, may_read: bool) {
        let Place::At(end) = &mut self.place else { return };
        if self.written < self.len {
            self.written +=
                end.write(&text[self.written..self.len.min(self.written + most)]).unwrap();
            if self.written == self.len {
                end.shut_down();
            }
        }
        let mut buffer = vec![0; most];
        match if may_read { end.read(&mut buffer) } else { Read::Empty } {
            Read::Data(len) => {
                assert!(buffer[..len] == text[self.read..][..len]);
                self.read += len;
            }
            Read::Ended if self.written == self.len => {
                assert_eq!(self.read, self.expected);
                self.place = Place::Finished;
            }
            other => assert_ne!(other, Read::Reset),
        }
    }

    /// Begins a move, or ends one: at its target, or if `is_refused`, at its source.
    fn travel(&mut self, pool: &mut Pool, to: usize, is_refused: bool) {
        self.place = match std::mem::replace(&mut self.place, Place::Finished) {
            Place::At(end) if to != self.host => {
                Place::Moving { ticket: pool.hosts[self.host].detach(end, to), to }
            }
            Place::Moving { ticket, to } => {
                self.host = if is_refused { self.host } else { to };
                Place::At(pool.hosts[self.host].attach(ticket).unwrap())
            }
            place => place,
        };
    }
}

#[test]
fn streams_outlast_moves_and_broken_links() {
    let mut text = vec![0; 300_000];
    Rng::with_seed(0).fill(&mut text);
    let mut pool = Pool::new();
    for seed in 0..40 {
        let mut rng = Rng::with_seed(seed);
        let mut instances = Vec::new();
        for host in [0, 0, 1] {
            let (one, other) = pool.hosts[host].board.pipes.open().unwrap();
            let lens = [(); 2].map(|()| 1 + (rng.usize(..text.len()) >> rng.u8(..6)));
            for (end, len, expected) in [(one, lens[0], lens[1]), (other, lens[1], lens[0])] {
                let place = Place::At(end);
                instances.push(Instance { host, place, len, expected, written: 0, read: 0 });
            }
        }
        for _ in 0..600 {
            let (host, step, instance) = (rng.usize(..3), rng.usize(1..3), rng.usize(..6));
            match rng.u8(..40) {
                0 => pool.reconnect(host, (host + step) % 3),
                1 => pool.tick(0),
                2..6 => instances[instance].travel(&mut pool, host, rng.u8(..4) == 0),
                6..20 => instances[instance].talk(&text, 1 << rng.u8(8..17), rng.bool()),
                _ => pool.carry(host, rng.usize(..3), rng.usize(..6)),
            }
        }
        for _ in 0..40 {
            for instance in &mut instances {
                instance.travel(&mut pool, instance.host, false);
                instance.talk(&text, 1 << 16, true);
            }
            pool.carry_all();
            pool.tick(0);
        }
        assert!(instances.iter().all(|it| matches!(it.place, Place::Finished)), "seed {seed}");
        // An end that still follows the other, though both instances have finished, waits out its time.
        pool.tick(FOLLOW_NS);
        pool.carry_all();
        assert!(pool.hosts.iter().all(|host| host.board.failures.counts()["stream_lost"] == 0));
        pool.assert_empty();
    }
}

#[test]
fn a_moved_stream_needs_its_old_host_no_more_and_keeps_its_label() {
    let mut pool = Pool::new();
    let (mut caller, callee) = pool.hosts[0].board.pipes.open().unwrap();
    let ticket = pool.hosts[0].detach(callee, 1);
    let callee = pool.hosts[1].attach(ticket).unwrap();
    let ticket = pool.hosts[1].detach(callee, 2);
    let mut callee = pool.hosts[2].attach(ticket).unwrap();
    assert_eq!(pool.hosts[1].board.streams.len(), 0);

    caller.set_label([3, u64::MAX, u64::MAX]);
    caller.write(b"hello").unwrap();
    for _ in 0..3 {
        pool.carry(0, 2, usize::MAX);
        pool.carry(2, 0, usize::MAX);
    }
    assert_eq!((callee.read(&mut [0; 9]), callee.label()), (Read::Data(5), caller.label()));
}

#[test]
fn a_stream_whose_ticket_is_never_used_is_reset() {
    let mut pool = Pool::new();
    let (caller, callee) = pool.hosts[0].board.pipes.open().unwrap();
    pool.hosts[0].detach(callee, 1);
    (0..3).for_each(|_| pool.carry_all());
    pool.tick(FOLLOW_NS - 1);
    assert!(!caller.is_reset());
    pool.tick(1);
    assert!(caller.is_reset());
    pool.assert_empty();
}

#[test]
fn a_bad_ticket_is_refused_by_name() {
    let mut host = Host::new(0);
    let (_caller, callee) = host.board.pipes.open().unwrap();
    let ticket = host.detach(callee, 1);
    for (field, value, error) in [
        ("/version", json!(2), "has version 2"),
        ("/progress/delivered", json!(u64::MAX), "is damaged"),
        ("/progress/outgoing", json!("00".repeat(70_000)), "is damaged"),
        ("/progress/peer", json!(""), "a host's name"),
        ("/to_instance/bytes", json!("00".repeat(70_000)), "more than a pipe"),
    ] {
        let mut bad = ticket.clone();
        *bad.pointer_mut(field).unwrap() = value;
        assert!(host.attach(bad).err().unwrap().to_string().contains(error), "{field}");
    }
    let _callee = host.attach(ticket.clone()).unwrap();
    assert!(host.attach(ticket).err().unwrap().to_string().contains("used already"));
}

#[test]
fn a_stream_that_its_tenant_cannot_afford_is_reset() {
    let mut pool = Pool::new();
    let default = Quota { memory: Some(32 << 10), ..Quota::default() };
    pool.hosts[0].tenant = tenant(&mut Tenants::new(Quotas { default, ..Quotas::default() }), "t");
    let (mut caller, callee) = pool.hosts[0].board.pipes.open().unwrap();
    let ticket = pool.hosts[0].detach(callee, 1);
    let callee = pool.hosts[1].attach(ticket).unwrap();
    caller.write(&[0; 1 << 16]).unwrap();
    (0..4).for_each(|_| pool.carry_all());
    assert!(caller.is_reset() && callee.is_reset());
    pool.assert_empty();
}
