//! What a system call does before it reads or changes `/data`: it waits until the blocks that it
//! needs are in memory, and checks that the store has room. A call that waits has changed nothing.

use super::Read;
use super::extents::blocks_of;
use super::file::pieces;
use super::layout::{BLOCK, MAX_FILE_SIZE};
use crate::fs::{Ino, is_stored};
use crate::kernel::Kernel;
use crate::{Errno, Result, WAIT_FOR_STORE, require};
use alloc::vec;
use core::ops::Range;

/// The most that is read or written between two waits.
pub const STEP: usize = 1 << 20;

/// Whether an empty file of this name is taken for one of SQLite's rollback journals.
pub fn is_journal(name: &[u8]) -> bool {
    name.ends_with(b"-journal")
}

impl Kernel {
    /// Has the call wait if the inode is `/data`, and that has yet to be mounted.
    pub fn await_mount(&self, ino: Ino) -> Result<()> {
        require(!is_stored(ino) || self.fs.volume.is_mounted, WAIT_FOR_STORE)
    }

    fn await_read(&mut self, read: Read) -> Result<()> {
        self.storage.wanted.get_or_insert(read);
        Err(WAIT_FOR_STORE)
    }

    /// Has the call wait until these bytes of a file are in memory.
    pub fn await_blocks(&mut self, ino: Ino, bytes: Range<usize>) -> Result<()> {
        match self.fs.stored_file(ino).and_then(|file| file.first_missing(bytes)) {
            Some(index) => self.await_read(Read::Blocks { ino, index }),
            None => Ok(()),
        }
    }

    /// Has the call wait for the block that `offset` is in, unless that is the block's start.
    pub fn await_split_block(&mut self, ino: Ino, offset: usize) -> Result<()> {
        self.await_blocks(ino, offset / BLOCK * BLOCK..offset)
    }

    /// Has the call wait until all of a file is in memory, where it then stays.
    pub fn await_whole_file(&mut self, ino: Ino) -> Result<()> {
        let Some(file) = self.fs.stored_file_mut(ino) else { return Ok(()) };
        (file.is_pinned, self.storage.has_mapped_files) = (true, true);
        // A call that is made again goes on from the block that it waited for.
        let start = self.threads.current().call.progress;
        match file.first_missing(start..usize::MAX) {
            Some(index) => {
                self.threads.current().call.progress = index * BLOCK;
                self.await_read(Read::Blocks { ino, index })
            }
            None => Ok(()),
        }
    }

    /// The store's limit, and how much of that is free.
    pub fn await_room(&mut self, ino: Ino) -> Result<(usize, usize)> {
        self.await_mount(ino)?;
        if self.storage.is_limit_stale {
            self.await_read(Read::Limit)?;
        }
        Ok((self.storage.limit, self.storage.limit.saturating_sub(self.fs.volume.used)))
    }

    /// Fails with `ENOSPC` if the inode is in `/data`, and the store cannot grow by `growth`.
    ///
    /// SQLite needs a journal even to delete rows, and removes or empties it as the transaction
    /// ends. So a journal may pass the limit, in memory, and the commit then waits until it has gone.
    pub fn check_room(&mut self, ino: Ino, growth: usize, is_journal: bool) -> Result<()> {
        if !is_stored(ino) || growth == 0 {
            return Ok(());
        }
        let (limit, _) = self.await_room(ino)?;
        let overdraft = (self.fs.volume.used + growth).saturating_sub(limit);
        let allowed = if is_journal { self.room_for_files() / 2 } else { 0 };
        require(overdraft <= allowed, Errno::ENOSPC)?;
        self.storage.has_overdrawn |= overdraft > 0;
        Ok(())
    }

    fn check_room_for(&mut self, ino: Ino, bytes: &Range<usize>) -> Result<()> {
        require(bytes.end <= MAX_FILE_SIZE, Errno::EFBIG)?;
        let Some(file) = self.fs.stored_file(ino) else { return Ok(()) };
        self.check_room(ino, file.extents.growth(bytes), file.is_journal)
    }

    /// Writes the start of `data` to a file in `/data`, if the store has room for all of it.
    /// Returns how much was written.
    pub fn write_stored(&mut self, ino: Ino, offset: usize, data: &[u8]) -> Result {
        self.check_room_for(ino, &(offset..offset.saturating_add(data.len())))?;
        if let Some(hole) = self.fs.stored_file(ino).and_then(|it| it.extents.hole_to_fill(offset))
        {
            self.fill_holes(ino, hole)?;
            self.check_room_for(ino, &(offset..offset + data.len()))?;
        }
        require(!self.has_too_much_to_commit(), WAIT_FOR_STORE)?;
        let data = &data[..data.len().min(STEP)];
        let bytes = offset..offset + data.len();
        self.await_split_block(ino, bytes.start)?;
        self.await_split_block(ino, bytes.end)?;
        self.storage.count_written(blocks_of(&bytes).len() * BLOCK);
        self.fs.write(ino, offset, data);
        Ok(data.len())
    }

    /// Gives the holes among these bytes of a file blocks of zeros.
    pub fn fill_holes(&mut self, ino: Ino, bytes: Range<usize>) -> Result<()> {
        self.check_room_for(ino, &bytes)?;
        while let Some(hole) =
            self.fs.stored_file(ino).and_then(|file| file.extents.first_hole(bytes.clone()))
        {
            self.write_stored(ino, hole.start, &vec![0; hole.len().min(STEP)])?;
        }
        Ok(())
    }

    /// Writes those blocks of a shared mapping that the program has changed.
    pub fn write_back_stored(&mut self, ino: Ino, offset: usize, mapped: &[u8]) {
        for (_, _, part) in pieces(offset..offset + mapped.len()) {
            let (start, data) = (offset + part.start, &mapped[part]);
            let Some(file) = self.fs.stored_file(ino).filter(|it| it.differs(start, data)) else {
                continue;
            };
            let growth = file.extents.growth(&(start..start + data.len()));
            let hole = file.extents.hole_to_fill(start).unwrap_or_default();
            if growth > 0 && self.fs.volume.used + growth + hole.len() > self.storage.limit {
                self.fail_storage(
                    "the store is full, and a mapping of a file with holes has grown",
                );
            }
            self.fs.write(ino, hole.start, &vec![0; hole.len()]);
            self.fs.write(ino, start, data);
        }
    }
}
