//! A set of page numbers, as a bitmap in the layout of KVM's dirty log.

use std::ops::Range;

pub(crate) const PAGES_PER_WORD: usize = u64::BITS as usize;

pub(crate) struct PageSet {
    words: Box<[u64]>,
    len: usize,
}

impl PageSet {
    /// An empty set, for numbers below `pages`.
    pub fn new(pages: usize) -> Self {
        Self { words: vec![0; pages.div_ceil(PAGES_PER_WORD)].into(), len: 0 }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn contains(&self, page: usize) -> bool {
        let word = self.words.get(page / PAGES_PER_WORD);
        word.is_some_and(|word| word >> (page % PAGES_PER_WORD) & 1 == 1)
    }

    pub fn insert(&mut self, pages: Range<usize>) {
        for page in pages {
            self.len += usize::from(!self.contains(page));
            self.words[page / PAGES_PER_WORD] |= 1 << (page % PAGES_PER_WORD);
        }
    }

    #[cfg(target_arch = "x86_64")]
    pub fn remove(&mut self, pages: Range<usize>) {
        for page in pages {
            self.len -= usize::from(self.contains(page));
            self.words[page / PAGES_PER_WORD] &= !(1 << (page % PAGES_PER_WORD));
        }
    }

    /// Inserts the pages that are both in the bitmap `words` and in `allowed`.
    #[cfg(target_arch = "x86_64")]
    pub fn insert_bitmap(&mut self, words: &[u64], allowed: &Self) {
        for (index, &word) in words.iter().enumerate().filter(|(_, word)| **word != 0) {
            let added = word & allowed.words[index] & !self.words[index];
            self.words[index] |= added;
            self.len += added.count_ones() as usize;
        }
    }

    /// The lowest of `pages` that is in the set.
    #[cfg(target_arch = "x86_64")]
    pub fn first_in(&self, pages: Range<usize>) -> Option<usize> {
        let mut page = pages.start;
        while page < pages.end {
            let from_page = self.words.get(page / PAGES_PER_WORD)? >> (page % PAGES_PER_WORD);
            if from_page != 0 {
                let found = page + from_page.trailing_zeros() as usize;
                return pages.contains(&found).then_some(found);
            }
            page = (page + 1).next_multiple_of(PAGES_PER_WORD);
        }
        None
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;
    use std::collections::BTreeSet;

    #[test]
    fn it_agrees_with_an_ordinary_set() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut set, mut model) = (PageSet::new(1000), BTreeSet::new());
        for _ in 0..5000 {
            let start = rng.usize(..1000);
            let pages = start..(start + rng.usize(..200)).min(1000);
            assert_eq!(set.first_in(pages.clone()), model.range(pages.clone()).next().copied());
            if rng.bool() {
                model.retain(|page| !pages.contains(page));
                set.remove(pages);
            } else {
                model.insert(start);
                set.insert(start..start + 1);
            }
            assert_eq!(set.len(), model.len());
        }
    }
}
