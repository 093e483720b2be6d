//! The layer's state, and the loop that runs the program's threads until all of them wait.

use crate::files::Files;
use crate::files::output::Output;
use crate::fs::FileSystem;
use crate::host::abi::{self, Header, Trap};
use crate::host::clock::{self, Clock, MILLISECOND};
use crate::host::cpu::{self, Registers};
use crate::host::{self, rings};
use crate::instance::Instance;
use crate::memory::Memory;
use crate::net::Network;
use crate::net::chain::Chain;
use crate::process::Process;
use crate::startup::{Settings, Startup};
use crate::storage::Storage;
use crate::threads::Threads;
use crate::threads::signals::Signals;
use crate::threads::timers::Timers;
use alloc::boxed::Box;
use linux_raw_sys::general::SIGCONT;
use rand_chacha::ChaCha20Rng;
use rand_chacha::rand_core::SeedableRng;

/// After this long, a thread that makes a system call lets the others and the inbox have a turn.
const SLICE: u64 = MILLISECOND;
/// How long a handler of SIGCONT may keep an instance's first connection waiting.
const START_HANDLER_TIME: u64 = 100 * MILLISECOND;
const NEVER: u64 = u64::MAX;

pub struct Kernel {
    pub threads: Threads,
    pub signals: Signals,
    pub timers: Timers,
    pub memory: Memory,
    pub fs: FileSystem,
    pub storage: Storage,
    pub files: Files,
    pub network: Network,
    pub chain: Chain,
    pub output: Output,
    pub process: Process,
    pub instance: Instance,
    pub clock: Clock,
    pub random: ChaCha20Rng,
    /// `None` once the program is ready for clients.
    pub startup: Option<Box<Startup>>,
    /// The host's time at which it will send `EVENT_TIMER`.
    host_timer_ns: u64,
    /// While a thread can run, the inbox and the timers wait until this time.
    next_poll_ns: u64,
    /// While a thread can run, the inbox also waits until this time.
    hold_inbox_ns: u64,
}

/// Why the program has entered the layer.
pub enum Event {
    SystemCall,
    Trap(Trap),
}

static mut KERNEL: *mut Kernel = core::ptr::null_mut();

fn kernel() -> Option<&'static mut Kernel> {
    // SAFETY: each entry calls this once, and no entry returns to an earlier one.
    unsafe { KERNEL.as_mut() }
}

pub fn enter_from_host() -> ! {
    let kernel = kernel().unwrap_or_else(boot);
    kernel.clock.enter();
    kernel.storage.enter();
    kernel.poll();
    kernel.run()
}

/// `vectors` is the address of the XSAVE area with the rest of the thread's registers.
pub fn enter_from_program(event: Event, registers: &Registers, vectors: usize) -> ! {
    let Some(kernel) = kernel() else { host::crash(format_args!("no program is running")) };
    kernel.threads.enter(registers, vectors);
    match event {
        Event::SystemCall => {
            if !kernel.instance.has_started {
                kernel.memory.note_call_site(registers.rip);
            }
            kernel.threads.current().call.is_active = true;
        }
        Event::Trap(Trap { signal: 0, .. }) => kernel.next_poll_ns = 0,
        Event::Trap(trap) => kernel.signal_fault(trap),
    }
    kernel.run()
}

/// Makes the kernel from the host's first two messages, and loads the program.
fn boot() -> &'static mut Kernel {
    let take_message = || {
        let (header, body) = rings::peek().expect("the host sends a seed, and then the settings");
        rings::release(header);
        body
    };
    let mut random = ChaCha20Rng::from_seed(bytemuck::pod_read_unaligned(take_message()));
    let (init, settings) = take_message().split_at(abi::INIT_SIZE);
    let init: abi::Init = bytemuck::pod_read_unaligned(init);
    // The heap works from here on.
    let memory = Memory::new(init.heap_size as usize, &mut random);
    let settings = Settings::parse(settings);
    let kernel = Box::leak(Box::new(Kernel {
        threads: Threads::default(),
        signals: Signals::default(),
        timers: Timers::default(),
        memory,
        fs: FileSystem::of_image(),
        storage: Storage::default(),
        files: Files::default(),
        network: Network::default(),
        chain: Chain::default(),
        output: Output::default(),
        process: Process::default(),
        instance: Instance::default(),
        clock: Clock::default(),
        random,
        startup: None,
        host_timer_ns: NEVER,
        next_poll_ns: 0,
        hold_inbox_ns: 0,
    }));
    // SAFETY: nothing else refers to the variable.
    unsafe { KERNEL = kernel };
    kernel.clock.enter();
    kernel.start_program(settings, u64::from(init.skip) * MILLISECOND);
    kernel
}

