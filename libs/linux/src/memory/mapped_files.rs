//! Mappings of files. Each is a copy, so a shared one has to be kept in step with its file: it is
//! written back before the file is read or the mapping ends, and updated after the file is written.
//! Two shared mappings of the same bytes see each other's writes only when those are written back.

use super::READ_WRITE;
use super::areas::{Area, MappedFile, Sharing};
use crate::files::Kind;
use crate::fs::{Device, Ino, is_stored};
use crate::host::abi::{self, PAGE};
use crate::kernel::Kernel;
use crate::{Errno, Result, require};
use alloc::{rc::Rc, vec::Vec};
use core::ops::Range;
use linux_raw_sys::general::*;

/// A read-only mapping of at least this much of one of the image's files is not copied.
const MIN_SIZE_IN_PLACE: usize = 1 << 20;

/// The addresses of `area` that are in `range`.
fn overlap(area: &Area, range: &Range<usize>) -> Range<usize> {
    area.range.start.max(range.start)..area.range.end.min(range.end)
}

impl Kernel {
    /// Maps a descriptor's file at `area`, or perhaps elsewhere if `flags` allow. Returns where.
    pub(super) fn map_file(&mut self, area: Area, flags: u32, fd: i32, offset: usize) -> Result {
        let file = &self.files[self.files.find(fd)?];
        let Kind::Inode(open) = &file.kind else { return Err(Errno::ENODEV) };
        let start = area.range.start;
        if self.fs.device(open.ino) == Some(Device::Zero) {
            return self.memory.map(area, &[]).map(|()| start);
        }
        require(self.fs.attributes(open.ino).is(S_IFREG), Errno::ENODEV)?;
        let is_shared = flags & MAP_TYPE != MAP_PRIVATE;
        let needs_writing = is_shared && area.rights & PROT_WRITE != 0;
        require(file.is_readable() && (file.is_writable() || !needs_writing), Errno::EACCES)?;

        let contents = self.fs.contents(open.ino);
        let is_placed = flags & (MAP_FIXED | MAP_FIXED_NOREPLACE | MAP_32BIT) != 0;
        let fits = offset.saturating_add(area.range.len()) <= contents.len().next_multiple_of(PAGE);
        // A loader maps over the parts of an ELF file's first mapping.
        if contents.as_ptr().addr() >= abi::FILES
            && area.range.len() >= MIN_SIZE_IN_PLACE
            && area.rights == PROT_READ
            && fits
            && !is_placed
            && !file.is_writable()
            && !contents.starts_with(b"\x7fELF")
        {
            return Ok(contents.as_ptr().addr() + offset);
        }

        let sharing = match (is_shared, file.is_writable(), needs_writing) {
            (false, ..) => Sharing::Private,
            (true, false, _) => Sharing::ReadOnly,
            (true, true, false) => Sharing::Clean,
            (true, true, true) => Sharing::Dirty,
        };
        let (ino, path) = (open.ino, Rc::<[u8]>::from(self.fs.path_of(open.place())));
        self.await_whole_file(ino)?;
        let others = self.shared_mappings(ino, offset..offset.saturating_add(area.range.len()));
        let diverges = |other: &Area| {
            overlap(other, &area.range).is_empty()
                && (needs_writing || other.sharing() == Sharing::Dirty)
        };
        if is_shared && others.iter().any(diverges) {
            self.log_once(
                "the program has two shared mappings of the same bytes of a file. Each sees the \
                 other's writes only after `msync`.",
            );
        }
        if path.ends_with(b"/libc.so.6") && !is_placed {
            self.memory.leave_room_for_stubs(area.range.end);
        }
        let file = MappedFile { ino, path, origin: start.wrapping_sub(offset), sharing };
        self.map_afresh(Area { file: Some(file), ..area }).map(|()| start)
    }

    /// Maps an area, with what its file has now.
    pub(super) fn map_afresh(&mut self, area: Area) -> Result<()> {
        let Some(file) = &area.file else { return self.memory.map(area, &[]) };
        let offset = area.range.start.wrapping_sub(file.origin);
        self.before_reading(file.ino, offset..offset.saturating_add(area.range.len()));
        let Some(stored) = self.fs.stored_file(file.ino) else {
            let contents = self.fs.contents(file.ino).get(offset..).unwrap_or_default();
            return self.memory.map(area, contents);
        };
        let (range, rights, origin) = (area.range.clone(), area.rights, file.origin);
        self.memory.map(Area { rights: READ_WRITE, ..area }, &[])?;
        for part in stored.extents.within(offset..offset.saturating_add(range.len())) {
            let address = origin.wrapping_add(part.start);
            stored.read(part.start, self.memory.bytes_mut(address, part.len())?);
        }
        self.memory.protect(range, rights)
    }

    /// Drops the private changes to the areas in `range`.
    pub(super) fn reload_files(&mut self, range: Range<usize>) -> Result<()> {
        let part = |area: &Area| Area { range: overlap(area, &range), ..area.clone() };
        let parts: Vec<Area> = self.memory.areas.overlapping(range.clone()).map(part).collect();
        parts.into_iter().try_for_each(|area| self.map_afresh(area))
    }

