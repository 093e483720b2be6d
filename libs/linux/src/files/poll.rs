//! `poll` and `select`.

use crate::kernel::Kernel;
use crate::threads::time::{self, Timeout};
use crate::{Errno, Result, WAIT_UNLESS_SIGNALLED, require};
use alloc::vec::Vec;
use linux_raw_sys::general::*;

/// The events that put a descriptor in each of `select`'s three sets.
const SELECT_EVENTS: [u32; 3] = [POLLIN | POLLHUP | POLLERR, POLLOUT | POLLERR, POLLPRI];

impl Kernel {
    pub fn poll_files(&mut self, address: usize, count: usize, timeout: Timeout) -> Result {
        require(count <= self.process.descriptor_limit(), Errno::EINVAL)?;
        let entries = (0..count).map(|index| address.wrapping_add(index * size_of::<pollfd>()));
        let mut ready = 0;
        for address in entries.clone() {
            let entry: pollfd = self.memory.read(address)?;
            let events = match self.files.find(entry.fd) {
                _ if entry.fd < 0 => 0,
                Ok(file) => self.readiness(file) & (entry.events as u32 | POLLHUP | POLLERR),
                Err(_) => POLLNVAL,
            };
            self.memory.write(address, pollfd { revents: events as i16, ..entry })?;
            ready += usize::from(events != 0);
        }
        if ready > 0 || self.has_timed_out(timeout) {
            return Ok(ready);
        }
        for address in entries {
            if let Ok(file) = self.files.find(self.memory.read(address)?) {
                self.watch(file);
            }
        }
        Err(WAIT_UNLESS_SIGNALLED)
    }

    pub fn ppoll(
        &mut self,
        address: usize,
        count: usize,
        timeout: usize,
        signals: usize,
    ) -> Result {
        let timeout = Timeout::After(self.read_timespec(timeout)?);
        self.block_signals_during_call(signals)?;
        self.poll_files(address, count, timeout)
    }

    /// `unit` is that of the timeout's fraction of a second.
    pub fn select(&mut self, count: i32, sets: [usize; 3], timeout: usize, unit: u64) -> Result {
        // As on Linux, the sets are read only as far as the table of descriptors goes.
        let table_size = self.files.descriptors.len().next_multiple_of(64);
        let count = usize::try_from(count).map_err(|_| Errno::EINVAL)?.min(table_size);
        let time_allowed = self.memory.read_optional(timeout)?;
        let time_allowed = time_allowed.map(|it| time::from_time(it, unit)).transpose()?;
        let len = count.div_ceil(64) * size_of::<u64>();
        let [read, write, except] =
            sets.map(|set| self.memory.bytes_mut(set, if set == 0 { 0 } else { len }));
        let mut sets = [read?, write?, except?];

        let (mut watched, mut ready) = (Vec::new(), Vec::new());
        for (index, set) in sets.iter().enumerate() {
            let is_in_set =
                |&fd: &usize| set.get(fd / 8).is_some_and(|byte| byte >> (fd % 8) & 1 == 1);
            for fd in (0..count).filter(is_in_set) {
                let file = self.files.find(fd as i32)?;
                watched.push(file);
                if self.readiness(file) & SELECT_EVENTS[index] != 0 {
                    ready.push((index, fd));
                }
            }
        }
        let waits = !self.has_timed_out(Timeout::After(time_allowed)) && ready.is_empty();
        if let Some(left) = self.time_left() {
            // As on Linux, the timeout is left with the time that remains.
            let _ = self.memory.write(timeout, time::to_time(left, unit));
        }
        if waits {
            watched.into_iter().for_each(|file| self.watch(file));
            return Err(WAIT_UNLESS_SIGNALLED);
        }
        sets.iter_mut().for_each(|set| set.fill(0));
        for &(index, fd) in &ready {
            sets[index][fd / 8] |= 1 << (fd % 8);
        }
        Ok(ready.len())
    }

    pub fn pselect(
        &mut self,
        [count, read, write, except, timeout, signals]: [usize; 6],
    ) -> Result {
        // The last argument points to the address of the set of signals.
        self.block_signals_during_call(self.memory.read_optional(signals)?.unwrap_or(0))?;
        self.select(count as i32, [read, write, except], timeout, time::NANOSECONDS)
    }
}
