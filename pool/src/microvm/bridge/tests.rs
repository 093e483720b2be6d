//! Drives a `Router` with a second smoltcp stack as its guest, and with hostile frames.

use super::channel::Notice;
use super::packets::{GATEWAY, GUEST, Wire};
use super::router::Router;
use super::streams::MAX_CONNECTIONS;
use super::{BackendAddress, Network};
use mma::abi::{self, Header, Peer};
use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::time::Instant;
use smoltcp::wire::{ETHERNET_HEADER_LEN, HardwareAddress, IpAddress};
use std::net::Ipv4Addr;
use std::time::Duration;

const PORT: u16 = 8000;
const BACKEND: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const CLIENT: [u8; 4] = [203, 0, 113, 7];

struct Bench {
    router: Router,
    guest: Interface,
    sockets: SocketSet<'static>,
    wire: Wire,
    now: Duration,
    /// Every frame that the guest has sent.
    frames: Vec<Vec<u8>>,
    /// One frame in this many is lost. 0 loses none.
    loss: u32,
    random: fastrand::Rng,
}

impl Bench {
    /// A router whose guest listens, and has been seen to.
    fn new(seed: u64) -> Self {
        let backend = BackendAddress { address: BACKEND, port: 443, name: "api".into() };
        let network =
            Network { port: PORT, has_tcp: true, backends: vec![backend], ..Network::default() };
        let mut wire = Wire::default();
        let mut guest = Interface::new(Config::new(HardwareAddress::Ip), &mut wire, Instant::ZERO);
        guest.set_any_ip(true);
        guest.routes_mut().add_default_ipv4_route(GATEWAY).unwrap();
        let mut bench = Self {
            router: Router::new(network, seed),
            guest,
            sockets: SocketSet::new(Vec::new()),
            wire,
            now: Duration::ZERO,
            frames: Vec::new(),
            loss: 0,
            random: fastrand::Rng::with_seed(seed),
        };
        assert!(bench.settle().is_empty());
        let listener = bench.socket(|socket, _| socket.listen(PORT).unwrap());
        assert_eq!(Notice::of(bench.settle()[0].0), Some(Notice::Ready));
        bench.sockets.remove(listener);
        bench
    }

    fn socket(&mut self, open: impl FnOnce(&mut Socket, &mut Interface)) -> SocketHandle {
        let buffer = || SocketBuffer::new(vec![0; 20_000]);
        let mut socket = Socket::new(buffer(), buffer());
        open(&mut socket, &mut self.guest);
        self.sockets.add(socket)
    }

    fn get(&mut self, socket: SocketHandle) -> &mut Socket<'static> {
        self.sockets.get_mut(socket)
    }

    fn open(&mut self, conn: u32, address: [u8; 4], ip_version: u8) {
        let mut peer = Peer { ip_version, protocol: libc::IPPROTO_TCP as u8, ..Peer::default() };
        peer.address[..4].copy_from_slice(&address);
        self.router.take_message(Header::new(abi::EVENT_OPEN, conn), bytemuck::bytes_of(&peer));
    }

    /// Opens the connection 1 from a client, and returns the guest's end.
    fn accept(&mut self, address: [u8; 4], ip_version: u8) -> SocketHandle {
        let socket = self.socket(|socket, _| socket.listen(PORT).unwrap());
        self.open(1, address, ip_version);
        assert!(self.settle().is_empty());
        socket
    }

    fn connect(&mut self, address: Ipv4Addr, port: u16) -> SocketHandle {
        let from = (GUEST, self.random.u16(1024..));
        self.socket(|socket, guest| socket.connect(guest.context(), (address, port), from).unwrap())
    }

    fn is_lost(&mut self) -> bool {
        self.loss > 0 && self.random.u32(..self.loss) == 0
    }

    /// Lets both sides run for a while, and returns the router's messages.
    fn settle(&mut self) -> Vec<(Header, Vec<u8>)> {
        for _ in 0..5 {
            self.now += Duration::from_millis(10);
            let now = Instant::from_micros(self.now.as_micros() as i64);
            self.router.poll(self.now);
            for frame in self.router.take_frames() {
                if !self.is_lost() {
                    self.wire.received = Some(frame[ETHERNET_HEADER_LEN..].to_vec());
                    self.guest.poll_ingress_single(now, &mut self.wire, &mut self.sockets);
                }
            }
            self.guest.poll(now, &mut self.wire, &mut self.sockets);
            for frame in std::mem::take(&mut self.wire.frames) {
                if !self.is_lost() {
                    self.router.take_frame(&frame, self.now);
                }
                self.frames.push(frame);
            }
        }
        self.router.messages.queue.drain(..).collect()
    }

    fn events(&mut self) -> Vec<u8> {
        self.settle().iter().map(|(header, _)| header.event).collect()
    }
}

#[test]
fn the_guest_sees_the_client_s_address_if_it_can_answer_to_it() {
    for (address, version, seen) in
        [(CLIENT, 4, CLIENT.into()), (CLIENT, 6, GATEWAY), ([127, 0, 0, 1], 4, GATEWAY)]
    {
        let mut bench = Bench::new(1);
        let socket = bench.accept(address, version);
        assert_eq!(bench.get(socket).remote_endpoint().unwrap().addr, IpAddress::Ipv4(seen));
    }
}

