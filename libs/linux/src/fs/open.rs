//! Opening an inode, and reading and writing through its descriptor.

use super::{Body, Device, Ino, Place, ROOT, is_stored};
use crate::files::{FileId, Kind};
use crate::kernel::Kernel;
use crate::storage::access::is_journal;
use crate::storage::layout::{INODE_COST, NAME_COST};
use crate::{Errno, Result, WAIT_FOR_STORE, require};
use alloc::vec::Vec;
use linux_raw_sys::general::*;
use rand_chacha::rand_core::Rng;

pub struct OpenInode {
    pub ino: Ino,
    folder: Ino,
    /// In bytes, or for a folder in entries.
    pub offset: usize,
    /// A folder's entries, as they were when it was read from the start.
    listing: Vec<(Vec<u8>, Ino)>,
}

impl OpenInode {
    fn at(Place { ino, folder }: Place) -> Kind {
        Kind::Inode(Self { ino, folder, offset: 0, listing: Vec::new() })
    }

    pub fn place(&self) -> Place {
        Place { ino: self.ino, folder: self.folder }
    }
}

impl Kernel {
    pub fn openat(&mut self, fd: i32, path: usize, flags: u32, mode: u32) -> Result {
        self.open_path(fd, self.memory.string(path)?, flags, mode)
    }

    pub fn open_path(&mut self, fd: i32, path: &[u8], flags: u32, mode: u32) -> Result {
        self.check_descriptor_is_free()?;
        if flags & O_CREAT != 0 && path.ends_with(b"/") {
            require(self.find_entry(fd, path)?.name.is_empty(), Errno::EISDIR)?;
        }
        let is_exclusive = flags & (O_CREAT | O_EXCL) == O_CREAT | O_EXCL;
        let found = self.resolve(fd, path, flags & O_NOFOLLOW == 0 && !is_exclusive)?;
        let new_mode = S_IFREG | mode & 0o7777 & !self.fs.umask;
        let mut place = match found.place() {
            Ok(_) if is_exclusive => return Err(Errno::EEXIST),
            Err(_) if flags & O_CREAT != 0 => {
                require(!found.ends_in_slash, Errno::EISDIR)?;
                self.check_not_removed(found.folder)?;
                let cost = INODE_COST + NAME_COST + found.name.len();
                self.check_room(found.folder, cost, is_journal(&found.name))?;
                let ino = self.fs.add(found.folder, &found.name, new_mode, Body::EMPTY);
                Place { ino, folder: found.folder }
            }
            place => place?,
        };
        let attributes = self.fs.attributes(place.ino);
        require(flags & O_DIRECTORY == 0 || attributes.is(S_IFDIR), Errno::ENOTDIR)?;
        // SQLite may keep an empty journal between transactions. One that it keeps with its contents
        // will never shrink, so no commit could follow if that one passed the limit.
        if attributes.size == 0
            && is_journal(&found.name)
            && let Some(file) = self.fs.stored_file_mut(place.ino)
        {
            file.is_journal = true;
        }
        let writes = flags & O_ACCMODE != O_RDONLY;
        if flags & __O_TMPFILE != 0 {
            let folder = place.ino;
            self.check_room(folder, INODE_COST, false)?;
            place = Place { ino: self.fs.create(folder, new_mode, Body::EMPTY), folder };
        } else if let Some(body @ (Body::Generated(generate) | Body::OfKey(generate))) =
            self.fs.body(place.ino)
        {
            require(!writes, Errno::EACCES)?;
            require(self.instance.has_started || !matches!(body, Body::OfKey(_)), WAIT_FOR_STORE)?;
            let contents = Body::Bytes(generate(self).into());
            place.ino = self.fs.create(ROOT, attributes.mode, contents);
        } else if flags & O_PATH == 0 {
            match attributes.mode & S_IFMT {
                S_IFLNK => return Err(Errno::ELOOP),
                S_IFSOCK => return Err(Errno::ENXIO),
                S_IFDIR if writes || flags & (O_CREAT | O_TRUNC) != 0 => return Err(Errno::EISDIR),
                S_IFREG if flags & O_TRUNC != 0 => self.resize(place.ino, 0)?,
                _ => {}
            }
        }
        let kept = O_ACCMODE | O_APPEND | O_NONBLOCK | O_CLOEXEC | O_PATH | O_SYNC;
        self.open_file(OpenInode::at(place), flags & kept | O_LARGEFILE)
    }

    pub fn memfd_create(&mut self, flags: u32) -> Result {
        let ino = self.fs.create(ROOT, S_IFREG | 0o777, Body::EMPTY);
        let close_on_exec = if flags & MFD_CLOEXEC != 0 { O_CLOEXEC } else { 0 };
        self.open_file(OpenInode::at(Place { ino, folder: ROOT }), O_RDWR | close_on_exec)
    }

    /// The instance's own files may take half of its memory, as those of a tmpfs may.
    pub fn room_for_files(&self) -> usize {
        self.memory.limit / 2
    }

    pub(super) fn resize(&mut self, ino: Ino, size: usize) -> Result<()> {
        let old_size = self.fs.attributes(ino).size;
        self.await_split_block(ino, size)?;
        self.fs.set_size(ino, size);
        self.after_writing(ino, size.min(old_size)..old_size)
    }

    fn open_inode(&mut self, file: FileId) -> Result<&mut OpenInode> {
        match &mut self.files[file].kind {
            Kind::Inode(open) => Ok(open),
            _ => Err(Errno::ESPIPE),
        }
    }

