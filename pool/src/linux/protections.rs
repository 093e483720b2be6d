//! The host's copy of the Linux layer's table of protections, which says what the program may do at
//! each address.
//!
//! The guest writes the table, so the table can only restrict the guest. Whatever it says, no guest
//! can write to a snapshot's page or reach memory that is not its own.

use mma::abi::{self, PAGE};
use std::ops::Range;

const ALL_RIGHTS: usize = (libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC) as usize;

/// In ascending order. An entry is an address plus `PROT_` bits, which hold up to the next entry.
pub(crate) struct Protections(Vec<usize>);

impl Protections {
    /// A table that allows nothing. No other method allocates.
    pub fn new() -> Self {
        Self(Vec::with_capacity(abi::MAX_PROTECTIONS))
    }

    pub fn copy_from(&mut self, other: &Self) {
        self.0.clear();
        self.0.extend(&other.0);
    }

    pub fn entries(&self) -> &[usize] {
        &self.0
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Adds a guest's entry. Returns false if it is malformed, out of order, or one too many.
    pub fn push(&mut self, entry: usize) -> bool {
        let is_valid = entry % PAGE <= ALL_RIGHTS
            && self.0.last().is_none_or(|last| last / PAGE < entry / PAGE)
            && self.0.len() < abi::MAX_PROTECTIONS;
        if is_valid {
            self.0.push(entry);
        }
        is_valid
    }

    /// The rights at `address`, and the address at which they may next differ.
    pub fn at(&self, address: usize) -> (libc::c_int, usize) {
        let next = self.0.partition_point(|entry| entry / PAGE <= address / PAGE);
        let rights = next.checked_sub(1).map_or(0, |index| self.0[index] % PAGE) as libc::c_int;
        // As on any x86-64 processor, a page that allows anything can be read.
        let rights = if rights == 0 { 0 } else { rights | libc::PROT_READ };
        (rights, self.0.get(next).map_or(usize::MAX, |entry| entry / PAGE * PAGE))
    }

    /// Passes `visit` each range of addresses at which `other` gives other rights.
    pub fn differences(&self, other: &Self, mut visit: impl FnMut(Range<usize>)) {
        let is_same = |(ours, theirs): &(&usize, &usize)| ours == theirs;
        let same_before = self.0.iter().zip(&other.0).take_while(is_same).count();
        let (ours, theirs) = (&self.0[same_before..], &other.0[same_before..]);
        let same_after = ours.iter().rev().zip(theirs.iter().rev()).take_while(is_same).count();
        let start_of = |entry: Option<&usize>| entry.map_or(usize::MAX, |it| it / PAGE * PAGE);

        let mut address = start_of(ours.first()).min(start_of(theirs.first()));
        let end = start_of(ours.get(ours.len() - same_after));
        while address < end {
            let ((our_rights, our_end), (their_rights, their_end)) =
                (self.at(address), other.at(address));
            let next = our_end.min(their_end);
            if our_rights != their_rights {
                visit(address..next);
            }
            address = next;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(rights_by_page: &[usize]) -> Protections {
        let mut table = Protections::new();
        for (page, &rights) in rights_by_page.iter().enumerate() {
            if page == 0 || rights != rights_by_page[page - 1] {
                assert!(table.push(page * PAGE + rights));
            }
        }
        table
    }

    #[test]
    fn the_differences_are_exactly_the_pages_that_changed() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut before = vec![0; 60];
        for _ in 0..2000 {
            let mut after = before.clone();
            for _ in 0..rng.usize(..4) {
                let start = rng.usize(..59);
                after[start..rng.usize(start..60)].fill(rng.choice([0, 1, 3, 5, 7]).unwrap());
            }
            let mut changed = Vec::new();
            table(&before).differences(&table(&after), |range| {
                changed.extend(range.start / PAGE..range.end / PAGE);
            });
            assert!(changed.into_iter().eq((0..60).filter(|&page| before[page] != after[page])));
            before = after;
        }
    }

    #[test]
    fn a_malformed_entry_is_refused() {
        let mut table = table(&[1, 3]);
        for entry in [PAGE + 1, 1, 2 * PAGE + 8] {
            assert!(!table.push(entry));
        }
        let accepted = (2..20_000).filter(|page| table.push(page * PAGE)).count();
        assert_eq!(accepted + 2, abi::MAX_PROTECTIONS);
    }
}