impl Kernel {
    /// Runs threads, and yields once all of them wait.
    pub fn run(&mut self) -> ! {
        loop {
            if self.is_paused() {
                self.sleep();
            } else if self.threads.is_running() || self.threads.run_next() {
                self.run_current();
            } else {
                self.hold_inbox_ns = 0;
                self.receive();
                if self.threads.any_ready() || self.advance_startup() {
                    continue;
                }
                self.advance_storage(true);
                if !self.threads.any_ready() {
                    self.ask_for_notice();
                    self.sleep();
                }
            }
        }
    }

    /// Returns to the current thread, unless it has to wait, has ended, or has had its slice.
    fn run_current(&mut self) {
        self.continue_call();
        if self.threads.is_running() && clock::now() >= self.next_poll_ns {
            self.poll();
            if self.threads.is_running() && self.threads.any_ready() {
                self.threads.rotate();
            }
        }
        if self.threads.is_running() {
            self.deliver_signals();
        }
        if self.threads.is_running() {
            let (registers, vectors) = self.threads.leave();
            cpu::resume(registers, vectors);
        }
    }

    /// Ends the current thread's slice.
    pub fn sched_yield(&mut self) -> crate::Result {
        self.next_poll_ns = 0;
        Ok(0)
    }

    /// Exchanges messages with the host, and fires the timers that are due.
    fn poll(&mut self) {
        self.keep_cpu_limit_off();
        rings::publish();
        self.retry_output();
        if clock::now() >= self.hold_inbox_ns {
            self.receive();
        }
        let now = clock::now();
        self.fire_timers(now);
        self.check_start_timeout(now);
        self.advance_storage(false);
        self.next_poll_ns = now + SLICE;
    }

    /// Handles the messages in the inbox.
    fn receive(&mut self) {
        while let Some((header, body)) = rings::peek() {
            match header.event {
                abi::EVENT_START => self.start_instance(bytemuck::pod_read_unaligned(body)),
                abi::EVENT_TIMER => self.host_timer_ns = NEVER,
                abi::EVENT_KEY => {
                    (self.instance.key_kind, self.instance.key) = (header.kind, body.into());
                }
                abi::EVENT_IDLE => self.take_notice(),
                abi::EVENT_CALL => self.receive_from_store(header, body),
                _ if self.keep_until_listening(header, body) => {}
                _ => self.receive_from_chain(header, body),
            }
            rings::release(header);
            if self.hold_inbox_ns != 0 && header.event == abi::EVENT_START {
                return;
            }
        }
    }

    /// Makes this copy of the snapshot differ from every other.
    fn start_instance(&mut self, seed: [u8; abi::SEED_SIZE]) {
        self.random = ChaCha20Rng::from_seed(seed);
        self.clock.start_instance();
        self.renew_pid();
        self.memory.wipe_on_start();
        self.instance.has_started = true;
        self.resume_startup();
        if self.signals.has_handler(SIGCONT) {
            self.signal_process(SIGCONT);
            self.hold_inbox_ns = clock::now() + START_HANDLER_TIME;
        }
    }

    /// Asks the host for a timer if one is needed, and yields.
    fn sleep(&mut self) -> ! {
        let due_ns = match &self.startup {
            Some(_) if self.is_paused() => None,
            Some(startup) => Some(self.next_timer().unwrap_or(NEVER).min(startup.wake_ns())),
            None if self.chain.has_clients() || self.instance.is_stopping => self.next_timer(),
            None => None,
        };
        let due_ns = due_ns.into_iter().chain(self.storage_wake_ns()).min();
        // A time of 0 asks for another entry, once the host has emptied the outbox.
        let host_timer_ns = match due_ns {
            _ if self.chain.awaits_outbox() => 0,
            Some(0) => 0,
            Some(due_ns) => self.clock.host_time(due_ns),
            None => NEVER,
        };
        self.set_host_timer(host_timer_ns);
        self.clock.leave();
        rings::publish();
        host::yield_now()
    }

    pub fn set_host_timer(&mut self, host_timer_ns: u64) {
        if host_timer_ns != self.host_timer_ns
            && rings::put_urgent(Header::new(abi::EVENT_TIMER, 0), &host_timer_ns.to_le_bytes())
        {
            self.host_timer_ns = host_timer_ns;
        }
    }
}
