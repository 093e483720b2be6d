#![cfg(test)]

mod common;

use common::{Last, mutate};
use fastrand::Rng;
use mma::abi::REPLY;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use switch::port::{Link, Memory};
use switch::wire::ip::{Fragment, Ip};
use switch::wire::{self, ICMP, ICMP6, UDP};
use switch::{Arrival, Claim, Dropped, FlowKey, Gateway, PacketGateway};

const MAC: [u8; 6] = [2, 0, 0, 0, 0, 0xe];
const CLIENT_MAC: [u8; 6] = [2, 0, 0, 0, 0, 0xc];
const ETHERNET: usize = 14;
const MTU: usize = 1283;
/// A client and the service, for IPv4 and for IPv6.
const PAIRS: [(IpAddr, IpAddr); 2] = [
    (IpAddr::V4(Ipv4Addr::new(198, 18, 0, 1)), IpAddr::V4(Ipv4Addr::new(198, 18, 0, 10))),
    (v6(1), v6(0x10)),
];

const fn v6(last: u16) -> IpAddr {
    IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, last))
}

/// Chain 0 has udp/7000 and chain 1 has icmp, on both service addresses.
struct Rig {
    gateway: PacketGateway,
    port: Memory,
    now_ns: u64,
}

impl Rig {
    fn new() -> Self {
        let claims = PAIRS.into_iter().flat_map(|(_, address)| {
            [(UDP, 7000, 0), (ICMP, 0, 1)]
                .map(|(protocol, port, chain)| (Claim { address, protocol, port }, chain))
        });
        let port = Memory::new(Link { mac: Some(MAC), mtu: MTU }).unwrap();
        Self { gateway: PacketGateway::new(Box::new(port.clone()), None, claims), port, now_ns: 0 }
    }

    fn arrive(&mut self, frame: &[u8]) -> Result<Option<(Arrival, Vec<u8>)>, Dropped> {
        self.port.give(frame.to_vec());
        self.now_ns += 1;
        let mut last = Last(Ok(None));
        self.gateway.receive(0, self.now_ns, &mut last);
        last.0
    }

    /// The IP payload that the frame gives to a chain.
    fn payload(&mut self, frame: &[u8]) -> Result<Option<Vec<u8>>, Dropped> {
        Ok(self.arrive(frame)?.map(|(_, packet)| Ip::parse(&packet).unwrap().0.payload.to_vec()))
    }

    fn sent(&self) -> Vec<Vec<u8>> {
        self.port.take_sent()
    }
}

fn ip((source, destination): (IpAddr, IpAddr), protocol: u8, payload: &[u8]) -> Ip<'_> {
    Ip { hop_limit: 255, ..Ip::new(source, destination, protocol, payload) }
}

/// Fills in the payload's checksum.
fn packet(pair: (IpAddr, IpAddr), protocol: u8, mut payload: Vec<u8>) -> Vec<u8> {
    let checksum = ip(pair, protocol, &payload).payload_checksum();
    let at = if protocol == UDP { 6 } else { 2 };
    payload[at..at + 2].copy_from_slice(&if checksum == 0 { !0 } else { checksum }.to_be_bytes());
    [&ip(pair, protocol, &payload).header(1), &payload[..]].concat()
}

fn udp(pair: (IpAddr, IpAddr), from: u16, to: u16, len: usize) -> Vec<u8> {
    let mut payload = [from, to, len as u16 + 8, 0].map(u16::to_be_bytes).concat();
    payload.extend((0..len).map(|n| (n % 251) as u8));
    packet(pair, UDP, payload)
}

fn echo(pair: (IpAddr, IpAddr), is_request: bool, id: u8) -> Vec<u8> {
    let (protocol, kinds) = if pair.0.is_ipv4() { (ICMP, [0, 8]) } else { (ICMP6, [129, 128]) };
    packet(pair, protocol, vec![kinds[usize::from(is_request)], 0, 0, 0, 0, id, 0, 1])
}

