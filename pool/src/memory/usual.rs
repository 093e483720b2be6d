//! A program's *usual pages*, which `linux::rehearsal` finds, with a second copy of what the
//! snapshot has in each.
//!
//! A reset reads all of them. In the snapshot they are scattered, and each costs a miss in the TLB.
//! Here they follow one another in huge pages, which about halves the time of a reset.

use super::{Page, ZERO_PAGE};
use crate::headroom::MappingReservation;
use memmap2::{Advice, MmapMut};
use mma::abi::PAGE;
use std::io;

const HUGE_PAGE: usize = 2 << 20;

pub(crate) struct UsualPages {
    /// In ascending order.
    pub numbers: Vec<usize>,
    /// The originals start at its first huge page.
    map: MmapMut,
    _reserved: MappingReservation,
}

impl UsualPages {
    /// `original` is `Snapshot::page`.
    pub fn new<'a>(
        numbers: Vec<usize>,
        original: impl Fn(usize) -> Option<&'a Page>,
    ) -> io::Result<Self> {
        let _reserved = MappingReservation::reserve(1)?;
        let mut map = MmapMut::map_anon(size_of_originals(&numbers) + HUGE_PAGE)?;
        // Without huge pages, resets are only slower.
        let _ = map.advise(Advice::HugePage);
        let start = map.as_ptr().align_offset(HUGE_PAGE);
        for (copy, &number) in map[start..].as_chunks_mut().0.iter_mut().zip(&numbers) {
            *copy = *original(number).unwrap_or(&ZERO_PAGE);
        }
        Ok(Self { numbers, map, _reserved })
    }

    /// The bytes that the originals take.
    pub fn size(&self) -> usize {
        size_of_originals(&self.numbers)
    }

    /// The original of a page, if that is a usual one. The pages must be asked for in ascending
    /// order: `position` is 0 at first, and keeps the place between calls.
    pub fn original(&self, number: usize, position: &mut usize) -> Option<&Page> {
        while *self.numbers.get(*position)? < number {
            *position += 1;
        }
        let originals = self.map[self.map.as_ptr().align_offset(HUGE_PAGE)..].as_chunks().0;
        originals.get(*position).filter(|_| self.numbers[*position] == number)
    }
}

fn size_of_originals(numbers: &[usize]) -> usize {
    (numbers.len() * PAGE).next_multiple_of(HUGE_PAGE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_the_usual_pages_have_their_originals() {
        let mut rng = fastrand::Rng::with_seed(1);
        let snapshot: Vec<Page> = (0..1500).map(|_| [rng.u8(..); PAGE]).collect();
        for one_in in [2, 50, usize::MAX] {
            let numbers: Vec<_> = (0..2000).filter(|_| rng.usize(..one_in) == 0).collect();
            let usual = UsualPages::new(numbers.clone(), |number| snapshot.get(number)).unwrap();
            let mut position = 0;
            for number in (0..2000).filter(|_| rng.bool()) {
                let original = snapshot.get(number).unwrap_or(&ZERO_PAGE);
                let expected = numbers.contains(&number).then_some(original);
                assert_eq!(usual.original(number, &mut position), expected);
            }
        }
    }
}
