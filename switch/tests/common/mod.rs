use fastrand::Rng;
use switch::{Arrival, Connection, Dropped, FlowKey, Sink, wire};

/// Takes what a chain listens for, or passes through, and keeps the last thing that it was told.
pub struct Last(pub Result<Option<(Arrival, Vec<u8>)>, Dropped>);

impl Sink for Last {
    fn take(&mut self, arrival: &mut Arrival, data: &[u8]) -> bool {
        self.0 = Ok(Some((*arrival, data.to_vec())));
        arrival.chain != Arrival::UNCLAIMED || arrival.key.is_through()
    }

    fn accept(&mut self, _: &mut Arrival, _: Connection) {
        unreachable!("a packet gateway accepts no socket");
    }

    fn may_want(&self, _: &FlowKey) -> bool {
        true
    }

    fn lets_pass(&mut self, _: [&[u8]; 2], _: u8) -> bool {
        true
    }

    fn count(&mut self, reason: Dropped, times: usize) {
        if times > 0 {
            self.0 = Err(reason);
        }
    }
}

/// Changes a few bytes, and mostly mends an IPv4 header's checksum so that the rest is reached.
pub fn mutate(rng: &mut Rng, mut bytes: Vec<u8>, ip_at: usize) -> Vec<u8> {
    for _ in 0..rng.usize(1..4) {
        let at = rng.usize(..bytes.len());
        bytes[at] = [rng.u8(..), bytes[at] ^ 1 << rng.u8(..8), 0, 0xff, 43, 44][rng.usize(..6)];
    }
    if bytes[ip_at] == 0x45 && rng.u8(..8) > 0 {
        bytes[ip_at + 10..][..2].fill(0);
        let checksum = wire::checksum(wire::sum(0, &bytes[ip_at..][..20]));
        bytes[ip_at + 10..][..2].copy_from_slice(&checksum.to_be_bytes());
    }
    if rng.u8(..8) == 0 {
        bytes.resize_with(rng.usize(..2 * bytes.len()), || rng.u8(..));
    }
    bytes
}
