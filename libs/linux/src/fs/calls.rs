//! The system calls that add, remove and rename the entries of folders.

use super::path::Lookup;
use super::{Body, DATA, Ino, Place, ROOT, is_stored};
use crate::kernel::Kernel;
use crate::storage::layout::NAME_COST;
use crate::{Errno, Result, require};
use linux_raw_sys::general::*;

impl Kernel {
    pub(super) fn check_not_removed(&self, folder: Ino) -> Result<()> {
        require(self.fs.attributes(folder).links > 0, Errno::ENOENT)
    }

    /// Finds where a new entry with this path would go.
    fn find_vacant(&mut self, fd: i32, path: &[u8], file_type: u32) -> Result<Lookup> {
        let found = self.find_entry(fd, path)?;
        require(found.ino.is_none(), Errno::EEXIST)?;
        require(!found.ends_in_slash || file_type == S_IFDIR, Errno::ENOENT)?;
        self.check_not_removed(found.folder).map(|()| found)
    }

    fn make(&mut self, fd: i32, path: &[u8], mode: u32, body: Body) -> Result<Ino> {
        let found = self.find_vacant(fd, path, mode & S_IFMT)?;
        self.check_room(found.folder, body.cost() + NAME_COST + found.name.len(), false)?;
        Ok(self.fs.add(found.folder, &found.name, mode, body))
    }

    pub fn mkdirat(&mut self, fd: i32, path: usize, mode: u32) -> Result {
        let mode = S_IFDIR | mode & 0o1777 & !self.fs.umask;
        self.make(fd, self.memory.string(path)?, mode, Body::folder(ROOT)).map(|_| 0)
    }

    /// Makes a folder and those above it, where they are missing.
    pub fn make_folders(&mut self, path: &[u8]) -> Result<Ino> {
        let slashes = (1..path.len()).filter(|&index| path[index] == b'/');
        for end in slashes.chain([path.len()]) {
            let _ = self.make(AT_FDCWD, &path[..end], S_IFDIR | 0o755, Body::folder(ROOT));
        }
        let ino = self.resolve(AT_FDCWD, path, true)?.place()?.ino;
        require(self.fs.attributes(ino).is(S_IFDIR), Errno::ENOTDIR).map(|()| ino)
    }

    /// Makes the file by which a Unix socket is found.
    pub fn make_socket_file(&mut self, path: &[u8]) -> Result<Ino> {
        self.make(AT_FDCWD, path, S_IFSOCK | 0o777 & !self.fs.umask, Body::EMPTY)
    }

    pub fn symlinkat(&mut self, target: usize, fd: i32, path: usize) -> Result {
        let target = self.memory.string(target)?;
        require(!target.is_empty(), Errno::ENOENT)?;
        let body = Body::Bytes(target.to_vec().into());
        self.make(fd, self.memory.string(path)?, S_IFLNK | 0o777, body).map(|_| 0)
    }

    pub fn readlinkat(&mut self, fd: i32, path: usize, address: usize, room: i32) -> Result {
        let ino = self.look_up(fd, path, false)?.place()?.ino;
        require(self.fs.attributes(ino).is(S_IFLNK) && room > 0, Errno::EINVAL)?;
        self.memory.write_some(address, room as usize, self.fs.contents(ino))
    }

    pub fn linkat(&mut self, from: (i32, usize), to: (i32, usize), flags: u32) -> Result {
        let follow = if flags & AT_SYMLINK_FOLLOW != 0 { 0 } else { AT_SYMLINK_NOFOLLOW };
        let place = self.find_at(from.0, from.1, flags & AT_EMPTY_PATH | follow)?;
        let ino = place.ok_or(Errno::EXDEV)?.ino;
        let found = self.find_vacant(to.0, self.memory.string(to.1)?, S_IFREG)?;
        require(is_stored(ino) == is_stored(found.folder), Errno::EXDEV)?;
        require(!self.fs.attributes(ino).is(S_IFDIR), Errno::EPERM)?;
        self.check_room(found.folder, NAME_COST + found.name.len(), false)?;
        self.fs.set_entry(found.folder, &found.name, Some(ino));
        Ok(0)
    }