    /// Reads at `position`, or else at the file's own offset, which moves on.
    pub fn read_inode(
        &mut self,
        file: FileId,
        buffer: &mut [u8],
        position: Option<usize>,
    ) -> Result {
        let open = self.open_inode(file)?;
        let (ino, offset) = (open.ino, position.unwrap_or(open.offset));
        match self.fs.device(ino) {
            Some(Device::Null | Device::Output(_)) => return Ok(0),
            Some(Device::Zero | Device::Full) => buffer.fill(0),
            Some(Device::Random) => self.random.fill_bytes(buffer),
            None => {
                require(!self.fs.attributes(ino).is(S_IFDIR), Errno::EISDIR)?;
                let bytes = offset..offset.saturating_add(buffer.len());
                self.await_blocks(ino, bytes.clone())?;
                self.before_reading(ino, bytes);
                let len = self.fs.read(ino, offset, buffer);
                self.open_inode(file)?.offset += if position.is_none() { len } else { 0 };
                return Ok(len);
            }
        }
        Ok(buffer.len())
    }

    /// Writes at `position`, or else at the file's own offset, which moves on.
    pub fn write_inode(&mut self, file: FileId, data: &[u8], position: Option<usize>) -> Result {
        let appends = self.files[file].flags & O_APPEND != 0;
        let open = self.open_inode(file)?;
        let (ino, offset) = (open.ino, position.unwrap_or(open.offset));
        match self.fs.device(ino) {
            Some(Device::Full) => Err(Errno::ENOSPC),
            Some(Device::Output(stream)) => self.write_output(file, stream, data),
            Some(_) => Ok(data.len()),
            None => {
                let start = if appends { self.fs.attributes(ino).size } else { offset };
                let mut end = start.saturating_add(data.len());
                if is_stored(ino) {
                    end = start + self.write_stored(ino, start, data)?;
                } else {
                    require(self.fs.has_room(ino, end, self.room_for_files()), Errno::ENOSPC)?;
                    self.fs.write(ino, start, data);
                }
                if position.is_none() {
                    self.open_inode(file)?.offset = end;
                }
                self.after_writing(ino, start..end).map(|()| end - start)
            }
        }
    }

    pub fn lseek(&mut self, fd: i32, distance: isize, whence: u32) -> Result {
        let file = self.files.find(fd)?;
        let &mut OpenInode { ino, offset, .. } = self.open_inode(file)?;
        match self.fs.device(ino) {
            Some(Device::Output(_)) => return Err(Errno::ESPIPE),
            Some(_) => return Ok(0),
            None => {}
        }
        let size = self.fs.attributes(ino).size;
        let new = match whence {
            SEEK_DATA | SEEK_HOLE if distance as usize >= size => return Err(Errno::ENXIO),
            SEEK_SET | SEEK_DATA => Some(distance as usize),
            SEEK_CUR => offset.checked_add_signed(distance),
            SEEK_END => size.checked_add_signed(distance),
            SEEK_HOLE => Some(size),
            _ => None,
        };
        let new = new.filter(|&new| new as isize >= 0).ok_or(Errno::EINVAL)?;
        self.open_inode(file)?.offset = new;
        Ok(new)
    }

    pub fn getdents(&mut self, fd: i32, address: usize, room: usize) -> Result {
        const NAME_OFFSET: usize = core::mem::offset_of!(linux_dirent64, d_name);
        let file = self.files.find(fd)?;
        if let Kind::Inode(open) = &self.files[file].kind {
            self.await_mount(open.ino)?;
        }
        let (fs, buffer) = (&self.fs, self.memory.bytes_mut(address, room)?);
        let Kind::Inode(open) = &mut self.files[file].kind else { return Err(Errno::ENOTDIR) };
        require(fs.attributes(open.ino).is(S_IFDIR), Errno::ENOTDIR)?;
        if open.offset == 0 {
            let dots = [(&b"."[..], open.ino), (b"..", fs.parent(open.ino))];
            let entries = dots.into_iter().chain(fs.children(open.ino));
            open.listing = entries.map(|(name, ino)| (name.into(), ino)).collect();
        }
        let mut used = 0;
        while let Some((name, ino)) = open.listing.get(open.offset) {
            let len = (NAME_OFFSET + name.len() + 1).next_multiple_of(8);
            let Some(record) = buffer.get_mut(used..used + len) else {
                require(used > 0, Errno::EINVAL)?;
                break;
            };
            open.offset += 1;
            record.fill(0);
            record[..8].copy_from_slice(&super::attributes::number(*ino).to_le_bytes());
            record[8..16].copy_from_slice(&open.offset.to_le_bytes());
            record[16..18].copy_from_slice(&(len as u16).to_le_bytes());
            record[18] = (fs.attributes(*ino).mode >> 12) as u8;
            record[NAME_OFFSET..][..name.len()].copy_from_slice(name);
            used += len;
        }
        Ok(used)
    }

    /// Frees an inode if no folder, descriptor or mapping has it any more.
    pub fn free_if_unused(&mut self, ino: Ino) {
        let has_it_open = |kind: &Kind| matches!(kind, Kind::Inode(open) if open.ino == ino);
        if self.fs.attributes(ino).links == 0
            && ino != self.fs.working_folder
            && !self.files.kinds().any(has_it_open)
            && !self.is_mapped(ino)
        {
            self.fs.free(ino);
        }
    }
}