    /// The parts in `range` of the mappings that may have changes for their files.
    fn dirty_mappings(&self, range: Range<usize>) -> Vec<Area> {
        let dirty = self
            .memory
            .areas
            .overlapping(range.clone())
            .filter(|it| it.sharing() == Sharing::Dirty);
        dirty.map(|area| Area { range: overlap(area, &range), ..area.clone() }).collect()
    }

    /// Copies the shared mappings in `range` to their files, and from there to any other mappings.
    pub fn write_back(&mut self, range: Range<usize>) {
        if !self.memory.has_shared_files {
            return;
        }
        for Area { range, file, .. } in self.dirty_mappings(range) {
            if let (Some(file), Ok(bytes)) = (file, self.memory.bytes(range.start, range.len())) {
                let offset = range.start.wrapping_sub(file.origin);
                let size = self.fs.attributes(file.ino).size;
                let mut len = bytes.len().min(size.saturating_sub(offset));
                if is_stored(file.ino) {
                    self.write_back_stored(file.ino, offset, &bytes[..len]);
                } else {
                    len = len.min(self.room_for_files().saturating_sub(offset));
                    self.fs.write(file.ino, offset, &bytes[..len]);
                }
                if self.shared_mappings(file.ino, offset..offset + len).len() > 1 {
                    let _ = self.after_writing(file.ino, offset..offset + len);
                }
            }
        }
    }

    /// The mappings through which the program may have changed a file in `/data`.
    fn stored_mappings(&self) -> impl Iterator<Item = &Area> {
        let dirty = self.memory.areas.all().iter().filter(|it| it.sharing() == Sharing::Dirty);
        dirty.filter(|area| area.file.as_ref().is_some_and(|file| is_stored(file.ino)))
    }

    pub fn can_write_stored_mapping(&self) -> bool {
        self.stored_mappings().next().is_some()
    }

    pub fn write_back_stored_mappings(&mut self) {
        for range in self.stored_mappings().map(|area| area.range.clone()).collect::<Vec<_>>() {
            self.write_back(range);
        }
    }

    /// Prepares the shared mappings in `range` for these rights.
    pub(super) fn before_protecting(&mut self, range: Range<usize>, rights: u32) -> Result<()> {
        if rights == PROT_NONE {
            self.write_back(range);
        } else if rights & PROT_WRITE != 0 && self.memory.has_shared_files {
            let areas = &mut self.memory.areas;
            let is_read_only = |area: &Area| area.sharing() == Sharing::ReadOnly;
            require(!areas.overlapping(range.clone()).any(is_read_only), Errno::EACCES)?;
            require(areas.all().len() < super::MAX_AREAS, Errno::ENOMEM)?;
            areas.change(range, |area| {
                if let Some(MappedFile { sharing: sharing @ Sharing::Clean, .. }) = &mut area.file {
                    *sharing = Sharing::Dirty;
                }
            });
        }
        Ok(())
    }

    /// The parts of shared mappings that have these bytes of a file.
    fn shared_mappings(&self, ino: Ino, offsets: Range<usize>) -> Vec<Area> {
        let areas = if self.memory.has_shared_files { self.memory.areas.all() } else { &[] };
        let part = |area: &Area| {
            let file = area
                .file
                .as_ref()
                .filter(|file| file.sharing != Sharing::Private && file.ino == ino)?;
            let first = area.range.start.wrapping_sub(file.origin);
            let (start, end) =
                (offsets.start.max(first), offsets.end.min(first + area.range.len()));
            let range = file.origin.wrapping_add(start)..file.origin.wrapping_add(end);
            (start < end).then(|| Area { range, ..area.clone() })
        };
        areas.iter().filter_map(part).collect()
    }

    /// Brings these bytes of a file up to date with its mappings.
    pub fn before_reading(&mut self, ino: Ino, offsets: Range<usize>) {
        for area in self.shared_mappings(ino, offsets) {
            self.write_back(area.range);
        }
    }

    /// Brings a file's mappings up to date with these of its bytes.
    pub fn after_writing(&mut self, ino: Ino, offsets: Range<usize>) -> Result<()> {
        for Area { range, rights, file, .. } in self.shared_mappings(ino, offsets) {
            let offset = range.start.wrapping_sub(file.map_or(0, |file| file.origin));
            let whole_pages = range.start / PAGE * PAGE..range.end.next_multiple_of(PAGE);
            self.memory.protect(whole_pages.clone(), rights | READ_WRITE)?;
            let bytes = self.memory.bytes_mut(range.start, range.len())?;
            let len = self.fs.read(ino, offset, bytes);
            bytes[len..].fill(0);
            self.memory.protect(whole_pages, rights)?;
        }
        Ok(())
    }

    /// Whether any area is a mapping of this file.
    pub fn is_mapped(&self, ino: Ino) -> bool {
        self.memory.areas.all().iter().flat_map(|area| &area.file).any(|file| file.ino == ino)
    }
}
