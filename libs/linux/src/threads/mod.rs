//! The program's threads. They take turns on the sandbox's one processor, in the order in which they
//! became ready.

mod calls;
mod futex;
mod signal_calls;
mod signal_frames;
pub mod signals;
pub mod time;
pub mod timers;

use crate::files::FileId;
use crate::host::cpu::{self, Registers, VectorRegisters};
use alloc::{boxed::Box, collections::VecDeque, vec::Vec};
use futex::FutexWait;
use signals::{SignalSet, ThreadSignals};
use slab::Slab;

/// A thread's place in `Threads`, which a later thread may get.
pub type ThreadId = usize;

/// A system call that has begun and not returned.
#[derive(Default)]
pub struct Call {
    pub is_active: bool,
    /// When the call stops waiting, once it has worked that out.
    pub deadline_ns: Option<u64>,
    /// How many bytes it has moved.
    pub progress: usize,
    /// The file that it waits for, which stays open even if its descriptor is closed.
    pub file: Option<FileId>,
    futex: Option<FutexWait>,
    /// The signals that it waits for, although they are blocked.
    awaited_signals: SignalSet,
}

pub struct Thread {
    pub tid: u32,
    pub registers: Registers,
    pub call: Call,
    is_waiting: bool,
    /// The FS and GS base addresses, while the thread is not running.
    thread_pointers: [usize; 2],
    /// The word to zero and wake when the thread ends, or 0.
    clear_tid_address: usize,
    signals: ThreadSignals,
    pub name: [u8; 16],
    /// Out of date while `Threads::live_vectors` has a value for this thread.
    vectors: VectorRegisters,
}

impl Thread {
    fn new(tid: u32, registers: Registers) -> Box<Self> {
        Box::new(Self {
            tid,
            registers,
            call: Call::default(),
            is_waiting: false,
            thread_pointers: [0; 2],
            clear_tid_address: 0,
            signals: ThreadSignals::default(),
            name: [0; 16],
            vectors: VectorRegisters::INITIAL,
        })
    }
}

#[derive(Default)]
pub struct Threads {
    all: Slab<Box<Thread>>,
    running: Option<ThreadId>,
    ready: VecDeque<ThreadId>,
    /// Where the entry into the layer left the running thread's vector registers. They are copied
    /// from there only if another thread runs.
    live_vectors: Option<usize>,
    /// The threads that wait on a futex, oldest first.
    futex_queue: Vec<ThreadId>,
    last_tid: u32,
}

impl Threads {
    pub fn count(&self) -> usize {
        self.all.len()
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    pub fn any_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub fn current_id(&self) -> ThreadId {
        self.running.expect("a thread is running")
    }

    pub fn current(&mut self) -> &mut Thread {
        let id = self.current_id();
        &mut self.all[id]
    }

    pub fn tids(&self) -> impl Iterator<Item = u32> {
        self.all.iter().map(|(_, thread)| thread.tid)
    }

    fn with_tid(&self, tid: u32) -> Option<ThreadId> {
        self.all.iter().find(|(_, thread)| thread.tid == tid).map(|(id, _)| id)
    }

    /// Records the running thread's registers, as it enters the layer.
    pub fn enter(&mut self, registers: &Registers, vectors: usize) {
        self.current().registers = *registers;
        self.live_vectors = Some(vectors);
    }

    /// The registers with which the running thread goes back to the program.
    pub fn leave(&mut self) -> (Registers, usize) {
        let live_vectors = self.live_vectors.take();
        let thread = self.current();
        (thread.registers, live_vectors.unwrap_or((&raw const thread.vectors).addr()))
    }

    /// Brings all of the running thread's state into its `Thread`.
    fn save(&mut self) -> &mut Thread {
        let live_vectors = self.live_vectors.take();
        let thread = self.current();
        if let Some(address) = live_vectors {
            // SAFETY: the entry's frame is still on the stack.
            unsafe { thread.vectors.load(address) };
        }
        thread.thread_pointers = cpu::thread_pointers();
        thread
    }

    /// Makes the next ready thread the running one. Returns false if none is ready.
    pub fn run_next(&mut self) -> bool {
        self.running = self.ready.pop_front();
        if let Some(id) = self.running {
            cpu::set_thread_pointers(self.all[id].thread_pointers);
        }
        self.is_running()
    }

    /// Puts the running thread behind the ready ones.
    pub fn rotate(&mut self) {
        self.save();
        self.ready.extend(self.running.take());
    }

    /// Stops the running thread until `wake`.
    pub fn block(&mut self) {
        self.save().is_waiting = true;
        self.running = None;
    }

    /// Has a waiting thread make its call again. That does no harm if it has no cause to.
    pub fn wake(&mut self, id: ThreadId) {
        if let Some(thread) = self.all.get_mut(id).filter(|thread| thread.is_waiting) {
            thread.is_waiting = false;
            self.ready.push_back(id);
        }
    }

    /// The waiting threads that have a deadline, with that.
    fn deadlines(&self) -> impl Iterator<Item = (ThreadId, u64)> {
        let waiting = self.all.iter().filter(|(_, thread)| thread.is_waiting);
        waiting.filter_map(|(id, thread)| Some((id, thread.call.deadline_ns?)))
    }
}
