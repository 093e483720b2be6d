//! Open files, the descriptors that lead to them, and waiting for them.

mod control;
mod epoll;
pub mod io;
pub mod output;
mod poll;

use crate::fs::open::OpenInode;
use crate::fs::watches::Watches;
use crate::kernel::Kernel;
use crate::net::Socket;
use crate::threads::ThreadId;
use crate::threads::signals::SignalSet;
use crate::{Errno, Result, require};
use alloc::{boxed::Box, vec::Vec};
use core::ops::{Index, IndexMut};
use epoll::Epoll;
use linux_raw_sys::general::*;
use slab::Slab;

/// An open file's place in `Files`, which a later one may get.
pub type FileId = usize;

pub const MAX_DESCRIPTORS: usize = 65_536;

pub enum Kind {
    Inode(OpenInode),
    /// Also a pipe's end.
    Socket(Box<Socket>),
    Epoll(Epoll),
    /// An `eventfd`.
    Counter {
        count: u64,
        is_semaphore: bool,
    },
    /// A `timerfd`, with its place in `Timers`.
    Timer(usize),
    /// A `signalfd`.
    Signals(SignalSet),
    /// An `inotify`.
    Watches(Watches),
}

/// What is to be told when a file becomes ready.
#[derive(Clone, Copy, PartialEq)]
enum Waiter {
    /// Is woken once, and then forgotten.
    Thread(ThreadId),
    /// Has the file under this descriptor.
    Epoll(FileId, i32),
}

pub struct File {
    pub kind: Kind,
    /// `O_` flags.
    pub flags: u32,
    /// The descriptors, waiting calls and listeners' queues that have it.
    references: usize,
    waiters: Vec<Waiter>,
}

impl File {
    pub fn is_readable(&self) -> bool {
        self.flags & O_ACCMODE != O_WRONLY && self.flags & O_PATH == 0
    }

    pub fn is_writable(&self) -> bool {
        self.flags & O_ACCMODE != O_RDONLY && self.flags & O_PATH == 0
    }
}

#[derive(Clone, Copy)]
struct Descriptor {
    file: FileId,
    closes_on_exec: bool,
}

#[derive(Default)]
pub struct Files {
    open: Slab<File>,
    descriptors: Vec<Option<Descriptor>>,
    /// No descriptor below this one is free.
    lowest_free: usize,
}

impl Index<FileId> for Files {
    type Output = File;

    fn index(&self, file: FileId) -> &File {
        &self.open[file]
    }
}

impl IndexMut<FileId> for Files {
    fn index_mut(&mut self, file: FileId) -> &mut File {
        &mut self.open[file]
    }
}

impl Files {
    fn descriptor(&self, fd: i32) -> Result<Descriptor> {
        self.descriptors.get(fd as usize).copied().flatten().ok_or(Errno::EBADF)
    }

    pub fn find(&self, fd: i32) -> Result<FileId> {
        self.descriptor(fd).map(|descriptor| descriptor.file)
    }

    pub fn descriptors(&self) -> impl Iterator<Item = (i32, FileId)> {
        (0..).zip(&self.descriptors).filter_map(|(fd, it)| Some((fd, it.as_ref()?.file)))
    }

    pub fn kinds(&self) -> impl Iterator<Item = &Kind> {
        self.open.iter().map(|(_, file)| &file.kind)
    }

    /// The id that `add` will give next.
    pub fn next_id(&self) -> FileId {
        self.open.vacant_key()
    }

    /// Adds an open file. The caller has its one reference.
    pub fn add(&mut self, kind: Kind, flags: u32) -> FileId {
        self.open.insert(File {
            kind,
            flags: flags & !O_CLOEXEC,
            references: 1,
            waiters: Vec::new(),
        })
    }

    /// The lowest free descriptor from `lowest` on.
    fn free_descriptor(&mut self, lowest: usize, limit: usize) -> Result {
        let is_free = |&fd: &usize| self.descriptors.get(fd).is_none_or(Option::is_none);
        let fd = (lowest.max(self.lowest_free)..limit).find(is_free).ok_or(Errno::EMFILE)?;
        if lowest <= self.lowest_free {
            self.lowest_free = fd;
        }
        Ok(fd)
    }

    /// Has `fd` lead to a file, or with `None` to nothing. Returns the file that it led to.
    fn set(&mut self, fd: usize, descriptor: Option<Descriptor>) -> Option<FileId> {
        if fd >= self.descriptors.len() {
            self.descriptors.resize(fd + 1, None);
        }
        match descriptor {
            Some(descriptor) => self[descriptor.file].references += 1,
            None => self.lowest_free = self.lowest_free.min(fd),
        }
        core::mem::replace(&mut self.descriptors[fd], descriptor).map(|old| old.file)
    }
}

impl Kernel {
    /// Gives a file the lowest free descriptor from `lowest` on.
    fn duplicate(&mut self, file: FileId, lowest: usize, closes_on_exec: bool) -> Result {
        let fd = self.files.free_descriptor(lowest, self.process.descriptor_limit())?;
        self.files.set(fd, Some(Descriptor { file, closes_on_exec }));
        Ok(fd)
    }

    /// For a call that must have no effect if it can give no descriptor.
    pub fn check_descriptor_is_free(&mut self) -> Result<()> {
        self.files.free_descriptor(0, self.process.descriptor_limit()).map(drop)
    }

