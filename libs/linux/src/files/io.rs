//! Reading and writing any kind of file, and waiting until that is possible.

use super::{FileId, Kind};
use crate::kernel::Kernel;
use crate::memory::Memory;
use crate::net::address::Address;
use crate::storage::access::STEP;
use crate::threads::signals::SIGNALFD_RECORD_SIZE;
use crate::threads::time::Timeout;
use crate::{Errno, Result, WAIT, WAIT_FOR_STORE, WAIT_UNLESS_SIGNALLED, require};
use alloc::vec;
use linux_raw_sys::general::*;
use linux_raw_sys::net::{MSG_DONTWAIT, SO_RCVTIMEO_OLD, SO_SNDTIMEO_OLD};

/// Copies as much of `data` as fits into `buffers`, after their first `skip` bytes. Returns how much.
pub fn scatter(buffers: &mut [&mut [u8]], mut skip: usize, mut data: &[u8]) -> usize {
    let total = data.len();
    for buffer in buffers {
        let skipped = skip.min(buffer.len());
        let len = data.len().min(buffer.len() - skipped);
        buffer[skipped..][..len].copy_from_slice(&data[..len]);
        (skip, data) = (skip - skipped, &data[len..]);
    }
    total - data.len()
}

/// Whether a call that returns this error is made again.
fn is_wait(error: Errno) -> bool {
    matches!(error, WAIT | WAIT_UNLESS_SIGNALLED | WAIT_FOR_STORE)
}

/// The offset of a call such as `pread`.
fn position(offset: isize) -> Result<Option<usize>> {
    usize::try_from(offset).map(Some).map_err(|_| Errno::EINVAL)
}

impl Kernel {
    /// The file of a call that may have to wait: the one that it has been waiting for, if any.
    pub fn file_for_call(&mut self, fd: i32) -> Result<FileId> {
        self.threads.current().call.file.map_or_else(|| self.files.find(fd), Ok)
    }

    /// For a call that found a file not ready: the error that has it wait, or `EAGAIN` if it is not
    /// to. `flags` are `MSG_` flags, and `option` is the socket option with the call's timeout.
    pub fn wait_for(&mut self, file: FileId, flags: u32, option: u32) -> Errno {
        let timeout = match &self.files[file].kind {
            Kind::Socket(socket) => socket.options.timeout_ns(option),
            _ => None,
        };
        let is_blocking = self.files[file].flags & O_NONBLOCK == 0 && flags & MSG_DONTWAIT == 0;
        // The log's wait is short, and few programs expect their output to be refused.
        let may_wait = is_blocking || self.is_output(file);
        if !may_wait || self.has_timed_out(Timeout::After(timeout)) {
            return Errno::EAGAIN;
        }
        self.watch(file);
        if self.threads.current().call.file.replace(file).is_none() {
            self.files[file].references += 1;
        }
        if timeout.is_some() { WAIT_UNLESS_SIGNALLED } else { WAIT }
    }

    /// Reads a file in `/data` a step at a time, since each step may have to wait for its blocks.
    fn read_stored(
        &mut self,
        file: FileId,
        buffers: &mut [&mut [u8]],
        position: Option<usize>,
    ) -> Result {
        let mut done = self.threads.current().call.progress;
        let mut skip = done;
        for buffer in buffers {
            let skipped = skip.min(buffer.len());
            skip -= skipped;
            for part in buffer[skipped..].chunks_mut(STEP) {
                self.threads.current().call.progress = done;
                let len = self.read_inode(file, part, position.map(|it| it + done))?;
                done += len;
                if len < part.len() {
                    return Ok(done);
                }
            }
        }
        Ok(done)
    }

