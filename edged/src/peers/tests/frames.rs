//! The parser gives back what was written, and survives anything else.

use super::model::Host;
use crate::datapath::context::KeyedCall;
use crate::datapath::context::peer_port::Tunnelled;
use crate::keys::{Key, KeyKind, KeyUse};
use crate::peers::frames::{Closing, Error, Frame, Hello, Open, PacketFrame, Purpose};
use crate::peers::frames::{RelativeLabel, StreamId};
use fastrand::Rng;
use mma::pipe::State;
use pool::pipeline::NEVER;
use switch::{Arrival, FlowKey, Route, wire};

/// A frame of each kind.
fn samples(id: StreamId) -> Vec<Vec<u8>> {
    let label = RelativeLabel::new([2, 900, NEVER], 1000);
    let client = FlowKey { client_port: 7, protocol: wire::TCP.into(), ..FlowKey::default() };
    let key_use = KeyUse { key: Key::new(KeyKind::Account, b"alice").unwrap(), expires_s: 5 };
    let call = KeyedCall { key_use, is_new_session: 1 };
    let route = Route { mtu: 1500, tags_len: 4, hops: 1, ..Route::default() };
    let arrival = Arrival::new(0, client, route, Arrival::CONTINUES);
    let kind = Tunnelled::ToInstance;
    let frames = [
        Frame::Hello(Hello { purpose: Purpose::Link, incarnation: 3, host: "b" }),
        Frame::Sync { opens: 0 },
        Frame::Ping,
        Frame::Open(Open {
            id: 9,
            epoch: 1,
            wants_answer: true,
            label,
            client,
            call,
            chain: "t/c",
        }),
        Frame::Refuse { id, epoch: 2, owner: "c" },
        Frame::Label { id, label },
        Frame::Data { id, offset: 0, data: b"data" },
        Frame::Ack { id, offset: 0 },
        Frame::Close { id, closing: Closing { offset: 4, state: State::Ended, is_idle: true } },
        Frame::Gone { id },
        Frame::Resume { id, moves: 1, offset: 0, is_answer: false },
        Frame::Unknown { id },
        Frame::Moved { id, moves: 2, host: "c" },
        Frame::Packet(PacketFrame { kind, arrival, chain: "t/c", origin: "c", data: b"packet" }),
    ];
    frames.iter().map(bytes_of).collect()
}

fn bytes_of(frame: &Frame) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame.write(&mut bytes);
    bytes
}

fn mutate(bytes: &mut Vec<u8>, rng: &mut Rng) {
    for _ in 0..rng.usize(..3) {
        let at = rng.usize(4..=bytes.len());
        match rng.u8(..5) {
            0 => bytes.truncate(at),
            1 => bytes.insert(at, rng.u8(..)),
            2 => bytes[at..].iter_mut().take(8).for_each(|byte| *byte = u8::MAX),
            _ => bytes[at..].iter_mut().take(1).for_each(|byte| *byte ^= 1 << rng.u8(..8)),
        }
    }
    let size =
        if rng.u8(..20) == 0 { rng.u32(..) >> rng.u32(..32) } else { bytes.len() as u32 - 4 };
    bytes[..4].copy_from_slice(&size.to_le_bytes());
}

#[test]
fn a_frame_is_parsed_only_once_it_is_whole() {
    for bytes in samples(1) {
        for len in 0..bytes.len() {
            let mut part = &bytes[..len];
            assert!(Frame::parse(&mut part).unwrap().is_none() && part.len() == len);
        }
        assert_eq!(bytes_of(&Frame::parse(&mut &bytes[..]).unwrap().unwrap()), bytes);
    }
    assert_eq!(Frame::parse(&mut &u32::MAX.to_le_bytes()[..]).unwrap_err(), Error::Malformed);
}

#[test]
fn a_label_keeps_its_durations_on_another_clock() {
    assert_eq!(RelativeLabel::new([3, 900, 1500], 1000).at(70_000), [3, 69_900, 70_500]);
    assert_eq!(RelativeLabel::new([1, NEVER, NEVER], 1000).at(5), [1, NEVER, NEVER]);
    assert_eq!(RelativeLabel::new([99, 2000, 0], 1000).at(5), [8, 5, 0]);
}

/// Each frame that is accepted is the one encoding of its fields, and a host with a stream acts on it.
#[test]
fn mutated_frames_are_refused_or_harmless() {
    let mut rng = Rng::with_seed(1);
    let (mut accepted, mut violations) = (0, 0);
    let mut host = Host::new(0);
    let peer = host.number_of(1);
    host.board.on_link_up(peer, 0);
    for _ in 0..2000 {
        let (mut near, far) = host.board.pipes.open().unwrap();
        near.write(b"some bytes").unwrap();
        host.board.detach(vec![far], "b", &host.tenant).unwrap();
        let samples = samples(host.board.streams.iter().next().unwrap().stream.id);
        for _ in 0..30 {
            let mut bytes = samples[rng.usize(..samples.len())].clone();
            mutate(&mut bytes, &mut rng);
            let mut rest = &bytes[..];
            let Ok(Some(frame)) = Frame::parse(&mut rest) else { continue };
            assert_eq!(bytes_of(&frame), bytes[..bytes.len() - rest.len()]);
            accepted += 1;
            violations += usize::from(host.board.on_frame(peer, frame).is_err());
            host.board.run();
        }
        for key in host.board.streams.keys_where(|_| true) {
            host.board.abort(key);
        }
        host.board.links[peer].output.clear();
    }
    assert!(accepted > 20_000 && violations > 2000, "{accepted} {violations}");
    assert_eq!(host.tenant.socket_memory(), 0);
}
