//! Drives `Memory` with this isolation's `Copies`, and a stand-in for the guest, against a plain
//! model. No process is started.

use super::copies::Copies;
use crate::arena::LINE;
use crate::memory::file::MemoryFile;
use crate::memory::snapshot::Snapshot;
use crate::memory::{Memory, PageCopies};
use crate::slice::{self, Slice, Stop};
use mma::abi::{self, PAGE};
use std::{os::unix::fs::FileExt, sync::Arc};

const FIRST: usize = (abi::DATA - abi::STACK) / PAGE;
const PAGES: usize = FIRST + 2000;

/// A snapshot with data in every other run of 100 pages, for `runs` runs.
fn snapshot(runs: usize, pages_in_run: usize) -> Arc<Snapshot> {
    let mut file = MemoryFile::new(PAGES * PAGE, 0).unwrap();
    for page in (0..runs).flat_map(|run| (FIRST + 200 * run..).take(pages_in_run)) {
        file.page(page).unwrap().fill(page as u8 | 1);
    }
    Arc::new(Snapshot::take(&mut file).unwrap())
}

struct Guest {
    memory: Memory<Copies>,
    snapshot: Arc<Snapshot>,
}

impl Guest {
    fn new(snapshot: &Arc<Snapshot>) -> Self {
        let file = MemoryFile::new(PAGES * PAGE, Copies::room(snapshot)).unwrap();
        let memory = Memory::new(file, snapshot.clone(), Copies::new(snapshot, PAGES * PAGE));
        Self { memory: memory.unwrap(), snapshot: snapshot.clone() }
    }

    fn write(&mut self, offset: usize, byte: u8) {
        let mut page = offset / PAGE;
        if let Some(copies) = self.memory.copies.as_mut().filter(|_| self.snapshot.is_shared(page))
        {
            copies.on_fault(&self.memory.file, page).unwrap();
            page = copies.place(page).unwrap();
        }
        self.memory.file.page(page).unwrap()[offset % PAGE] = byte;
    }

    /// What the guest would see from its globals on. This touches no page.
    fn contents(&self) -> Vec<u8> {
        let mut bytes = vec![0; (PAGES - FIRST) * PAGE];
        for (page, to) in (FIRST..).zip(bytes.chunks_mut(PAGE)) {
            let place = match self.memory.copies.as_ref().and_then(|copies| copies.place(page)) {
                Some(place) => place,
                _ if self.snapshot.is_shared(page) => {
                    to.copy_from_slice(self.snapshot.page(page).unwrap());
                    continue;
                }
                _ => page,
            };
            self.memory.file.file.read_exact_at(to, (place * PAGE) as u64).unwrap();
        }
        bytes
    }

    /// Does sliced work, and the remappings between its slices.
    fn finish(
        &mut self,
        mut work: impl FnMut(&mut Memory<Copies>, &mut Slice) -> Result<(), Stop>,
    ) {
        assert!(slice::finish(|slice| {
            self.memory.copies.iter_mut().for_each(|copies| copies.changed.clear());
            work(&mut self.memory, slice)
        }));
    }

    fn changes(&mut self) -> Vec<(usize, [u8; LINE])> {
        let (mut lines, mut next_page) = (Vec::new(), 0);
        self.finish(|memory, slice| {
            memory.visit_changes(&mut next_page, slice, &mut |offset, line| {
                lines.push((offset, *line));
                true
            })
        });
        lines
    }
}

#[test]
fn a_reset_undoes_any_writes_and_their_changes_make_another_sandbox_equal() {
    let mut rng = fastrand::Rng::with_seed(1);
    for snapshot in [snapshot(3, 5), snapshot(8, 100)] {
        let (mut one, mut other) = (Guest::new(&snapshot), Guest::new(&snapshot));
        let fresh = one.contents();
        for _ in 0..30 {
            let mut expected = fresh.clone();
            for _ in 0..rng.choice([0, 3, 40, 1500]).unwrap() {
                let (at, byte) = (rng.usize(..expected.len()), rng.u8(..2));
                one.write(FIRST * PAGE + at, byte);
                expected[at] = byte;
            }
            for (offset, line) in one.changes() {
                other.finish(|memory, slice| memory.patch(offset, &line, slice));
            }
            assert!(other.contents() == expected);
            for guest in [&mut one, &mut other] {
                guest.finish(Memory::reset);
                assert!(guest.contents() == fresh);
            }
        }
    }
}

#[test]
fn a_page_of_the_file_that_the_snapshot_hides_is_no_change() {
    let mut guest = Guest::new(&snapshot(8, 100));
    guest.memory.file.page(FIRST + 250).unwrap().fill(0);
    assert_eq!(guest.changes(), []);
}

#[test]
fn a_reset_misses_no_page_if_the_kernel_drops_others_meanwhile() {
    let mut guest = Guest::new(&snapshot(1, 1));
    let fresh = guest.contents();
    for page in FIRST + 1..PAGES {
        guest.write(page * PAGE, u8::from(page > FIRST + 1000));
    }
    assert_eq!(guest.memory.reset(&mut Slice::default()), Err(Stop::SliceEnded));
    // With swap, the kernel may drop pages that were only read.
    guest.memory.file.free(FIRST + 1..FIRST + 100).unwrap();
    guest.finish(Memory::reset);
    assert!(guest.contents() == fresh);
}
