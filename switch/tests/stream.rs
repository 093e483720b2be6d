//! The host's ends of real sockets, against a hostile guest and a peer that does as it likes.
#![cfg(test)]

use fastrand::Rng;
use mma::abi::{self, Header};
use mma::{Consumer, Producer};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollTimeout};
use socket2::SockRef;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use switch::failover::{Balance, Failover, Server};
use switch::stream::{Account, Charge, Fed, Owner, Streams};
use switch::{Backend, Connection};

const SECOND: u64 = 1_000_000_000;
const OWNER: Owner = Owner { slot: 0, flow: 0 };

#[derive(Default)]
struct Tenant {
    limit: usize,
    memory: AtomicUsize,
    connections: AtomicUsize,
}

impl Account for Tenant {
    fn id(&self) -> u32 {
        0
    }

    fn can_afford(&self, bytes: usize) -> bool {
        self.memory.load(SeqCst) + bytes <= self.limit
    }

    fn change_memory(&self, from: usize, to: usize) {
        self.memory.fetch_add(to.wrapping_sub(from), SeqCst);
    }

    fn release_connection(&self) {
        self.connections.fetch_sub(1, SeqCst);
    }
}

/// A worker with room for one stream, so that a write past the spill's end leaves the mapping.
struct Rig {
    streams: Streams,
    epoll: Arc<Epoll>,
    tenant: Arc<Tenant>,
    inbox: (Producer, Consumer),
    scratch: Vec<u8>,
    now_ns: u64,
    id: u32,
    peer: TcpStream,
}

impl Rig {
    fn new(memory_limit: usize, is_backend: bool) -> Self {
        let epoll = Arc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).unwrap());
        let mut streams = Streams::new(1, epoll.clone()).unwrap();
        let tenant = Tenant { limit: memory_limit, connections: 1.into(), ..Tenant::default() };
        let tenant = Arc::new(tenant);
        let (listener, charge) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), Charge::new(tenant.clone()));
        SockRef::from(&listener).set_send_buffer_size(4096).unwrap();
        let address = listener.local_addr().unwrap();
        let (id, peer) = if is_backend {
            let server = Server { host: "127.0.0.1".into(), port: address.port() };
            let failover = Failover::new(vec![server], Balance::First, SECOND);
            assert!(failover.resolve().is_empty());
            let backend = Backend::new("a".into(), failover, false, 1, SECOND);
            let ticket = Arc::new(backend).ticket(None).unwrap();
            let id = streams.connect(ticket, OWNER, charge, usize::MAX, 0).unwrap();
            (id, listener.accept().unwrap().0)
        } else {
            let peer = TcpStream::connect(address).unwrap();
            let own = listener.accept().unwrap().0;
            own.set_nonblocking(true).unwrap();
            (streams.adopt(Connection::new(own.into()), OWNER, charge), peer)
        };
        peer.set_nonblocking(true).unwrap();
        let (inbox, scratch) = (mma::channel(abi::RING_SLOTS).unwrap(), vec![0; abi::MAX_LEN]);
        Self { streams, epoll, tenant, inbox, scratch, now_ns: 0, id, peer }
    }

    /// One round of a worker. Returns the last thing that feeding the guest came to.
    fn turn(&mut self, elapsed_ns: u64) -> Option<Fed> {
        self.streams.send_batch();
        self.now_ns += elapsed_ns;
        let mut events = [EpollEvent::empty(); 4];
        let count = self.epoll.wait(&mut events, EpollTimeout::ZERO).unwrap();
        for event in &events[..count] {
            self.streams.notice(self.id, event.events(), self.now_ns);
        }
        self.streams.expire(self.now_ns);
        let mut fed = None;
        for _ in 0..self.streams.ready_count() {
            if let Some((id, _)) = self.streams.pop_ready(&mut self.scratch) {
                let header = Header::new(abi::EVENT_DATA, 1);
                fed = Some(self.streams.feed(id, &mut self.inbox.0, header, &mut self.scratch));
            }
        }
        fed
    }

    /// Empties the guest's inbox, and returns the stream's data that was in it.
    fn guest_reads(&mut self) -> Vec<u8> {
        let ((producer, consumer), mut data) = (&mut self.inbox, Vec::new());
        producer.publish();
        consumer.sync().unwrap();
        while let Some(message) = consumer.peek().unwrap() {
            if message.header.event == abi::EVENT_DATA {
                data.extend_from_slice(message.read(&mut self.scratch));
            }
            consumer.pop();
        }
        consumer.release();
        producer.sync().unwrap();
        data
    }

    /// Lets the stream go, and checks that all that it was charged comes back.
    fn finish(mut self, broken: bool) {
        self.streams.release(self.id, broken, self.now_ns);
        for _ in 0..200 {
            self.turn(SECOND);
        }
        assert!(self.streams.is_empty() && self.streams.next_deadline_ns().is_none());
        assert_eq!((self.tenant.memory.load(SeqCst), self.tenant.connections.load(SeqCst)), (0, 0));
    }

    /// Writes as a guest that never waits for credit. Returns how the stream failed, and after how
    /// much.
    fn flood(&mut self) -> (Errno, usize) {
        for count in 1..1000 {
            self.streams.take(self.id, abi::EVENT_DATA, &[7; abi::MAX_LEN]);
            if let Some(Fed::Failed { error, .. }) = self.turn(0) {
                return (error, count * abi::MAX_LEN);
            }
        }
        panic!("the guest was never stopped");
    }
}