fn frame(packet: &[u8]) -> Vec<u8> {
    let kind = if packet[0] >> 4 == 4 { wire::IPV4 } else { wire::IPV6 };
    [&MAC[..], &CLIENT_MAC, &kind.to_be_bytes(), packet].concat()
}

fn fragment(whole: &Ip, id: u32, offset: usize, end: usize) -> Vec<u8> {
    let fragment = Some(Fragment { id, offset, more: end < whole.payload.len() });
    let payload = &whole.payload[offset..end];
    frame(&[&Ip { fragment, payload, ..*whole }.header(0), payload].concat())
}

fn arp(operation: u8, target: u8) -> Vec<u8> {
    let start = [8, 6, 0, 1, 8, 0, 6, 4, 0, operation];
    [
        &[0xff; 6][..],
        &CLIENT_MAC,
        &start,
        &CLIENT_MAC,
        &[198, 18, 0, 1],
        &[0; 6],
        &[198, 18, 0, target],
    ]
    .concat()
}

fn solicitation(source: IpAddr, target: IpAddr) -> Vec<u8> {
    let body = [&[135, 0, 0, 0, 0, 0, 0, 0], &FlowKey::octets(target)[..]].concat();
    frame(&packet((source, "ff02::1:ff00:10".parse().unwrap()), ICMP6, body))
}

/// Source, destination, protocol and payload, read without the code under test.
fn fields(packet: &[u8]) -> ([u8; 16], [u8; 16], u8, &[u8]) {
    if packet[0] >> 4 == 4 {
        let address =
            |at| FlowKey::octets(<[u8; 4]>::try_from(&packet[at..at + 4]).unwrap().into());
        return (address(12), address(16), packet[9], &packet[usize::from(packet[0] & 15) * 4..]);
    }
    (
        packet[8..24].try_into().unwrap(),
        packet[24..40].try_into().unwrap(),
        packet[6],
        &packet[40..],
    )
}

#[test]
fn only_what_a_chain_claimed_arrives_whatever_the_frame() {
    let (mut rng, mut rig) = (Rng::with_seed(1), Rig::new());
    let mut seeds = vec![arp(1, 10), solicitation(v6(1), v6(0x10))];
    for pair in PAIRS {
        let mut plain = udp(pair, 5000, 7000, 24);
        let whole = Ip::parse(&plain).unwrap().0;
        seeds.extend([fragment(&whole, 1, 0, 16), fragment(&whole, 1, 16, 32)]);
        seeds.extend([frame(&plain), frame(&echo(pair, true, 9))]);
        plain[26..28].fill(0); // for IPv4: no UDP checksum to stop a mutation
        seeds.push(frame(&plain));
    }
    let mut arrived = 0;
    for _ in 0..200_000 {
        let seed = seeds[rng.usize(..seeds.len())].clone();
        let mut frame = mutate(&mut rng, seed, ETHERNET);
        match rng.u8(..16) {
            0 => rng.fill(frame.get_mut(ETHERNET + 1..).unwrap_or_default()),
            1 if frame.len() > 12 => {
                drop(frame.splice(12..12, [0x81, 0, 0, 5].repeat(rng.usize(1..4))))
            }
            _ => {}
        }
        let Ok(Some((Arrival { chain, key, .. }, packet))) = rig.arrive(&frame) else { continue };
        let (source, destination, protocol, payload) = fields(&packet);
        assert!(frame[..6] == MAC || frame[0] & 1 == 1);
        assert_eq!((key.client, key.service, key.protocol), (source, destination, protocol.into()));
        assert!(PAIRS.iter().any(|pair| pair.1 == key.service_address()));
        match (chain, protocol) {
            (0, UDP) => {
                assert_eq!(payload[..4], [key.client_port, 7000].map(u16::to_be_bytes).concat())
            }
            (1, ICMP) => assert_eq!(payload[0], 8),
            other => assert_eq!((other, payload[0]), ((1, ICMP6), 128)),
        }
        arrived += 1;
    }
    assert!(arrived > 5000);
}

