#![cfg(test)]

use fastrand::Rng;
use memmap2::{MmapMut, MmapRaw};
use mma::abi::{self, HEADER_SIZE, Header, MAX_LEN, SLOT};
use mma::{Consumer, Corrupt, Full, Producer, Ring, channel};
use std::collections::VecDeque;
use std::sync::Arc;

const HEAD: usize = 0;
const TAIL: usize = 4;
const START: usize = SLOT;
/// Fills the mapping around a ring, and is in no message.
const FENCE: u8 = 0xa5;

/// A ring as its peer has it: plain memory.
struct Peer(Arc<MmapRaw>);

impl Peer {
    fn new(slots: usize) -> (Self, Ring) {
        let mut memory = MmapMut::map_anon(START + slots * SLOT + MAX_LEN).unwrap();
        memory[TAIL + 4..].fill(FENCE);
        memory[START..][..slots * SLOT].fill(0);
        let memory = Arc::new(MmapRaw::from(memory));
        (Self(memory.clone()), Ring::new(memory, HEAD, TAIL, START, slots))
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: this is the whole mapping, and no test uses its ring while it holds the slice.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_mut_ptr(), self.0.len()) }
    }

    fn write(&mut self, at: usize, value: impl bytemuck::Pod) {
        self.bytes()[at..][..size_of_val(&value)].copy_from_slice(bytemuck::bytes_of(&value));
    }
}

fn data(conn: u32) -> Header {
    Header::new(abi::EVENT_DATA, conn)
}

fn take(consumer: &mut Consumer) -> Result<Option<(Header, Vec<u8>)>, Corrupt> {
    let taken = consumer.peek()?.map(|message| {
        let mut body = vec![0; message.header.len as usize];
        message.read(&mut body);
        (message.header, body)
    });
    consumer.pop();
    Ok(taken)
}

#[test]
fn a_ring_is_a_queue() {
    let mut rng = Rng::with_seed(1);
    let (mut producer, mut consumer) = channel(256).unwrap();
    let (mut model, mut published, mut refused) = (VecDeque::new(), 0, 0);
    for conn in 0..50_000 {
        match rng.u8(..8) {
            0..4 => {
                let mut body = vec![0; rng.usize(..40 * SLOT) >> rng.u8(..6)];
                rng.fill(&mut body);
                let (first, second) = body.split_at(rng.usize(..=body.len()));
                producer.sync().unwrap();
                if producer.push(data(conn), &[first, second]).is_ok() {
                    model.push_back((Header { len: body.len() as u32, ..data(conn) }, body));
                } else {
                    assert!(!model.is_empty());
                    refused += 1;
                }
            }
            4 => {
                producer.publish();
                published = model.len();
            }
            _ => {
                consumer.sync().unwrap();
                let expected = if published > 0 { model.pop_front() } else { None };
                published -= usize::from(expected.is_some());
                assert_eq!(take(&mut consumer), Ok(expected));
                consumer.release();
            }
        }
    }
    assert!((1000..20_000).contains(&refused));
}

#[test]
fn indices_wrap_at_32_bits() {
    // One message and a pad make a whole lap, so a few thousand steps are enough.
    const SLOTS: u32 = 1 << 20;
    let (mut peer, ring) = Peer::new(SLOTS as usize);
    let mut consumer = Consumer::new(ring);
    peer.write(START, data(7));
    peer.write(START + SLOT, Header::new(abi::EVENT_PAD, 0));
    for lap in 1..=u32::MAX / SLOTS + 2 {
        peer.write(HEAD, lap.wrapping_mul(SLOTS));
        consumer.sync().unwrap();
        assert_eq!(take(&mut consumer), Ok(Some((data(7), vec![]))));
        assert_eq!(take(&mut consumer), Ok(None));
    }
}

#[test]
fn a_ring_full_of_data_still_takes_a_close() {
    let (mut producer, _) = channel(abi::RING_SLOTS).unwrap();
    assert_eq!(producer.push(data(1), &[&[0; MAX_LEN + 1]]), Err(Full));
    assert_eq!(producer.push(data(1), &[&[0; MAX_LEN]]), Ok(()));
    while producer.push(data(1), &[]).is_ok() {}
    assert_eq!(producer.push(Header::new(abi::EVENT_CLOSE, 1), &[]), Ok(()));
}

