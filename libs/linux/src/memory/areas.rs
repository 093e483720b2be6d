//! The list of what the program has mapped: Linux's VMAs.

use crate::fs::Ino;
use alloc::{rc::Rc, vec::Vec};
use core::ops::Range;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Area {
    pub range: Range<usize>,
    /// `PROT_` bits.
    pub rights: u32,
    /// Whether `MADV_DONTNEED` leaves the area as it is.
    pub keeps_contents: bool,
    /// Set by `MADV_WIPEONFORK`.
    pub is_wiped_on_start: bool,
    pub file: Option<MappedFile>,
}

/// The file that an area is a copy of.
#[derive(Clone, Debug, PartialEq)]
pub struct MappedFile {
    pub ino: Ino,
    pub path: Rc<[u8]>,
    /// The address at which the file's first byte would be. It may wrap.
    pub origin: usize,
    pub sharing: Sharing,
}

/// The file's changes reach an area of any kind but `Private`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sharing {
    Private,
    /// The file was not open for writing.
    ReadOnly,
    /// The area has never been writable.
    Clean,
    /// The area may have changes that its file lacks.
    Dirty,
}

impl Area {
    pub fn anonymous(range: Range<usize>, rights: u32) -> Self {
        Self { range, rights, ..Self::default() }
    }

    pub fn sharing(&self) -> Sharing {
        self.file.as_ref().map_or(Sharing::Private, |file| file.sharing)
    }

    fn can_join(&self, next: &Self) -> bool {
        self.range.end == next.range.start
            && (self.rights, self.keeps_contents, self.is_wiped_on_start, &self.file)
                == (next.rights, next.keeps_contents, next.is_wiped_on_start, &next.file)
    }
}

/// In ascending order. No two overlap, and neighbours that are alike are joined.
#[derive(Default)]
pub struct Areas(Vec<Area>);

impl Areas {
    pub fn all(&self) -> &[Area] {
        &self.0
    }

    /// The index of the first area that ends after `address`.
    fn position(&self, address: usize) -> usize {
        self.0.partition_point(|area| area.range.end <= address)
    }

    pub fn overlapping(&self, range: Range<usize>) -> impl Iterator<Item = &Area> {
        let from_first = self.0[self.position(range.start)..].iter();
        from_first.take_while(move |area| area.range.start < range.end)
    }

    pub fn at(&self, address: usize) -> Option<&Area> {
        self.0.get(self.position(address)).filter(|area| area.range.start <= address)
    }

    pub fn is_free(&self, range: Range<usize>) -> bool {
        self.overlapping(range).next().is_none()
    }

    /// Whether all of `range` is in areas that `accepts`.
    pub fn covers(&self, range: Range<usize>, accepts: impl Fn(&Area) -> bool) -> bool {
        let mut covered_to = range.start;
        for area in self.overlapping(range.clone()) {
            if area.range.start > covered_to || !accepts(area) {
                return false;
            }
            covered_to = area.range.end;
        }
        covered_to >= range.end
    }

    /// The lowest address in `within` that has `len` free bytes, and is a multiple of `alignment`.
    pub fn find_gap(&self, within: Range<usize>, len: usize, alignment: usize) -> Option<usize> {
        let mut start = within.start.next_multiple_of(alignment);
        for area in self.overlapping(within.clone()) {
            if area.range.start >= start.checked_add(len)? {
                break;
            }
            start = start.max(area.range.end.next_multiple_of(alignment));
        }
        (start.checked_add(len)? <= within.end).then_some(start)
    }

    /// Makes an area end at `address`, if one spans it. Returns the index of the next.
    fn split_at(&mut self, address: usize) -> usize {
        let index = self.position(address);
        let Some(area) = self.0.get_mut(index).filter(|area| area.range.start < address) else {
            return index;
        };
        let upper = Area { range: address..area.range.end, ..area.clone() };
        area.range.end = address;
        self.0.insert(index + 1, upper);
        index + 1
    }

    /// Joins each of these areas to the one before it, where they are alike.
    fn join(&mut self, indices: Range<usize>) {
        for index in indices.rev() {
            if (1..self.0.len()).contains(&index) && self.0[index - 1].can_join(&self.0[index]) {
                self.0[index - 1].range.end = self.0.remove(index).range.end;
            }
        }
    }

    pub fn remove(&mut self, range: Range<usize>) {
        let (first, end) = (self.split_at(range.start), self.split_at(range.end));
        self.0.drain(first..end);
    }

    /// Adds an area, in place of whatever is there.
    pub fn insert(&mut self, area: Area) {
        self.remove(area.range.clone());
        let index = self.position(area.range.start);
        self.0.insert(index, area);
        self.join(index..index + 2);
    }

    /// Applies `change` to what is mapped in `range`.
    pub fn change(&mut self, range: Range<usize>, change: impl FnMut(&mut Area)) {
        let (first, end) = (self.split_at(range.start), self.split_at(range.end));
        self.0[first..end].iter_mut().for_each(change);
        self.join(first..end + 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_areas_agree_with_a_table_of_pages() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut areas, mut pages) = (Areas::default(), [None; 100]);
        for _ in 0..5000 {
            let start = rng.usize(..99);
            let (range, rights) = (start..rng.usize(start + 1..=100.min(start + 20)), rng.u32(..3));
            let model = &mut pages[range.clone()];
            assert_eq!(areas.is_free(range.clone()), model.iter().all(Option::is_none));
            let covers = areas.covers(range.clone(), |area| area.rights >= rights);
            assert_eq!(covers, model.iter().all(|&page| page >= Some(rights)));
            match rng.u8(..3) {
                0 => {
                    areas.insert(Area::anonymous(range, rights));
                    model.fill(Some(rights));
                }
                1 => {
                    areas.remove(range);
                    model.fill(None);
                }
                _ => {
                    areas.change(range, |area| area.rights = rights);
                    model.iter_mut().flatten().for_each(|page| *page = rights);
                }
            }
            assert!((0..100).map(|page| areas.at(page).map(|area| area.rights)).eq(pages));
            assert!(areas.all().windows(2).all(|pair| !pair[0].can_join(&pair[1])));
            let is_gap = |at: &usize| at.is_multiple_of(2) && pages[*at..at + 5] == [None; 5];
            assert_eq!(areas.find_gap(start..100, 5, 2), (start..=95).find(is_gap));
        }
    }
}
