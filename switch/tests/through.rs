#![cfg(test)]

mod common;

use common::{Last, mutate};
use fastrand::Rng;
use mma::abi::{FORWARD, REPLY};
use std::net::IpAddr;
use switch::lookup::Match;
use switch::port::{Link, Memory};
use switch::wire::ip::{Fragment, Ip};
use switch::wire::{ICMP, ICMP6, TCP, UDP, offload};
use switch::{Arrival, Dropped, FlowKey, Gateway, PacketGateway};

const PAIRS: [[&str; 2]; 2] = [["198.18.0.1", "198.19.0.9"], ["2001:db8::1", "2001:db8:1::9"]];
const MACS: [u8; 12] = [2, 0, 0, 0, 0, 2, 2, 0, 0, 0, 0, 1];

struct Rig {
    gateway: PacketGateway,
    ports: [Memory; 2],
}

impl Rig {
    fn new() -> Self {
        let ports = [0xe, 0xf]
            .map(|last| Memory::new(Link { mac: Some([2, 0, 0, 0, 0, last]), mtu: 1500 }).unwrap());
        let [clients, uplink] = ports.clone().map(|port| Box::new(port) as _);
        Self { gateway: PacketGateway::new(clients, Some(uplink), []), ports }
    }

    fn arrive(
        &mut self,
        direction: u8,
        frame: &[u8],
    ) -> Result<Option<(Arrival, Vec<u8>)>, Dropped> {
        self.ports[usize::from(direction)].give(frame.to_vec());
        let mut last = Last(Ok(None));
        self.gateway.receive(direction.into(), 1, &mut last);
        last.0
    }

    fn left(&self, direction: u8) -> Vec<Vec<u8>> {
        self.ports[usize::from(direction ^ 1)].take_sent()
    }
}

fn packet([source, destination]: [IpAddr; 2], protocol: u8, payload: &[u8]) -> Vec<u8> {
    [&Ip::new(source, destination, protocol, payload).header(1), payload].concat()
}

fn frame(packet: &[u8]) -> Vec<u8> {
    [&MACS[..], if packet[0] >> 4 == 4 { &[8, 0][..] } else { &[0x86, 0xdd] }, packet].concat()
}

/// For each version: TCP, UDP, ping, GRE, and an error about UDP.
fn samples() -> Vec<Vec<u8>> {
    let transport = [&[0, 1, 0, 2, 0, 24, 0, 0][..], &[0; 4], &[0x50, 16], &[0; 10]].concat();
    let of_pair = |pair: [&str; 2]| {
        let [a, b]: [IpAddr; 2] = pair.map(|text| text.parse().unwrap());
        let (icmp, echo, error) = if a.is_ipv4() { (ICMP, 8, 3) } else { (ICMP6, 128, 1) };
        let about = [&[error, 0, 0, 0, 0, 0, 0, 0], &packet([b, a], UDP, &transport)[..]].concat();
        [
            (TCP, &transport[..]),
            (UDP, &transport),
            (icmp, &[echo, 0, 0, 0, 0, 9, 0, 1]),
            (47, b"data"),
            (icmp, &about),
        ]
        .map(|(protocol, payload)| packet([a, b], protocol, payload))
    };
    PAIRS.into_iter().flat_map(of_pair).collect()
}

#[test]
fn a_damaged_frame_is_dropped_passed_or_given_to_a_flow_that_can_send_it_on() {
    let (mut rng, mut rig, samples, mut seen) = (Rng::with_seed(1), Rig::new(), samples(), [0; 3]);
    for _ in 0..200_000 {
        let (direction, sample) = (rng.u8(..2), frame(&samples[rng.usize(..samples.len())]));
        let mut frame = mutate(&mut rng, sample, 14);
        if frame.len() > 12 && rng.u8(..8) == 0 {
            frame.splice(12..12, [0x81, 0, 0, 5].repeat(rng.usize(1..4)));
        }
        offload::finish_checksum_if_due(&mut frame);
        let result = rig.arrive(direction, &frame);
        if let Ok(Some((Arrival { key, route, .. }, packet))) = &result {
            rig.gateway.send(key, route, direction, packet).unwrap();
        }
        let left = rig.left(direction);
        let is_rebuilt =
            matches!(&result, Ok(Some((arrival, _))) if arrival.route.reassembled != 0);
        assert!(is_rebuilt || left.iter().all(|left| frame.starts_with(left)));
        assert!(result.is_ok() || left.is_empty());
        assert!(rig.left(direction ^ 1).is_empty());
        seen[result.map_or(0, |taken| 1 + usize::from(taken.is_some()))] += 1;
    }
    assert!(seen.iter().all(|&count| count > 2000), "{seen:?}");
}

