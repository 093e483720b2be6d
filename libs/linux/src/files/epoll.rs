//! `epoll`. A file that may have become ready queues its interests, and a wait looks only at those.

use super::{FileId, Kind, Waiter, with_synonyms};
use crate::kernel::Kernel;
use crate::threads::time::Timeout;
use crate::{Errno, Result, WAIT_UNLESS_SIGNALLED, require};
use alloc::collections::{BTreeMap, VecDeque};
use linux_raw_sys::general::*;

/// How deeply one epoll may be within others, as on Linux.
const MAX_NESTING: usize = 4;

/// An interest is in a descriptor, and in the file that it led to.
type Key = (i32, FileId);

struct Interest {
    /// 0 once a one-shot interest has fired.
    events: u32,
    data: u64,
    is_queued: bool,
}

#[derive(Default)]
pub struct Epoll {
    interests: BTreeMap<Key, Interest>,
    queue: VecDeque<Key>,
}

impl Kernel {
    fn epoll(&mut self, file: FileId) -> Result<&mut Epoll> {
        match &mut self.files[file].kind {
            Kind::Epoll(epoll) => Ok(epoll),
            _ => Err(Errno::EINVAL),
        }
    }

    pub fn epoll_create(&mut self, flags: u32) -> Result {
        require(flags & !O_CLOEXEC == 0, Errno::EINVAL)?;
        self.open_file(Kind::Epoll(Epoll::default()), O_RDWR | flags)
    }

    /// Whether `file`, at this depth below the epoll `top`, leads back to that one or too far down.
    fn nests_badly(&self, top: FileId, file: FileId, depth: usize) -> bool {
        let Kind::Epoll(inner) = &self.files[file].kind else { return false };
        let mut below = inner.interests.keys();
        file == top
            || depth > MAX_NESTING
            || below.any(|&(_, it)| self.nests_badly(top, it, depth + 1))
    }

    pub fn epoll_ctl(&mut self, epoll_fd: i32, operation: u32, fd: i32, address: usize) -> Result {
        let event =
            if operation == EPOLL_CTL_DEL { None } else { Some(self.memory.read(address)?) };
        let (epoll, file) = (self.files.find(epoll_fd)?, self.files.find(fd)?);
        let is_inode = matches!(self.files[file].kind, Kind::Inode(_));
        require(!is_inode || self.is_output(file), Errno::EPERM)?;
        require(epoll != file, Errno::EINVAL)?;
        let is_known = self.epoll(epoll)?.interests.contains_key(&(fd, file));
        let waiter = Waiter::Epoll(epoll, fd);
        match operation {
            EPOLL_CTL_ADD => {
                require(!is_known, Errno::EEXIST)?;
                require(!self.nests_badly(epoll, file, 1), Errno::ELOOP)?;
                self.files[file].waiters.push(waiter);
            }
            EPOLL_CTL_MOD | EPOLL_CTL_DEL => require(is_known, Errno::ENOENT)?,
            _ => return Err(Errno::EINVAL),
        }
        let Some(epoll_event { events, data }) = event else {
            self.files[file].waiters.retain(|other| *other != waiter);
            self.forget_interest(epoll, fd, file);
            return Ok(0);
        };
        let new = Interest { events: 0, data, is_queued: false };
        let interest = self.epoll(epoll)?.interests.entry((fd, file)).or_insert(new);
        (interest.events, interest.data) = (events | POLLERR | POLLHUP, data);
        let ready = self.readiness(file);
        self.queue_interest(epoll, fd, file, ready);
        Ok(0)
    }

    /// Queues an interest, if it is in any of `events`.
    pub(super) fn queue_interest(&mut self, epoll: FileId, fd: i32, file: FileId, events: u32) {
        let Ok(Epoll { interests, queue }) = self.epoll(epoll) else { return };
        let Some(interest) = interests.get_mut(&(fd, file)) else { return };
        if interest.events & with_synonyms(events) != 0 {
            if !core::mem::replace(&mut interest.is_queued, true) {
                queue.push_back((fd, file));
            }
            self.notify(epoll, POLLIN);
        }
    }

    pub(super) fn forget_interest(&mut self, epoll: FileId, fd: i32, file: FileId) {
        if let Ok(Epoll { interests, queue }) = self.epoll(epoll)
            && interests.remove(&(fd, file)).is_some_and(|interest| interest.is_queued)
        {
            queue.retain(|&key| key != (fd, file));
        }
    }

    pub(super) fn close_epoll(&mut self, id: FileId, epoll: Epoll) {
        for (fd, file) in epoll.interests.into_keys() {
            self.files[file].waiters.retain(|waiter| *waiter != Waiter::Epoll(id, fd));
        }
    }

    /// Takes interests that are not ready off the front of the queue. Returns the first that is,
    /// and its events.
    fn first_ready(&mut self, epoll: FileId) -> Option<(Key, u32)> {
        loop {
            let key = *self.epoll(epoll).ok()?.queue.front()?;
            let ready = self.readiness(key.1);
            let Epoll { interests, queue } = self.epoll(epoll).ok()?;
            let interest = interests.get_mut(&key)?;
            if ready & interest.events != 0 {
                return Some((key, ready & interest.events));
            }
            interest.is_queued = false;
            queue.pop_front();
        }
    }

    pub(super) fn has_ready_interest(&mut self, epoll: FileId) -> bool {
        self.first_ready(epoll).is_some()
    }

    pub fn epoll_wait(
        &mut self,
        [fd, address, room, _, signals, _]: [usize; 6],
        timeout: Timeout,
    ) -> Result {
        require(room as i32 > 0, Errno::EINVAL)?;
        let epoll = self.files.find(fd as i32)?;
        self.epoll(epoll)?;
        self.block_signals_during_call(signals)?;
        let (mut count, mut first_requeued) = (0, None);
        while count < room as i32 as usize
            && let Some((key, events)) = self.first_ready(epoll)
            && first_requeued != Some(key)
        {
            let Kind::Epoll(Epoll { interests, queue }) = &mut self.files[epoll].kind else {
                break;
            };
            let Some(interest) = interests.get_mut(&key) else { break };
            let event = epoll_event { events, data: interest.data };
            self.memory.write(address.wrapping_add(count * size_of::<epoll_event>()), event)?;
            count += 1;
            queue.pop_front();
            // A level-triggered interest is looked at again by the next wait.
            interest.is_queued = interest.events & (EPOLLET | EPOLLONESHOT) == 0;
            if interest.is_queued {
                queue.push_back(key);
                first_requeued.get_or_insert(key);
            } else if interest.events & EPOLLONESHOT != 0 {
                interest.events = 0;
            }
        }
        if count > 0 || self.has_timed_out(timeout) {
            return Ok(count);
        }
        self.watch(epoll);
        Err(WAIT_UNLESS_SIGNALLED)
    }
}
