//! A *batch* is the images of any number of instances, one after another. Each is a `Record`, the
//! instance's key if it has one, its flows, and the lines of its memory that differ from its
//! snapshots. Numbers are little-endian.

use crate::keys::{Key, KeyUse};
use bytemuck::{Pod, Zeroable, pod_read_unaligned};
use pool::arena::{LINE, Place};
use std::ops::Range;
use switch::SavedFlow;
use switch::lookup::ClientKey;

/// Names an instance in the daemon that it comes from.
#[repr(C)]
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable, serde::Serialize, serde::Deserialize,
)]
pub struct Origin {
    /// That of its version.
    pub slot: u32,
    pub worker: u32,
    pub id: u32,
}

/// What the host knows of an instance. A field is that of `Instance` unless it says otherwise, a
/// flag is 0 or 1, and times are by the sender's monotonic clock.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Record {
    pub started_ns: u64,
    pub last_seen_ns: u64,
    /// `NEVER` stands for none, here and in the next.
    pub asked_ns: u64,
    /// The earliest timer of any group.
    pub wake_ns: u64,
    pub clock_offset_ns: i64,
    pub wall_lead_ns: u64,
    pub call_depth: u64,
    pub origin: Origin,
    pub delivered: u32,
    pub last_conn: u32,
    /// 0 for none.
    pub untold_close: u32,
    pub settings_revision: u32,
    pub flow_count: u32,
    pub line_count: u32,
    pub client: ClientKey,
    pub address: [u8; 16],
    /// The number of the host that the instance has moved to, or 0 if it is the instance itself.
    pub moved_to: u16,
    pub has_address: u8,
    pub has_key: u8,
    pub is_established: u8,
    pub is_closing: u8,
    pub is_dismissed: u8,
    pub has_asked_to_end: u8,
    pub wants_notice: u8,
    pub unused: [u8; 3],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Line {
    pub place: Place,
    pub bytes: [u8; LINE],
}

// A change of any of these is a new `FORMAT`.
const _: () = assert!(size_of::<Record>() == 168 && size_of::<KeyUse>() == 272);
const _: () = assert!(size_of::<SavedFlow>() == 152 && size_of::<Line>() == 72);

impl Record {
    /// The bytes of the whole image.
    pub fn image_size(&self) -> usize {
        size_of::<Self>()
            + if self.has_key == 0 { 0 } else { size_of::<KeyUse>() }
            + self.flow_count as usize * size_of::<SavedFlow>()
            + self.line_count as usize * size_of::<Line>()
    }
}

/// One instance's part of a batch.
pub struct Image<'a> {
    pub record: Record,
    pub key_use: Option<KeyUse>,
    flows: &'a [u8],
    lines: &'a [u8],
}

/// What an image must fit: the version of a chain that is to take it.
pub trait Shape {
    fn groups(&self) -> usize;
    fn is_keyed(&self) -> bool;
    /// Whether the group's guest could have changed the line at this address.
    fn may_differ_at(&self, group: usize, address: usize) -> bool;
}

impl<'a> Image<'a> {
    /// Reads the image at the start of `bytes`. Returns `None` if it is cut short.
    pub fn at(bytes: &'a [u8]) -> Option<Self> {
        let record: Record = pod_read_unaligned(bytes.get(..size_of::<Record>())?);
        let mut rest = bytes.get(size_of::<Record>()..record.image_size())?;
        let key_use = match record.has_key {
            0 => None,
            _ => Some(pod_read_unaligned(rest.split_off(..size_of::<KeyUse>())?)),
        };
        let (flows, lines) = rest.split_at(record.flow_count as usize * size_of::<SavedFlow>());
        Some(Self { record, key_use, flows, lines })
    }