#[test]
fn only_a_listed_backend_is_opened_and_only_for_a_client() {
    let mut bench = Bench::new(1);
    let refuses = |bench: &mut Bench, address, port| {
        let socket = bench.connect(address, port);
        bench.events() == [abi::EVENT_LOG] && bench.get(socket).state() == State::Closed
    };
    assert!(refuses(&mut bench, BACKEND, 443));
    bench.router.take_message(Header::new(abi::EVENT_START, 0), &[]);
    assert!(refuses(&mut bench, BACKEND, 444));
    assert!(refuses(&mut bench, CLIENT.into(), 443));

    let socket = bench.connect(BACKEND, 443);
    let [(open, name)] = &bench.settle()[..] else { panic!() };
    assert!(open.event == abi::EVENT_OPEN && open.is_backend() && name == b"api");
    assert_eq!(bench.get(socket).state(), State::SynSent);
    let accepted = Header { direction: abi::REPLY, ..Header::new(abi::EVENT_CREDIT, open.conn) };
    bench.router.take_message(accepted, &[0; 4]);
    bench.settle();
    assert_eq!(bench.get(socket).state(), State::Established);
}

#[test]
fn a_neighbour_that_ignores_its_window_loses_the_connection() {
    let mut bench = Bench::new(1);
    let socket = bench.accept(CLIENT, 4);
    for _ in 0..2 {
        bench.router.take_message(Header::new(abi::EVENT_DATA, 1), &[0; abi::WINDOW]);
    }
    assert_eq!(bench.events(), [abi::EVENT_CLOSE]);
    assert_eq!(bench.get(socket).state(), State::Closed);
}

#[test]
fn connections_past_the_limit_are_refused() {
    let mut bench = Bench::new(1);
    for conn in 0..=MAX_CONNECTIONS as u32 {
        bench.open(conn, CLIENT, 4);
    }
    let [(refusal, _)] = bench.router.messages.queue.make_contiguous() else { panic!() };
    assert_eq!((refusal.event, refusal.conn), (abi::EVENT_CLOSE, MAX_CONNECTIONS as u32));
}

/// The guest echoes. The daemon takes its time over credit, for longer than smoltcp's TIME-WAIT.
#[test]
fn a_stream_survives_loss_and_a_slow_reader() {
    for seed in 0..10 {
        let mut bench = Bench::new(seed);
        let socket = bench.accept(CLIENT, 4);
        bench.loss = 30;
        let data: Vec<u8> = (0..bench.random.usize(..300_000)).map(|n| (n / 7) as u8).collect();
        let (mut unsent, mut echoed) = (Some(&data[..]), Vec::new());
        let (mut in_flight, mut owed, mut has_ended) = (0, 0_u32, false);
        while !has_ended {
            assert!(bench.now < Duration::from_secs(3600), "seed {seed} is stuck");
            if let Some(rest) = unsent.filter(|_| in_flight < abi::WINDOW) {
                let (part, rest) =
                    rest.split_at(bench.random.usize(1..abi::MAX_LEN).min(rest.len()));
                let event = if part.is_empty() { abi::EVENT_END } else { abi::EVENT_DATA };
                bench.router.take_message(Header::new(event, 1), part);
                in_flight += part.len() + abi::SLOT;
                unsent = Some(rest).filter(|_| !part.is_empty());
            }
            let guest = bench.get(socket);
            let mut buffer = vec![0; guest.send_capacity() - guest.send_queue()];
            match guest.recv_slice(&mut buffer) {
                Ok(len) => assert_eq!(guest.send_slice(&buffer[..len]), Ok(len)),
                Err(_) => guest.close(),
            }
            for (header, body) in bench.settle() {
                match header.event {
                    abi::EVENT_CREDIT => {
                        in_flight -= bytemuck::pod_read_unaligned::<u32>(&body) as usize
                    }
                    abi::EVENT_END => has_ended = true,
                    event => {
                        assert!(event == abi::EVENT_DATA && (owed as usize) < abi::WINDOW);
                        owed += (body.len() + abi::SLOT) as u32;
                        echoed.extend(body);
                    }
                }
            }
            if bench.random.u32(..300) == 0 {
                let credit = std::mem::take(&mut owed).to_le_bytes();
                bench.router.take_message(Header::new(abi::EVENT_CREDIT, 1), &credit);
            }
        }
        assert!(echoed == data, "seed {seed}");
    }
}

/// Damages the frames of a guest that serves a client and calls its backend.
#[test]
fn hostile_frames_reach_only_the_guest_s_own_connections() {
    for seed in 0..200 {
        let mut bench = Bench::new(seed);
        bench.router.take_message(Header::new(abi::EVENT_START, 0), &[]);
        let socket = bench.accept(CLIENT, 4);
        bench.get(socket).send_slice(b"hello").unwrap();
        bench.connect(BACKEND, 443);
        bench.settle();
        // A query for the address of `api`, as the guest would send it.
        let query = b"id\x01\0\0\x01\0\0\0\0\0\0\x03api\0\0\x01\0\x01";
        bench.wire.send_udp(std::net::SocketAddrV4::new(GUEST, 5000), 53, query);
        bench.frames.append(&mut bench.wire.frames);

        for _ in 0..300 {
            let mut frame = bench.random.choice(&bench.frames).unwrap().clone();
            for _ in 0..bench.random.usize(..4) {
                let at = bench.random.usize(..frame.len());
                frame[at] = bench.random.u8(..);
            }
            frame.truncate(bench.random.usize(..1000));
            bench.router.take_frame(&frame, bench.now);
            bench.now += Duration::from_millis(50);
            bench.router.poll(bench.now);
            for (header, body) in bench.router.messages.queue.drain(..) {
                match header.event {
                    abi::EVENT_LOG => {}
                    abi::EVENT_OPEN => assert!(header.is_backend() && body == b"api"),
                    _ => assert!(header.is_backend() || header.conn == 1, "{header:?}"),
                }
            }
        }
    }
}
