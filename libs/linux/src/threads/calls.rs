//! Starting and ending threads, and a system call's life across its waits.

use super::{Call, Thread, ThreadId};
use crate::host::abi;
use crate::host::cpu::{self, Registers};
use crate::kernel::Kernel;
use crate::process::Ending;
use crate::{Errno, Result, WAIT, WAIT_FOR_STORE, WAIT_UNLESS_SIGNALLED, require};
use alloc::vec::Vec;
use linux_raw_sys::general::*;

const MAX_THREADS: usize = 4096;
const SYSCALL_INSTRUCTION_LEN: usize = 2;

impl Kernel {
    /// Makes the running thread's system call, if it is in one. The thread may then wait, or end.
    pub fn continue_call(&mut self) {
        let id = self.threads.current_id();
        let thread = self.threads.current();
        if !thread.call.is_active {
            return;
        }
        let Registers { rax, rdi, rsi, rdx, r10, r8, r9, .. } = thread.registers;
        let result = self.system_call(rax, [rdi, rsi, rdx, r10, r8, r9]);
        if self.threads.running != Some(id) {
            return;
        }
        if result == Err(WAIT_FOR_STORE) {
            return self.wait_for_store();
        }
        if !matches!(result, Err(WAIT | WAIT_UNLESS_SIGNALLED)) {
            self.threads.current().signals.restore_blocked();
        }
        let value = match result {
            Ok(value) => value,
            Err(wait @ (WAIT | WAIT_UNLESS_SIGNALLED)) => {
                let Some(is_restarted) = self.next_signal_restarts() else {
                    return self.threads.block();
                };
                let thread = self.threads.current();
                if thread.call.progress > 0 {
                    thread.call.progress
                } else if is_restarted && wait == WAIT {
                    thread.registers.rip -= SYSCALL_INSTRUCTION_LEN;
                    rax
                } else {
                    -Errno::EINTR.into_raw() as usize
                }
            }
            Err(error) => -error.into_raw() as usize,
        };
        self.threads.current().registers.rax = value;
        self.end_call(id);
    }

    fn end_call(&mut self, id: ThreadId) {
        let Call { file, futex, .. } = core::mem::take(&mut self.threads.all[id].call);
        if futex.is_some() {
            self.threads.futex_queue.retain(|&waiting| waiting != id);
        }
        if let Some(file) = file {
            self.release(file);
        }
    }

    pub fn clone(&mut self, [flags, stack, parent_tid, child_tid, tls, _]: [usize; 6]) -> Result {
        const THREAD: u32 = CLONE_VM | CLONE_SIGHAND | CLONE_THREAD;
        let flags = flags as u32;
        if flags & THREAD != THREAD {
            return self.fork();
        }
        require(self.threads.count() < MAX_THREADS, Errno::EAGAIN)?;
        require(flags & CLONE_SETTLS == 0 || tls < abi::FILES, Errno::EPERM)?;
        let tid = self.threads.last_tid + 1;
        for (flag, address) in [(CLONE_PARENT_SETTID, parent_tid), (CLONE_CHILD_SETTID, child_tid)]
        {
            if flags & flag != 0 {
                self.memory.write(address, tid)?;
            }
        }
        self.threads.last_tid = tid;

        let parent = self.threads.save();
        let rsp = if stack == 0 { parent.registers.rsp } else { stack };
        let mut child = Thread::new(tid, Registers { rax: 0, rsp, ..parent.registers });
        child.vectors = parent.vectors;
        child.name = parent.name;
        child.signals.blocked = parent.signals.blocked;
        child.thread_pointers = parent.thread_pointers;
        if flags & CLONE_SETTLS != 0 {
            child.thread_pointers[0] = tls;
        }
        if flags & CLONE_CHILD_CLEARTID != 0 {
            child.clear_tid_address = child_tid;
        }
        let id = self.threads.all.insert(child);
        self.threads.ready.push_back(id);
        Ok(tid as usize)
    }

    pub fn fork(&mut self) -> Result {
        self.log_once(crate::process::NO_FORK);
        Err(Errno::ENOSYS)
    }

    pub fn exit_thread(&mut self, status: u8) -> Result {
        if self.threads.count() == 1 {
            return self.exit(Ending::Status(status));
        }
        let address = self.threads.current().clear_tid_address;
        if self.memory.write(address, 0_u32).is_ok() {
            self.threads.wake_futex(address, 1, FUTEX_BITSET_MATCH_ANY);
        }
        self.remove_thread(self.threads.current_id());
        Ok(0)
    }

    fn remove_thread(&mut self, id: ThreadId) {
        self.end_call(id);
        let threads = &mut self.threads;
        threads.all.remove(id);
        threads.ready.retain(|&ready| ready != id);
        if threads.running == Some(id) {
            (threads.running, threads.live_vectors) = (None, None);
        }
    }

    pub fn remove_all_threads(&mut self) {
        let ids: Vec<ThreadId> = self.threads.all.iter().map(|(id, _)| id).collect();
        for id in ids {
            self.remove_thread(id);
        }
    }

    /// Replaces all threads by a main thread that is ready to run from `entry`.
    pub fn start_main_thread(&mut self, entry: usize, stack: usize, name: &[u8]) {
        let registers = Registers { rip: entry, rsp: stack, ..Registers::default() };
        let mut main = Thread::new(self.process.pid, registers);
        if self.threads.is_running() {
            let old = &mut self.threads.current().signals;
            (main.signals.blocked, main.signals.pending) =
                (old.blocked, core::mem::take(&mut old.pending));
        }
        let len = name.len().min(main.name.len() - 1);
        main.name[..len].copy_from_slice(&name[..len]);
        self.remove_all_threads();
        self.threads.last_tid = self.threads.last_tid.max(main.tid);
        let id = self.threads.all.insert(main);
        self.threads.ready.push_back(id);
    }

    pub fn set_tid_address(&mut self, address: usize) -> Result {
        let thread = self.threads.current();
        thread.clear_tid_address = address;
        Ok(thread.tid as usize)
    }

    pub fn arch_prctl(&mut self, operation: u32, address: usize) -> Result {
        const SET_GS: u32 = 0x1001;
        const SET_FS: u32 = 0x1002;
        const GET_FS: u32 = 0x1003;
        const GET_GS: u32 = 0x1004;
        let [fs, gs] = cpu::thread_pointers();
        match operation {
            SET_FS | SET_GS if address >= abi::FILES => return Err(Errno::EPERM),
            SET_FS => cpu::set_thread_pointers([address, gs]),
            SET_GS => cpu::set_thread_pointers([fs, address]),
            GET_FS => return self.memory.write(address, fs),
            GET_GS => return self.memory.write(address, gs),
            _ => return Err(Errno::EINVAL),
        }
        Ok(0)
    }
}
