//! Futexes. There is one process, so a private futex and a shared one are the same.

use super::Threads;
use super::time::Timeout;
use crate::kernel::Kernel;
use crate::{Errno, Result, WAIT, require};
use linux_raw_sys::general::*;

#[derive(Clone, Copy)]
pub(super) struct FutexWait {
    address: usize,
    bitset: u32,
    is_woken: bool,
}

impl Threads {
    /// Wakes up to `count` threads that wait at `address`, and returns how many.
    pub(super) fn wake_futex(&mut self, address: usize, count: usize, bitset: u32) -> usize {
        let (mut woken, mut index) = (0, 0);
        while let Some(&id) = self.futex_queue.get(index).filter(|_| woken < count) {
            match &mut self.all[id].call.futex {
                Some(wait) if wait.address == address && wait.bitset & bitset != 0 => {
                    wait.is_woken = true;
                    self.futex_queue.remove(index);
                    self.wake(id);
                    woken += 1;
                }
                _ => index += 1,
            }
        }
        woken
    }

    /// Has up to `count` threads wait at `to` in place of `from`, and returns how many.
    fn requeue_futex(&mut self, from: usize, to: usize, count: usize) -> usize {
        let mut moved = 0;
        for &id in &self.futex_queue {
            if let Some(wait) = &mut self.all[id].call.futex
                && wait.address == from
                && moved < count
            {
                wait.address = to;
                moved += 1;
            }
        }
        moved
    }
}

impl Kernel {
    pub fn futex(
        &mut self,
        [address, operation, value, fourth, other, last]: [usize; 6],
    ) -> Result {
        let (operation, value, last) = (operation as u32, value as u32, last as u32);
        require(address.is_multiple_of(size_of::<u32>()), Errno::EINVAL)?;
        let count = (value as i32).max(1) as usize;
        let clock =
            if operation & FUTEX_CLOCK_REALTIME != 0 { CLOCK_REALTIME } else { CLOCK_MONOTONIC };
        match operation & FUTEX_CMD_MASK as u32 {
            FUTEX_WAIT => {
                let timeout = Timeout::After(self.read_timespec(fourth)?);
                self.futex_wait(address, value, FUTEX_BITSET_MATCH_ANY, timeout)
            }
            FUTEX_WAIT_BITSET | FUTEX_WAKE_BITSET if last == 0 => Err(Errno::EINVAL),
            FUTEX_WAIT_BITSET => {
                let timeout = Timeout::At(clock, self.read_timespec(fourth)?);
                self.futex_wait(address, value, last, timeout)
            }
            FUTEX_WAKE => Ok(self.threads.wake_futex(address, count, FUTEX_BITSET_MATCH_ANY)),
            FUTEX_WAKE_BITSET => Ok(self.threads.wake_futex(address, count, last)),
            FUTEX_CMP_REQUEUE if self.memory.read::<u32>(address)? != last => Err(Errno::EAGAIN),
            FUTEX_REQUEUE | FUTEX_CMP_REQUEUE => {
                let woken =
                    self.threads.wake_futex(address, value as usize, FUTEX_BITSET_MATCH_ANY);
                Ok(woken + self.threads.requeue_futex(address, other, fourth as u32 as usize))
            }
            _ => self.unsupported(format_args!("futex operation {}", operation & 0x7f)),
        }
    }

    fn futex_wait(&mut self, address: usize, value: u32, bitset: u32, timeout: Timeout) -> Result {
        match self.threads.current().call.futex {
            Some(FutexWait { is_woken: true, .. }) => return Ok(0),
            Some(_) => {}
            None => {
                require(self.memory.read::<u32>(address)? == value, Errno::EAGAIN)?;
                let wait = FutexWait { address, bitset, is_woken: false };
                self.threads.current().call.futex = Some(wait);
                self.threads.futex_queue.push(self.threads.current_id());
            }
        }
        if self.has_timed_out(timeout) {
            return Err(Errno::ETIMEDOUT);
        }
        let has_deadline = self.threads.current().call.deadline_ns.is_some();
        Err(if has_deadline { crate::WAIT_UNLESS_SIGNALLED } else { WAIT })
    }
}