#[test]
fn interleaved_fragments_reassemble_in_any_order() {
    let (mut rng, mut rig) = (Rng::with_seed(2), Rig::new());
    for round in 0..40 {
        // They share an identifier, and differ only in their addresses.
        let packets = [PAIRS[0], PAIRS[1], (v6(2), v6(0x10))].map(|pair| {
            udp(pair, 5000, 7000, if round == 0 { 65507 } else { rng.usize(2000..20_000) })
        });
        let wholes = packets.each_ref().map(|packet| Ip::parse(packet).unwrap().0);
        let mut frames = Vec::new();
        for (n, whole) in wholes.iter().enumerate() {
            let mut offset = 0;
            while offset < whole.payload.len() {
                let end = whole.payload.len().min(offset + 8 * rng.usize(1..180));
                frames.push((n, fragment(whole, round, offset, end)));
                offset = end;
            }
        }
        rng.shuffle(&mut frames);
        while let Some((n, frame)) = frames.pop() {
            let is_last = frames.iter().all(|other| other.0 != n);
            assert_eq!(rig.payload(&frame), Ok(is_last.then(|| wholes[n].payload.to_vec())));
        }
    }
}

#[test]
fn fragments_that_overlap_or_overrun_lose_their_packet() {
    for pair in PAIRS {
        let (packet, zeros) = (udp(pair, 5000, 7000, 40), vec![0; 65544]);
        let whole = Ip::parse(&packet).unwrap().0;
        let (shorter, longer) = (ip(pair, UDP, &zeros[..16]), ip(pair, UDP, &zeros));
        for bad in [
            fragment(&whole, 1, 16, 32),
            fragment(&shorter, 1, 8, 16),
            fragment(&longer, 1, 48, 56),
        ] {
            let mut rig = Rig::new();
            assert_eq!(rig.payload(&fragment(&whole, 1, 24, 48)), Ok(None));
            assert_eq!(rig.payload(&bad), Err(Dropped::Fragment));
            assert_eq!(rig.payload(&fragment(&whole, 1, 0, 24)), Ok(None));
        }
        for bad in [fragment(&whole, 1, 0, 12), fragment(&longer, 1, 65528, 65544)] {
            assert_eq!(Rig::new().payload(&bad), Err(Dropped::Fragment));
        }
    }
}

#[test]
fn unfinished_packets_have_a_budget_and_a_time_limit() {
    let (mut rig, packet) = (Rig::new(), udp(PAIRS[0], 5000, 7000, 8));
    let whole = Ip::parse(&packet).unwrap().0;
    for id in 0..64 {
        assert_eq!(rig.payload(&fragment(&whole, id, 0, 8)), Ok(None));
    }
    assert_eq!(rig.payload(&fragment(&whole, 64, 0, 8)), Err(Dropped::Fragment));
    for id in [1, 64] {
        assert_eq!(rig.payload(&fragment(&whole, id, 8, 16)), Ok(Some(whole.payload.to_vec())));
    }
    assert_eq!(rig.payload(&fragment(&whole, 0, 8, 16)), Ok(None), "the oldest was given up");
    rig.now_ns += 5_000_000_000;
    assert_eq!(rig.payload(&fragment(&whole, 2, 8, 16)), Ok(None));
}

#[test]
fn arp_is_answered_only_for_a_service_address() {
    let mut rig = Rig::new();
    for other in [arp(1, 11), arp(2, 10)] {
        assert_eq!(rig.payload(&other), Err(Dropped::Unclaimed));
    }
    assert_eq!(rig.payload(&arp(1, 10)), Ok(None));
    let start = [8, 6, 0, 1, 8, 0, 6, 4, 0, 2];
    let answer =
        [&CLIENT_MAC[..], &MAC, &start, &MAC, &[198, 18, 0, 10], &CLIENT_MAC, &[198, 18, 0, 1]];
    assert_eq!(rig.sent(), [answer.concat()]);
}

