//! The system calls that read and change a file's attributes.
//!
//! Each takes a descriptor, a path and `AT_` flags, as `Kernel::find_at` does. A file has one time,
//! which stands for its access, change and modification.

use super::{Attributes, Ino, is_stored, wall_time};
use crate::files::Kind;
use crate::host::abi::PAGE;
use crate::host::clock::SECOND;
use crate::kernel::Kernel;
use crate::storage::layout::MAX_FILE_SIZE;
use crate::threads::time::Time;
use crate::{Errno, Result, require};
use linux_raw_sys::general::*;

const BLOCK_SIZE: usize = 512;

/// The number that the program sees. It is never 0, and the root's is the usual 2.
pub(super) fn number(ino: Ino) -> u64 {
    u64::from(ino) + 2
}

struct Status {
    attributes: Attributes,
    /// The file system's minor number, and the file's number there.
    identity: (u32, u64),
    /// A device's major and minor numbers.
    device: (u32, u32),
}

impl Status {
    fn time(&self) -> (i64, u32) {
        let ns = self.attributes.mtime_ns;
        (ns.div_euclid(SECOND as i64), ns.rem_euclid(SECOND as i64) as u32)
    }
}

impl Kernel {
    fn status(&mut self, fd: i32, path: usize, flags: u32) -> Result<Status> {
        if let Some(place) = self.find_at(fd, path, flags)? {
            // A look at `/data` itself is no cause for an early snapshot.
            if self.instance.has_started {
                self.await_mount(place.ino)?;
            }
            let device = self.fs.device(place.ino).map_or((0, 0), |device| device.numbers());
            let identity = (if is_stored(place.ino) { 3 } else { 1 }, number(place.ino));
            return Ok(Status { attributes: self.fs.attributes(place.ino), identity, device });
        }
        let file = self.files.find(fd)?;
        let mode = match &self.files[file].kind {
            Kind::Socket(socket) if socket.is_pipe() => S_IFIFO | 0o600,
            Kind::Socket(_) => S_IFSOCK | 0o777,
            _ => 0o600,
        };
        let (uid, gid) = self.fs.owner;
        let attributes = Attributes { mode, uid, gid, links: 1, size: 0, mtime_ns: 0 };
        Ok(Status { attributes, identity: (2, file as u64 + 1), device: (0, 0) })
    }

    pub fn fstatat(&mut self, fd: i32, path: usize, address: usize, flags: u32) -> Result {
        let status = self.status(fd, path, flags)?;
        let (Attributes { mode, uid, gid, links, size, .. }, time) =
            (status.attributes, status.time());
        // SAFETY: the structure is all integers.
        let mut out: stat = unsafe { core::mem::zeroed() };
        (out.st_dev, out.st_ino) = (status.identity.0.into(), status.identity.1);
        (out.st_mode, out.st_uid, out.st_gid, out.st_nlink) = (mode, uid, gid, links.into());
        out.st_rdev = (status.device.0 << 8 | status.device.1).into();
        (out.st_size, out.st_blocks) = (size as i64, size.div_ceil(BLOCK_SIZE) as i64);
        out.st_blksize = PAGE as i64;
        [out.st_atime, out.st_mtime, out.st_ctime] = [time.0 as _; 3];
        [out.st_atime_nsec, out.st_mtime_nsec, out.st_ctime_nsec] = [time.1.into(); 3];
        self.memory.write(address, out)
    }

    pub fn statx(&mut self, fd: i32, path: usize, flags: u32, address: usize) -> Result {
        let status = self.status(fd, path, flags)?;
        let (Attributes { mode, uid, gid, links, size, .. }, time) =
            (status.attributes, status.time());
        // SAFETY: the structure is all integers.
        let mut out: statx = unsafe { core::mem::zeroed() };
        out.stx_mask = STATX_BASIC_STATS;
        (out.stx_dev_minor, out.stx_ino) = status.identity;
        (out.stx_mode, out.stx_uid, out.stx_gid, out.stx_nlink) = (mode as u16, uid, gid, links);
        (out.stx_rdev_major, out.stx_rdev_minor) = status.device;
        (out.stx_size, out.stx_blocks) = (size as u64, size.div_ceil(BLOCK_SIZE) as u64);
        out.stx_blksize = PAGE as u32;
        (out.stx_mtime.tv_sec, out.stx_mtime.tv_nsec) = time;
        [out.stx_atime, out.stx_ctime] = [out.stx_mtime; 2];
        self.memory.write(address, out)
    }

    pub fn statfs(&mut self, fd: i32, path: usize, flags: u32, address: usize) -> Result {
        let (size, free) = match self.find_at(fd, path, flags)? {
            Some(place) if is_stored(place.ino) => self.await_room(place.ino)?,
            _ => (self.room_for_files(), self.room_for_files()),
        };
        // SAFETY: the structure is all integers.
        let mut out: statfs = unsafe { core::mem::zeroed() };
        (out.f_type, out.f_namelen) = (TMPFS_MAGIC.into(), NAME_MAX.into());
        [out.f_bsize, out.f_frsize] = [PAGE as i64; 2];
        [out.f_blocks, out.f_files] = [(size / PAGE) as i64; 2];
        [out.f_bfree, out.f_bavail, out.f_ffree] = [(free / PAGE) as i64; 3];
        self.memory.write(address, out)
    }