    /// Reads into `buffers`: at `position`, or else at the file's own offset.
    fn read_into(&mut self, fd: i32, buffers: &mut [&mut [u8]], position: Option<usize>) -> Result {
        let file = self.file_for_call(fd)?;
        require(self.files[file].is_readable(), Errno::EBADF)?;
        let room: usize = buffers.iter().map(|buffer| buffer.len()).sum();
        let count = match self.files[file].kind {
            Kind::Inode(ref open) if self.fs.stored_file(open.ino).is_some() => {
                return self.read_stored(file, buffers, position);
            }
            Kind::Inode(_) => {
                let mut total = 0;
                for buffer in buffers {
                    total += self.read_inode(file, buffer, position.map(|it| it + total))?;
                }
                return Ok(total);
            }
            _ if position.is_some() => return Err(Errno::ESPIPE),
            Kind::Socket(_) if room == 0 => return Ok(0),
            Kind::Socket(_) => return self.receive_into(file, buffers, 0).map(|it| it.len),
            Kind::Signals(set) => {
                require(room >= SIGNALFD_RECORD_SIZE, Errno::EINVAL)?;
                let mut total = 0;
                while total + SIGNALFD_RECORD_SIZE <= room
                    && let Some(info) = self.take_signal(set)
                {
                    total += scatter(buffers, total, &info.signalfd_record());
                }
                if total > 0 {
                    return Ok(total);
                }
                0
            }
            Kind::Epoll(_) => return Err(Errno::EINVAL),
            Kind::Watches(_) => 0,
            _ if room < size_of::<u64>() => return Err(Errno::EINVAL),
            Kind::Timer(timer) => core::mem::take(&mut self.timers.all[timer].expirations),
            Kind::Counter { ref mut count, is_semaphore } => {
                let taken = if is_semaphore { 1.min(*count) } else { *count };
                *count -= taken;
                taken
            }
        };
        if count == 0 {
            return Err(self.wait_for(file, 0, SO_RCVTIMEO_OLD));
        }
        self.notify(file, POLLOUT);
        Ok(scatter(buffers, 0, &count.to_le_bytes()))
    }

    /// Writes what the file takes of `data` now. Fails with `EAGAIN` if that is nothing.
    fn write_some(
        &mut self,
        file: FileId,
        data: &[u8],
        flags: u32,
        position: Option<usize>,
    ) -> Result {
        match &mut self.files[file].kind {
            Kind::Inode(_) => self.write_inode(file, data, position),
            _ if position.is_some() => Err(Errno::ESPIPE),
            Kind::Socket(_) => self.send_bytes(file, data, flags),
            Kind::Counter { count, .. } => {
                let added = data.first_chunk().map(|bytes| u64::from_le_bytes(*bytes));
                let added = added.filter(|&added| added < u64::MAX).ok_or(Errno::EINVAL)?;
                *count =
                    count.checked_add(added).filter(|&sum| sum < u64::MAX).ok_or(Errno::EAGAIN)?;
                self.notify(file, POLLIN);
                Ok(data.len())
            }
            _ => Err(Errno::EINVAL),
        }
    }

    /// Writes all of `buffers`, unless the call is not to wait. `flags` are `MSG_` flags.
    pub fn write_all(
        &mut self,
        file: FileId,
        buffers: &[&[u8]],
        flags: u32,
        position: Option<usize>,
    ) -> Result {
        require(self.files[file].is_writable(), Errno::EBADF)?;
        if matches!(&self.files[file].kind, Kind::Socket(socket) if socket.has_datagrams()) {
            return self.send_datagram(file, buffers.concat(), Address::None, flags);
        }
        let mut done = self.threads.current().call.progress;
        let mut skip = done;
        for buffer in buffers {
            let mut rest = &buffer[skip.min(buffer.len())..];
            skip = skip.saturating_sub(buffer.len());
            while !rest.is_empty() {
                let error = match self.write_some(file, rest, flags, position.map(|it| it + done)) {
                    Ok(len) => {
                        (done, rest) = (done + len, &rest[len..]);
                        continue;
                    }
                    Err(Errno::EAGAIN) => self.wait_for(file, flags, SO_SNDTIMEO_OLD),
                    Err(error) => error,
                };
                self.threads.current().call.progress = done;
                return if done > 0 && !is_wait(error) { Ok(done) } else { Err(error) };
            }
        }
        Ok(done)
    }