#[test]
fn two_threads_lose_and_garble_nothing() {
    const COUNT: u32 = 20_000;
    let body = |conn: u32| vec![conn as u8; conn as usize * 37 % 500];
    let (mut producer, mut consumer) = channel(1024).unwrap();
    let sender = std::thread::spawn(move || {
        for conn in 0..COUNT {
            while producer.push(data(conn), &[&body(conn)]).is_err() {
                std::thread::yield_now();
                producer.sync().unwrap();
            }
            producer.publish();
        }
    });
    for conn in 0..COUNT {
        while consumer.is_empty() {
            std::thread::yield_now();
            consumer.sync().unwrap();
        }
        let (header, bytes) = take(&mut consumer).unwrap().unwrap();
        assert_eq!((header.conn, bytes), (conn, body(conn)));
        consumer.release();
    }
    sender.join().unwrap();
}

#[test]
fn each_limit_on_a_length_is_exact() {
    const SLOTS: usize = abi::RING_SLOTS;
    // A message in slot `at`, with all slots before `head` published.
    let accepts = |at: usize, head: usize, len: usize| {
        let (mut peer, ring) = Peer::new(SLOTS);
        let mut consumer = Consumer::new(ring);
        peer.write(HEAD, at as u32);
        consumer.sync().unwrap();
        while take(&mut consumer).unwrap().is_some() {}
        peer.write(START + at * SLOT, Header { len: len as u32, ..data(1) });
        peer.write(HEAD, head as u32);
        consumer.sync().and_then(|()| take(&mut consumer)).map(|taken| taken.is_some())
    };
    let two_slots = 2 * SLOT - HEADER_SIZE;
    for (at, head, len) in
        [(0, SLOTS, MAX_LEN), (0, 2, two_slots), (SLOTS - 2, SLOTS + 9, two_slots)]
    {
        assert_eq!(accepts(at, head, len), Ok(true));
        assert_eq!(accepts(at, head, len + 1), Err(Corrupt::Length));
    }
    assert_eq!(accepts(0, SLOTS + 1, 0), Err(Corrupt::Index));
    assert_eq!(accepts(5, 4, 0), Err(Corrupt::Index));
}

/// Mostly near `base`, which gets further than a wild number does.
fn near(rng: &mut Rng, base: u32, spread: u32) -> u32 {
    if rng.u8(..16) == 0 { rng.u32(..) } else { base.wrapping_add(rng.u32(..spread)) }
}

#[test]
fn a_hostile_producer_cannot_lead_the_host_out_of_the_ring() {
    const SLOTS: usize = 32;
    let mut rng = Rng::with_seed(2);
    let (mut peer, ring) = Peer::new(SLOTS);
    let mut consumer = Consumer::new(ring);
    let (mut taken, mut refused) = (0, 0);
    for _ in 0..50_000 {
        let len = near(&mut rng, 0, 4 * SLOT as u32) & 0x7f7f_7f7f; // never holds FENCE
        let header = Header { len, ..Header::new(rng.u8(..10), 0) };
        peer.write(START + rng.usize(..SLOTS) * SLOT, header);
        let tail = bytemuck::pod_read_unaligned(&peer.bytes()[TAIL..][..4]);
        peer.write(HEAD, near(&mut rng, tail, SLOTS as u32 + 4));
        let before = taken;
        let batch = consumer.sync().and_then(|()| {
            while let Some((_, body)) = take(&mut consumer)? {
                taken += 1;
                assert!(!body.contains(&FENCE) && taken - before <= SLOTS);
            }
            Ok(())
        });
        consumer.release();
        refused += usize::from(batch.is_err());
    }
    assert!(taken > 1000 && refused > 1000);
}

#[test]
fn a_hostile_consumer_cannot_lead_the_host_out_of_the_ring() {
    const SLOTS: usize = 128;
    let mut rng = Rng::with_seed(3);
    let (mut peer, ring) = Peer::new(SLOTS);
    let mut producer = Producer::new(ring);
    let (mut tail, mut pushed) = (0_u32, 0);
    for _ in 0..50_000 {
        let head: u32 = bytemuck::pod_read_unaligned(&peer.bytes()[HEAD..][..4]);
        let claimed = near(&mut rng, tail.wrapping_sub(4), 60);
        peer.write(TAIL, claimed);
        if (tail..=head).contains(&claimed) {
            assert_eq!(producer.sync(), Ok(claimed > tail));
            tail = claimed;
        } else {
            assert_eq!(producer.sync(), Err(Corrupt::Index));
        }
        pushed += usize::from(producer.push(data(1), &[&vec![1; rng.usize(..1500)]]).is_ok());
        producer.publish();
    }
    let bytes = peer.bytes();
    let mut outside = bytes[TAIL + 4..START].iter().chain(&bytes[START + SLOTS * SLOT..]);
    assert!(pushed > 1000 && outside.all(|&byte| byte == FENCE));
}