#[test]
fn a_middlebox_can_send_only_what_would_arrive_on_its_own_flow() {
    let (mut rng, mut rig) = (Rng::with_seed(2), Rig::new());
    for sample in samples() {
        let Arrival { key, route, .. } = rig.arrive(FORWARD, &frame(&sample)).unwrap().unwrap().0;
        assert_eq!(rig.gateway.send(&key, &route, REPLY, &sample), Err(Dropped::Forged));
        let mut refused = 0;
        for _ in 0..10_000 {
            let result =
                rig.gateway.send(&key, &route, FORWARD, &mutate(&mut rng, sample.clone(), 0));
            refused += usize::from(result == Err(Dropped::Forged));
            for left in rig.left(FORWARD) {
                assert_eq!(rig.arrive(FORWARD, &left).unwrap().unwrap().0.key, key);
            }
        }
        assert!((1000..9000).contains(&refused));
    }
}

#[test]
fn a_damaged_dhcp_answer_skips_the_chain_only_if_it_still_fits_its_request() {
    let (mut rng, mut rig, mut passed) = (Rng::with_seed(5), Rig::new(), 0);
    let message = |ports: [u8; 4], operation: u8, ends: [&str; 2]| {
        let mut payload = [&ports[..], &[0, 248, 0, 0, operation], &[0; 239]].concat();
        payload[12..16].copy_from_slice(b"xid!");
        payload[24..28].copy_from_slice(&[198, 18, 0, 50]);
        frame(&packet(ends.map(|text| text.parse().unwrap()), UDP, &payload))
    };
    let request = message([0, 68, 0, 67], 1, ["0.0.0.0", "255.255.255.255"]);
    let mut answer = message([0, 67, 0, 68], 2, ["198.19.0.9", "198.18.0.50"]);
    answer[..12].rotate_left(6);
    for _ in 0..20_000 {
        let _ = rig.arrive(FORWARD, &mutate(&mut rng, request.clone(), 14));
        assert!(rig.arrive(FORWARD, &request).unwrap().is_none());
        rig.left(FORWARD);
        let damaged = mutate(&mut rng, answer.clone(), 14);
        let _ = rig.arrive(REPLY, &damaged);
        // What is not IPv4 passes anyway.
        if !rig.left(REPLY).is_empty() && damaged[12..14] == [8, 0] && damaged[30] == 198 {
            // The protocol, the ports and the operation.
            assert!([23, 34, 35, 36, 37, 42].iter().all(|&at| damaged[at] == answer[at]));
            passed += 1;
        }
    }
    assert!((5000..19_000).contains(&passed), "{passed}");
}

#[test]
fn fragments_leave_in_sizes_that_any_path_takes_with_their_class() {
    for (pair, most) in PAIRS.into_iter().zip([1500, 1280]) {
        let (mut rig, [a, b], payload) =
            (Rig::new(), pair.map(|text| text.parse().unwrap()), [7; 1600]);
        let mut part = |offset: usize| {
            let fragment = Some(Fragment { id: 5, offset, more: offset == 0 });
            let ip = Ip { fragment, class: 0xb8, ..Ip::new(a, b, UDP, &payload[..800]) };
            rig.arrive(FORWARD, &frame(&[&ip.header(0), ip.payload].concat())).unwrap()
        };
        assert!(part(800).is_none());
        let (Arrival { key, route, .. }, whole) = part(0).unwrap();
        rig.gateway.send(&key, &route, FORWARD, &whole).unwrap();
        let left = rig.left(FORWARD);
        assert!(left.len() == 2 && left.iter().all(|frame| frame.len() <= 14 + most));
        let again = left.iter().find_map(|frame| rig.arrive(FORWARD, frame).unwrap()).unwrap().1;
        assert_eq!(
            Ip::parse(&again).unwrap().0,
            Ip { class: 0xb8, ..Ip::new(a, b, UDP, &payload) }
        );
    }
}