    /// An `offset` of `None` is the file's own.
    pub fn read(&mut self, fd: i32, address: usize, len: usize, offset: Option<isize>) -> Result {
        let buffer = self.memory.bytes_mut(address, len)?;
        self.read_into(fd, &mut [buffer], offset.map_or(Ok(None), position)?)
    }

    pub fn readv(
        &mut self,
        fd: i32,
        address: usize,
        count: usize,
        offset: Option<isize>,
    ) -> Result {
        let mut buffers = self.memory.buffers(address, count, Memory::bytes_mut)?;
        self.read_into(fd, &mut buffers, offset.map_or(Ok(None), position)?)
    }

    pub fn write(&mut self, fd: i32, address: usize, len: usize, offset: Option<isize>) -> Result {
        let (file, data) = (self.file_for_call(fd)?, self.memory.bytes(address, len)?);
        self.write_all(file, &[data], 0, offset.map_or(Ok(None), position)?)
    }

    pub fn writev(
        &mut self,
        fd: i32,
        address: usize,
        count: usize,
        offset: Option<isize>,
    ) -> Result {
        let file = self.file_for_call(fd)?;
        let buffers = self.memory.buffers(address, count, Memory::bytes)?;
        self.write_all(file, &buffers, 0, offset.map_or(Ok(None), position)?)
    }

    pub fn sendfile(&mut self, to: i32, from: i32, offset_address: usize, count: usize) -> Result {
        /// The most that goes through the layer's heap at once.
        const STEP: usize = 16 << 10;
        let (target, source) = (self.file_for_call(to)?, self.files.find(from)?);
        require(
            self.files[target].is_writable() && self.files[source].is_readable(),
            Errno::EBADF,
        )?;
        let Kind::Inode(open) = &self.files[source].kind else { return Err(Errno::EINVAL) };
        let given = self.memory.read_optional(offset_address)?.map_or(Ok(None), position)?;
        let mut offset = given.unwrap_or(open.offset);
        let mut done = self.threads.current().call.progress;
        let attributes = self.fs.attributes(open.ino);
        require(attributes.is(S_IFREG), Errno::EINVAL)?;
        let count = count.min(done + attributes.size.saturating_sub(offset));
        let mut buffer = vec![0; STEP.min(count)];
        let mut result = Ok(0);
        while done < count {
            let part = &mut buffer[..STEP.min(count - done)];
            result = match self.read_inode(source, part, Some(offset)) {
                Ok(len @ 1..) => self.write_some(target, &part[..len], 0, None),
                other => other,
            };
            let Ok(sent @ 1..) = result else { break };
            (done, offset) = (done + sent, offset + sent);
        }
        self.memory.write_optional(offset_address, offset)?;
        if let (None, Kind::Inode(open)) = (given, &mut self.files[source].kind) {
            open.offset = offset;
        }
        self.threads.current().call.progress = done;
        let wait = |error| {
            if error == Errno::EAGAIN { self.wait_for(target, 0, SO_SNDTIMEO_OLD) } else { error }
        };
        match result.map_err(wait) {
            Err(error) if done == 0 || is_wait(error) => Err(error),
            _ => Ok(done),
        }
    }

    pub fn eventfd(&mut self, count: u32, flags: u32) -> Result {
        require(flags & !(EFD_SEMAPHORE | O_NONBLOCK | O_CLOEXEC) == 0, Errno::EINVAL)?;
        let kind = Kind::Counter { count: count.into(), is_semaphore: flags & EFD_SEMAPHORE != 0 };
        self.open_file(kind, O_RDWR | flags & !EFD_SEMAPHORE)
    }
}