#[test]
fn a_stream_whose_flow_has_ended_still_fails_over_and_delivers() {
    let [silent, working] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    // With its queue full, a listener drops every further SYN.
    SockRef::from(&silent).listen(0).unwrap();
    let _queued = TcpStream::connect(silent.local_addr().unwrap()).unwrap();
    let servers = [&silent, &working]
        .map(|it| Server { host: "127.0.0.1".into(), port: it.local_addr().unwrap().port() });
    let failover = Failover::new(servers.into(), Balance::First, SECOND);
    assert!(failover.resolve().is_empty());
    let backend = Arc::new(Backend::new("a".into(), failover, false, 1, 3 * SECOND));

    let mut rig = Rig::new(usize::MAX / 2, false);
    rig.streams.release(rig.id, true, 0);
    rig.turn(0);
    let (ticket, charge) = (backend.ticket(None).unwrap(), Charge::new(rig.tenant.clone()));
    rig.id = rig.streams.connect(ticket, OWNER, charge, usize::MAX, 0).unwrap();
    rig.streams.take(rig.id, abi::EVENT_DATA, b"last words");
    rig.streams.release(rig.id, false, 0);
    for _ in 0..3 {
        rig.turn(SECOND);
    }
    assert_eq!(backend.failover.take_failures(), 1);
    let (mut peer, mut received) = (working.accept().unwrap().0, String::new());
    rig.turn(0);
    peer.read_to_string(&mut received).unwrap();
    assert_eq!(received, "last words");
}

#[test]
fn batched_data_leaves_before_its_stream_ends() {
    for has_ended in [false, true] {
        let mut rig = Rig::new(usize::MAX / 2, false);
        for _ in 0..100 {
            assert!(rig.streams.take_into_batch(rig.id, b"ab"));
        }
        if has_ended {
            rig.streams.take(rig.id, abi::EVENT_END, &[]);
        }
        rig.streams.release(rig.id, false, 0);
        let mut received = String::new();
        rig.peer.set_nonblocking(false).unwrap();
        rig.peer.read_to_string(&mut received).unwrap();
        assert_eq!(received, "ab".repeat(100));
    }
}

#[test]
fn a_guest_that_oversteps_its_window_loses_the_connection() {
    let mut rig = Rig::new(usize::MAX / 2, false);
    let (error, written) = rig.flood();
    assert!(error == Errno::EPROTO && written < 1 << 20);
    rig.finish(true);
}