    /// The images of a batch, as far as they are whole.
    pub fn all(mut batch: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let image = Self::at(batch)?;
            batch = &batch[image.record.image_size()..];
            Some(image)
        })
    }

    /// Where the flows are, counted from the start of the image.
    pub fn flows_range(&self) -> Range<usize> {
        let end = self.record.image_size() - self.lines.len();
        end - self.flows.len()..end
    }

    pub fn flows(&self) -> impl Iterator<Item = SavedFlow> {
        self.flows.chunks_exact(size_of::<SavedFlow>()).map(pod_read_unaligned)
    }

    /// The lines from number `first` on.
    pub fn lines(&self, first: usize) -> impl Iterator<Item = Line> {
        self.lines.chunks_exact(size_of::<Line>()).skip(first).map(pod_read_unaligned)
    }

    /// Says what is wrong with an image that no host could have made for this version. The workers
    /// rely on these checks.
    pub fn check(&self, shape: &impl Shape) -> Result<(), &'static str> {
        if self.key_use.is_some() != shape.is_keyed() {
            return Err("only a per-key chain's instances have a key, and all of those do");
        }
        if let Some(KeyUse { key, .. }) = self.key_use
            && (Key::new(key.kind(), key.text().as_bytes()) != Some(key)
                || key.client_key() != self.record.client)
        {
            return Err("its key is not valid, or is not its client's");
        }
        if !self.flows().all(|flow| flow.is_valid(shape.groups())) {
            return Err("one of its flows is not valid");
        }
        let is_placed = |Line { place, .. }| {
            place.group() < shape.groups() && shape.may_differ_at(place.group(), place.address())
        };
        if !self.lines(0).all(is_placed) {
            return Err("it has memory outside its guests' own");
        }
        Ok(())
    }
}

/// Turns the sender's times into this host's. In a reload they are the same.
#[derive(Clone, Copy, Default)]
pub struct Clocks {
    /// This host's monotonic time when the batch came, less the sender's when it was made.
    pub shift_ns: i64,
    /// The sender's wall clock less its monotonic clock. It is 0 in a reload.
    pub sender_wall_lead_ns: u64,
}

impl Clocks {
    /// Converts a time that may lie ahead. 0 and `NEVER` keep their meanings.
    pub fn future(&self, sender_ns: u64) -> u64 {
        match sender_ns {
            0 | u64::MAX => sender_ns,
            _ => sender_ns.saturating_add_signed(self.shift_ns).max(1),
        }
    }

    /// Converts a time that has passed.
    pub fn past(&self, sender_ns: u64, now_ns: u64) -> u64 {
        sender_ns.saturating_add_signed(self.shift_ns).min(now_ns)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::keys::KeyKind;
    use bytemuck::bytes_of;

    struct TwoGroups;

    impl Shape for TwoGroups {
        fn groups(&self) -> usize {
            2
        }

        fn is_keyed(&self) -> bool {
            true
        }

        fn may_differ_at(&self, group: usize, address: usize) -> bool {
            assert!(group < 2);
            (0x1000..0x2000).contains(&address)
        }
    }

    fn image() -> Vec<u8> {
        let key = Key::new(KeyKind::Name, b"lobby").unwrap();
        let client = key.client_key();
        let record =
            Record { client, has_key: 1, flow_count: 1, line_count: 2, ..Record::zeroed() };
        let mut flow = SavedFlow::zeroed();
        flow.conn = 1;
        let lines = [0, 1].map(|group| Line { place: Place::new(group, 0x1040), bytes: [7; LINE] });
        let key_use = KeyUse { key, expires_s: 0 };
        [bytes_of(&record), bytes_of(&key_use), bytes_of(&flow), bytes_of(&lines)].concat()
    }

    #[test]
    fn a_damaged_image_is_refused_or_stays_within_its_guests() {
        let whole = image();
        assert_eq!(Image::at(&whole).unwrap().check(&TwoGroups), Ok(()));
        assert!((0..whole.len()).all(|len| Image::at(&whole[..len]).is_none()));
        let mut rng = fastrand::Rng::with_seed(1);
        let mut causes = std::collections::HashSet::new();
        for _ in 0..20_000 {
            let mut damaged = whole.clone();
            for _ in 0..rng.usize(1..4) {
                damaged[rng.usize(..whole.len())] = if rng.bool() { 0 } else { rng.u8(..) };
            }
            let Some(image) = Image::at(&damaged) else { continue };
            if let Err(cause) = image.check(&TwoGroups) {
                causes.insert(cause);
                continue;
            }
            assert!(image.key_use.unwrap().key.text() == "lobby");
            assert!(image.flows().all(|flow| flow.conn != 0));
            let places = image.lines(0).map(|line| (line.place.group(), line.place.address()));
            assert!(places.into_iter().all(|(group, address)| group < 2 && address >> 12 == 1));
        }
        assert_eq!(causes.len(), 4);
    }
}