    /// Checks that an entry may be removed, by a call that expects a folder or by one that does not.
    fn check_removable(&self, ino: Ino, expects_folder: bool) -> Result<()> {
        match (self.fs.attributes(ino).is(S_IFDIR), expects_folder) {
            (true, true) if ino == DATA => Err(Errno::EBUSY),
            (true, true) => require(self.fs.children(ino).next().is_none(), Errno::ENOTEMPTY),
            (true, false) => Err(Errno::EISDIR),
            (false, true) => Err(Errno::ENOTDIR),
            (false, false) => Ok(()),
        }
    }

    pub fn unlinkat(&mut self, fd: i32, path: usize, flags: u32) -> Result {
        let found = self.find_entry(fd, self.memory.string(path)?)?;
        let ino = found.place()?.ino;
        require(!found.name.is_empty() || flags & AT_REMOVEDIR == 0, Errno::EINVAL)?;
        self.check_removable(ino, flags & AT_REMOVEDIR != 0)?;
        require(!found.ends_in_slash || flags & AT_REMOVEDIR != 0, Errno::ENOTDIR)?;
        self.fs.set_entry(found.folder, &found.name, None);
        self.free_if_unused(ino);
        Ok(0)
    }

    /// Whether `folder` is `outer`, or is somewhere in that.
    fn is_within(&self, folder: Ino, outer: Ino) -> bool {
        let parent = |&folder: &Ino| (folder != ROOT).then(|| self.fs.parent(folder));
        core::iter::successors(Some(folder), parent).any(|folder| folder == outer)
    }

    pub fn renameat(&mut self, from: (i32, usize), to: (i32, usize), flags: u32) -> Result {
        require(flags & !RENAME_NOREPLACE == 0, Errno::EINVAL)?;
        let from = self.find_entry(from.0, self.memory.string(from.1)?)?;
        let to = self.find_entry(to.0, self.memory.string(to.1)?)?;
        require(is_stored(from.folder) == is_stored(to.folder), Errno::EXDEV)?;
        require(!from.name.is_empty() && !to.name.is_empty(), Errno::EBUSY)?;
        let ino = from.place()?.ino;
        require(ino != DATA, Errno::EBUSY)?;
        require(to.ino.is_none() || flags == 0, Errno::EEXIST)?;
        let is_folder = self.fs.attributes(ino).is(S_IFDIR);
        require(is_folder || !(from.ends_in_slash || to.ends_in_slash), Errno::ENOTDIR)?;
        require(!self.is_within(to.folder, ino), Errno::EINVAL)?;
        require(to.ino.is_none_or(|old| !self.is_within(from.folder, old)), Errno::ENOTEMPTY)?;
        if to.ino == Some(ino) {
            return Ok(0);
        }
        to.ino.map_or(Ok(()), |old| self.check_removable(old, is_folder))?;
        self.check_not_removed(to.folder)?;
        if to.ino.is_none() {
            self.check_room(to.folder, to.name.len().saturating_sub(from.name.len()), false)?;
        }

        let replaced = self.fs.set_entry(to.folder, &to.name, Some(ino));
        self.fs.set_entry(from.folder, &from.name, None);
        if let Some(replaced) = replaced {
            self.free_if_unused(replaced);
        }
        Ok(0)
    }

    pub fn chdir(&mut self, fd: i32, path: usize, flags: u32) -> Result {
        let ino = self.find_at(fd, path, flags)?.ok_or(Errno::ENOTDIR)?.ino;
        require(self.fs.attributes(ino).is(S_IFDIR), Errno::ENOTDIR)?;
        self.fs.working_folder = ino;
        Ok(0)
    }

    pub fn getcwd(&self, address: usize, room: usize) -> Result {
        let ino = self.fs.working_folder;
        self.check_not_removed(ino)?;
        let mut path = self.fs.path_of(Place { ino, folder: ROOT });
        path.push(0);
        require(path.len() <= room, Errno::ERANGE)?;
        self.memory.write_some(address, room, &path)
    }

    pub fn umask(&mut self, mask: u32) -> Result {
        Ok(core::mem::replace(&mut self.fs.umask, mask & 0o777) as usize)
    }
}