#[test]
fn a_long_segment_splits_into_valid_ones_and_a_damaged_one_into_anything() {
    let (mut rng, mut scratch) = (Rng::with_seed(3), vec![0; 4096]);
    for _ in 0..5000 {
        let ends = PAIRS[rng.usize(..2)].map(|text| text.parse().unwrap());
        let ((protocol, header), size) = ([(TCP, 24), (UDP, 8)][rng.usize(..2)], rng.usize(1..300));
        let mut payload: Vec<_> = (0..header + rng.usize(5..900)).map(|_| rng.u8(..)).collect();
        payload[12] = 0x60;
        let (whole, mut data) = (packet(ends, protocol, &payload), Vec::new());
        let sequence = |payload: &[u8]| u32::from_be_bytes(payload[4..8].try_into().unwrap());
        let split = offload::split(Ip::parse(&whole).unwrap(), size, &mut scratch, |piece| {
            let (ip, all) = Ip::parse(piece).unwrap();
            assert!(
                all == piece
                    && ip.has_good_checksum()
                    && ip.transport().is_ok()
                    && ip.payload.len() <= header + size
            );
            assert!(
                protocol == UDP
                    || sequence(ip.payload) == sequence(&payload).wrapping_add(data.len() as u32)
            );
            data.extend_from_slice(&ip.payload[header..]);
        });
        assert_eq!((split, &data[..]), (Ok(()), &payload[header..]));
        if let Ok(damaged) = Ip::parse(&mutate(&mut rng, whole[..whole.len().min(90)].to_vec(), 0))
        {
            let _ = offload::split(damaged, size - 1, &mut scratch, |_| {});
        }
    }
}

#[test]
fn two_matches_overlap_exactly_if_some_flow_fits_both() {
    let mut rng = Rng::with_seed(4);
    let prefixes =
        ["198.18.0.0/31", "198.18.0.1/32", "198.18.0.2/32", "0.0.0.0/0", "2001:db8::/32", "::/0"];
    let addresses = [&["198.18.0.0", "198.18.0.1", "198.18.0.2"][..], &["2001:db8::1"]];
    let mut flows = Vec::new();
    for (family, n) in addresses.iter().flat_map(|family| (0..81).map(move |n| (family, n))) {
        let address = |n: usize| FlowKey::octets(family[n % family.len()].parse().unwrap());
        let (service_port, vlans) = (n as u16 / 9 % 3, [n as u16 / 27, 0]);
        flows.push(FlowKey {
            client: address(n),
            service: address(n / 3),
            service_port,
            vlans,
            ..FlowKey::default()
        });
    }
    let mut any = || {
        let [clients, remotes] = [(); 2].map(|()| {
            (0..rng.u8(..3)).map(|_| prefixes[rng.usize(..6)].parse().unwrap()).collect()
        });
        let [ports, vlans] = [(); 2].map(|()| {
            (0..rng.u8(..2))
                .map(|_| (rng.u16(..3), rng.u16(..2)))
                .map(|(first, more)| (first, first + more))
                .collect()
        });
        Match { clients, remotes, ports, vlans, ..Match::default() }
    };
    for _ in 0..3000 {
        let (one, other) = (any(), any());
        let shared = flows.iter().any(|flow| one.fit(flow).is_some() && other.fit(flow).is_some());
        assert_eq!(one.overlaps(&other), shared, "{one:?} {other:?}");
    }
}