    pub fn faccessat(&mut self, fd: i32, path: usize, wanted: u32, flags: u32) -> Result {
        require(wanted & !(R_OK | W_OK | X_OK) == 0, Errno::EINVAL)?;
        let attributes = self.status(fd, path, flags)?.attributes;
        let can_execute = attributes.is(S_IFDIR) || attributes.mode & 0o111 != 0;
        require(wanted & X_OK == 0 || can_execute, Errno::EACCES).map(|()| 0)
    }

    fn change(
        &mut self,
        (fd, path, flags): (i32, usize, u32),
        change: impl Fn(&mut Attributes),
    ) -> Result {
        if let Some(place) = self.find_at(fd, path, flags)? {
            self.await_mount(place.ino)?;
            self.fs.volume.has_new_attributes |= is_stored(place.ino);
            change(&mut self.fs.edit(place.ino).attributes);
        }
        Ok(0)
    }

    pub fn chmod(&mut self, file: (i32, usize, u32), mode: u32) -> Result {
        self.change(file, |it| it.mode = it.mode & S_IFMT | mode & 0o7777)
    }

    pub fn chown(&mut self, file: (i32, usize, u32), uid: u32, gid: u32) -> Result {
        let or_same = |new, old| if new == u32::MAX { old } else { new };
        self.change(file, |it| (it.uid, it.gid) = (or_same(uid, it.uid), or_same(gid, it.gid)))
    }

    /// `times` has the access time and the modification time, with fractions of this `unit`.
    pub fn utimes(&mut self, fd: i32, path: usize, times: usize, flags: u32, unit: u64) -> Result {
        let mtime_ns = match self.memory.read_optional::<[Time; 2]>(times)? {
            Some([_, [_, fraction]]) if fraction == UTIME_OMIT.into() => None,
            Some([_, [seconds, fraction]]) if fraction != UTIME_NOW.into() => {
                require((0..(SECOND / unit) as i64).contains(&fraction), Errno::EINVAL)?;
                Some(seconds.saturating_mul(SECOND as i64).saturating_add(fraction * unit as i64))
            }
            _ => Some(wall_time()),
        };
        let flags = if path == 0 { AT_EMPTY_PATH } else { flags };
        self.change((fd, path, flags), |it| it.mtime_ns = mtime_ns.unwrap_or(it.mtime_ns))
    }

    /// The regular file that a call may change the size of.
    fn resizable(&mut self, fd: i32, path: usize, flags: u32) -> Result<Ino> {
        let ino = self.find_at(fd, path, flags)?.ok_or(Errno::EINVAL)?.ino;
        let attributes = self.fs.attributes(ino);
        require(path == 0 || !attributes.is(S_IFDIR), Errno::EISDIR)?;
        let is_writable = path != 0 || self.files[self.files.find(fd)?].is_writable();
        require(attributes.is(S_IFREG) && is_writable, Errno::EINVAL).map(|()| ino)
    }

    pub fn truncate(&mut self, fd: i32, path: usize, flags: u32, size: isize) -> Result {
        require(size >= 0, Errno::EINVAL)?;
        let ino = self.resizable(fd, path, flags)?;
        // A file may not be larger than could be filled. .NET asks for one in order to map its code
        // twice, which does not work here, and does without when it is refused.
        let largest = self.room_for_files().max(self.fs.attributes(ino).size);
        let largest = if is_stored(ino) { MAX_FILE_SIZE } else { largest };
        require(size as usize <= largest, Errno::EFBIG)?;
        self.resize(ino, size as usize).map(|()| 0)
    }

    pub fn fallocate(&mut self, fd: i32, mode: u32, offset: isize, len: isize) -> Result {
        require(offset >= 0 && len > 0, Errno::EINVAL)?;
        require(mode & !FALLOC_FL_KEEP_SIZE == 0, Errno::EOPNOTSUPP)?;
        let (ino, end) = (self.resizable(fd, 0, AT_EMPTY_PATH)?, offset as usize + len as usize);
        if is_stored(ino) {
            // The store keeps no block past a file's end.
            let end = if mode == 0 { end } else { end.min(self.fs.attributes(ino).size) };
            let bytes = offset as usize..end;
            return if bytes.is_empty() { Ok(0) } else { self.fill_holes(ino, bytes).map(|()| 0) };
        }
        require(end <= self.room_for_files(), Errno::ENOSPC)?;
        if mode == 0 && end > self.fs.attributes(ino).size {
            self.resize(ino, end)?;
        }
        Ok(0)
    }
}