#[test]
fn a_solicitation_is_answered_only_for_a_service_address_and_from_this_link() {
    let (mut rig, (client, service)) = (Rig::new(), PAIRS[1]);
    let [mut routed, mut damaged] = [(); 2].map(|()| solicitation(client, service));
    routed[ETHERNET + 7] = 254;
    damaged[ETHERNET + 42] ^= 1;
    for other in [routed, damaged, solicitation(client, v6(0x11))] {
        assert_eq!(rig.payload(&other), Err(Dropped::Unclaimed));
    }
    let [nobody, everyone] = ["::", "ff02::1"].map(|text| text.parse().unwrap());
    for (from, to, mac, flags) in
        [(client, client, CLIENT_MAC, 0x60), (nobody, everyone, [0x33, 0x33, 0, 0, 0, 1], 0x20)]
    {
        assert_eq!(rig.payload(&solicitation(from, service)), Ok(None));
        let body = [&[136, 0, 0, 0, flags, 0, 0, 0][..], &FlowKey::octets(service), &[2, 1], &MAC];
        let answer = packet((service, to), ICMP6, body.concat());
        assert_eq!(rig.sent(), [[&mac[..], &MAC, &[0x86, 0xdd], &answer].concat()]);
    }
}

#[test]
fn a_reply_of_any_size_fits_the_link_and_reassembles() {
    for (client, service) in PAIRS {
        let mut rig = Rig::new();
        let request = frame(&udp((client, service), 5000, 7000, 0));
        let Arrival { key, route, .. } = rig.arrive(&request).unwrap().unwrap().0;
        for len in (MTU - 60..MTU).chain(2 * MTU - 120..2 * MTU).chain([0, 65507]) {
            let reply = udp((service, client), 7000, 5000, len);
            rig.gateway.send(&key, &route, REPLY, &reply).unwrap();
            let (sent, mut reassembly) = (rig.sent(), wire::reassembly::Reassembly::default());
            assert_eq!(sent.len() == 1, reply.len() <= MTU);
            let mut whole = None;
            for frame in sent {
                assert!(frame.len() <= ETHERNET + MTU && frame[..12] == [CLIENT_MAC, MAC].concat());
                let (ip, packet) = Ip::parse(&frame[ETHERNET..]).unwrap();
                let added = ip.fragment.map(|part| reassembly.add(&ip, part, [0; 2], 0).unwrap());
                whole = added.unwrap_or(Some(packet)).map(<[u8]>::to_vec);
            }
            assert_eq!(Ip::parse(&whole.unwrap()).unwrap().0, Ip::parse(&reply).unwrap().0);
        }
    }
}

#[test]
fn only_a_reply_on_its_own_flow_leaves_whatever_a_guest_writes() {
    let (mut rng, mut rig) = (Rng::with_seed(3), Rig::new());
    for (client, service) in PAIRS {
        let (there, back) = ((client, service), (service, client));
        // With the bytes of the payload that say which flow it is.
        let exchanges = [
            (udp(there, 5000, 7000, 4), udp(back, 7000, 5000, 4), [0, 1, 2, 3]),
            (echo(there, true, 9), echo(back, false, 9), [0, 0, 4, 5]),
        ];
        for (request, reply, naming) in exchanges {
            let Arrival { key, route, .. } = rig.arrive(&frame(&request)).unwrap().unwrap().0;
            assert_eq!(
                rig.gateway.send(&key, &route, REPLY, &echo(back, true, 9)),
                Err(Dropped::Forged)
            );
            let flow = |packet: &[u8]| {
                let (source, destination, protocol, payload) = fields(packet);
                let is_fragment = packet[0] >> 4 == 4 && packet[6..8] != [0, 0];
                (source, destination, protocol, is_fragment, naming.map(|at| payload[at]))
            };
            let mut left = 0;
            for _ in 0..20_000 {
                let result =
                    rig.gateway.send(&key, &route, REPLY, &mutate(&mut rng, reply.clone(), 0));
                let sent = rig.sent();
                assert_eq!(sent.len(), usize::from(result.is_ok()));
                sent.iter().for_each(|frame| assert_eq!(flow(&frame[ETHERNET..]), flow(&reply)));
                left += sent.len();
            }
            assert!((1000..15_000).contains(&left));
        }
    }
}