#[test]
fn a_spill_that_its_tenant_cannot_afford_loses_the_connection() {
    let mut rig = Rig::new(5000, false);
    assert_eq!(rig.flood().0, Errno::ENOBUFS);
    assert!(rig.tenant.memory.load(SeqCst) <= 5000);
    rig.finish(true);
}

#[test]
fn a_closed_socket_is_charged_until_the_kernel_has_sent_what_it_holds() {
    for peer_reads in [true, false] {
        let mut rig = Rig::new(usize::MAX / 2, true);
        SockRef::from(&rig.peer).set_recv_buffer_size(4096).unwrap();
        rig.peer.shutdown(Shutdown::Write).unwrap();
        // Until the peer's window is full, and the kernel keeps the last write.
        while rig.tenant.memory.load(SeqCst) < 40_000 {
            rig.turn(0);
            rig.streams.take(rig.id, abi::EVENT_DATA, &[7; 40_000]);
            std::thread::sleep(std::time::Duration::from_millis(50));
            rig.turn(SECOND);
            rig.turn(SECOND);
        }
        rig.streams.release(rig.id, false, rig.now_ns);
        for _ in 0..10 {
            rig.turn(SECOND);
        }
        assert!(rig.tenant.memory.load(SeqCst) >= 40_000);
        rig.peer.set_nonblocking(false).unwrap();
        if peer_reads {
            rig.peer.read_to_end(&mut Vec::new()).unwrap();
        }
        for _ in 0..if peer_reads { 3 } else { 35 } {
            rig.turn(SECOND);
        }
        assert!(rig.streams.is_empty());
    }
}

#[test]
fn no_guest_or_peer_breaks_a_stream_or_garbles_its_bytes() {
    let (mut delivered, mut failed) = (0, 0);
    for seed in 0..150 {
        let mut rng = Rng::with_seed(seed);
        let mut rig = Rig::new([usize::MAX / 2, 100_000][rng.usize(..2)], rng.bool());
        let noise: Vec<u8> = (0..2 * abi::MAX_LEN).map(|_| rng.u8(..)).collect();
        let (mut to_peer, mut at_peer) = (Vec::<u8>::new(), Vec::new());
        let (mut to_guest, mut at_guest) = (Vec::<u8>::new(), Vec::new());
        for _ in 0..300 {
            let len = rng.usize(..=abi::MAX_LEN) >> rng.u32(..12);
            let bytes = &noise[rng.usize(..abi::MAX_LEN)..][..len];
            match rng.u8(..200) {
                0 => rig.streams.take(rig.id, abi::EVENT_END, bytes),
                1 => drop(rig.peer.shutdown(Shutdown::Write)),
                2..25 => {
                    to_peer.extend(bytes);
                    rig.streams.take_into_batch(rig.id, bytes);
                }
                25..50 => {
                    to_peer.extend(bytes);
                    rig.streams.take(rig.id, abi::EVENT_DATA, bytes);
                }
                50..70 => {
                    let credit = rng.u32(..) >> rng.u32(..32);
                    rig.streams.take(rig.id, abi::EVENT_CREDIT, &credit.to_le_bytes());
                }
                70..100 => to_guest.extend(&bytes[..rig.peer.write(bytes).unwrap_or(0)]),
                100..120 => drop(rig.peer.read_to_end(&mut at_peer)),
                120..140 => at_guest.extend(rig.guest_reads()),
                _ => match rig.turn(rng.u64(..SECOND / 10)) {
                    None | Some(Fed::Open { .. }) => {}
                    Some(Fed::Finished) => break,
                    Some(Fed::Failed { .. }) => {
                        failed += 1;
                        break;
                    }
                },
            }
            assert!(rig.tenant.memory.load(SeqCst) <= rig.tenant.limit);
        }
        assert!(to_peer.starts_with(&at_peer) && to_guest.starts_with(&at_guest), "seed {seed}");
        delivered += at_peer.len().min(at_guest.len());
        rig.finish(rng.bool());
    }
    assert!(delivered > 1 << 20 && failed > 10);
}