    /// Turns the caller's reference to a file into a descriptor.
    pub fn install(&mut self, file: FileId, flags: u32) -> Result {
        let fd = self.duplicate(file, 0, flags & O_CLOEXEC != 0);
        self.release(file);
        fd
    }

    pub fn open_file(&mut self, kind: Kind, flags: u32) -> Result {
        let file = self.files.add(kind, flags);
        self.install(file, flags)
    }

    /// Gives up a reference to a file, and closes the file if that was the last.
    pub fn release(&mut self, id: FileId) {
        self.files[id].references -= 1;
        if self.files[id].references > 0 {
            return;
        }
        let file = self.files.open.remove(id);
        for waiter in file.waiters {
            if let Waiter::Epoll(epoll, fd) = waiter {
                self.forget_interest(epoll, fd, id);
            }
        }
        match file.kind {
            Kind::Inode(open) => self.free_if_unused(open.ino),
            Kind::Socket(socket) => self.close_socket(id, *socket),
            Kind::Epoll(epoll) => self.close_epoll(id, epoll),
            Kind::Timer(timer) => drop(self.timers.all.remove(timer)),
            Kind::Counter { .. } | Kind::Signals(_) | Kind::Watches(_) => {}
        }
    }

    pub fn close(&mut self, fd: i32) -> Result {
        let file = self.files.find(fd)?;
        self.files.set(fd as usize, None);
        self.release(file);
        Ok(0)
    }

    pub fn close_range(&mut self, first: u32, last: u32, flags: u32) -> Result {
        const ONLY_ON_EXEC: u32 = 4;
        require(first <= last, Errno::EINVAL)?;
        for fd in first as usize..self.files.descriptors.len().min(last as usize + 1) {
            match &mut self.files.descriptors[fd] {
                Some(descriptor) if flags & ONLY_ON_EXEC != 0 => descriptor.closes_on_exec = true,
                _ => drop(self.close(fd as i32)),
            }
        }
        Ok(0)
    }

    pub fn close_on_exec(&mut self) {
        for fd in 0..self.files.descriptors.len() as i32 {
            if self.files.descriptor(fd).is_ok_and(|descriptor| descriptor.closes_on_exec) {
                let _ = self.close(fd);
            }
        }
    }

    pub fn dup(&mut self, fd: i32) -> Result {
        self.duplicate(self.files.find(fd)?, 0, false)
    }

    pub fn dup2(&mut self, fd: i32, new: i32) -> Result {
        if fd == new { self.files.find(fd).map(|_| fd as usize) } else { self.dup3(fd, new, 0) }
    }

    pub fn dup3(&mut self, fd: i32, new: i32, flags: u32) -> Result {
        require(fd != new && flags & !O_CLOEXEC == 0, Errno::EINVAL)?;
        require((new as usize) < self.process.descriptor_limit(), Errno::EBADF)?;
        let descriptor = Descriptor { file: self.files.find(fd)?, closes_on_exec: flags != 0 };
        if let Some(old) = self.files.set(new as usize, Some(descriptor)) {
            self.release(old);
        }
        Ok(new as usize)
    }

    /// Has the running thread woken when something happens to a file.
    fn watch(&mut self, file: FileId) {
        let waiter = Waiter::Thread(self.threads.current_id());
        let waiters = &mut self.files[file].waiters;
        if !waiters.contains(&waiter) {
            waiters.push(waiter);
        }
    }

    /// Tells a file's waiters that it may have become ready for these `POLL` events.
    pub fn notify(&mut self, file: FileId, events: u32) {
        let mut index = 0;
        while let Some(&waiter) = self.files.open.get(file).and_then(|it| it.waiters.get(index)) {
            match waiter {
                Waiter::Thread(thread) => {
                    self.files[file].waiters.remove(index);
                    self.threads.wake(thread);
                }
                Waiter::Epoll(epoll, fd) => {
                    self.queue_interest(epoll, fd, file, events);
                    index += 1;
                }
            }
        }
    }

    pub fn notify_signal_files(&mut self) {
        let files = self.files.open.iter().filter(|(_, it)| matches!(it.kind, Kind::Signals(_)));
        for file in files.map(|(id, _)| id).collect::<Vec<_>>() {
            self.notify(file, POLLIN);
        }
    }

    /// The `POLL` events for which a file is ready.
    fn readiness(&mut self, file: FileId) -> u32 {
        let when = |condition: bool, events: u32| if condition { events } else { 0 };
        let events = match self.files[file].kind {
            Kind::Inode(_) if self.is_output(file) => POLLOUT,
            Kind::Inode(_) => POLLIN | POLLOUT,
            Kind::Watches(_) => 0,
            Kind::Socket(_) => self.socket_readiness(file),
            Kind::Epoll(_) => when(self.has_ready_interest(file), POLLIN),
            Kind::Counter { count, .. } => {
                when(count > 0, POLLIN) | when(count < u64::MAX - 1, POLLOUT)
            }
            Kind::Timer(timer) => when(self.timers.all[timer].expirations > 0, POLLIN),
            Kind::Signals(set) => when(self.has_pending_signal(set), POLLIN),
        };
        with_synonyms(events)
    }
}

/// Adds the events that mean the same as `POLLIN` and `POLLOUT`.
fn with_synonyms(events: u32) -> u32 {
    let synonym = |event: u32, other: u32| if events & event != 0 { other } else { 0 };
    events | synonym(POLLIN, POLLRDNORM) | synonym(POLLOUT, POLLWRNORM)
}
