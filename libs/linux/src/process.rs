//! The process: its identity, what it is told of the machine, its limits, and its end.

use crate::files::{MAX_DESCRIPTORS, output};
use crate::host::abi::{self, Header, Trap};
use crate::host::clock::{self, SECOND};
use crate::kernel::Kernel;
use crate::loader::Prefix;
use crate::memory::STACK;
use crate::threads::time::{MICROSECONDS, to_time};
use crate::{Errno, Result, require};
use alloc::{format, vec::Vec};
use core::fmt;
use linux_raw_sys::general::*;
use linux_raw_sys::prctl::*;
use rand_chacha::rand_core::Rng;

pub const HOST_NAME: &str = "edgectl";
pub const KERNEL_RELEASE: &str = "6.1.0-edgectl";
/// The pid until the snapshot. It is not 1, which programs treat as special.
const FIRST_PID: u32 = 2;
/// Instances' pids, which are above any thread's id and within Linux's highest limit.
const INSTANCE_PIDS: core::ops::Range<u32> = 1 << 20..1 << 22;
pub const NO_FORK: &str = "the program tried to start another process, and there is no `fork` here. \
    Run it as one process: turn off its workers, its daemon mode and its reloader, and have a script \
    do no more than `exec` the server. gunicorn always forks, so use waitress or uvicorn. Each \
    client gets its own copy already.";
const UNLIMITED: u64 = u64::MAX;

pub struct Process {
    pub pid: u32,
    /// The main thread's id, which is the pid that the process had when it was executed.
    pub main_tid: u32,
    pub uid: u32,
    pub gid: u32,
    /// What was executed.
    pub path: Vec<u8>,
    /// Applied to the environment of whatever is executed.
    pub prefixes: Vec<Prefix>,
    /// These four are for `/proc`.
    pub command_line: Vec<u8>,
    pub environment: Vec<u8>,
    pub auxiliary_vector: Vec<u8>,
    pub initial_stack: usize,
    /// The soft and hard limits. Only the one on descriptors has an effect.
    limits: [[u64; 2]; RLIM_NLIMITS as usize],
}

impl Default for Process {
    fn default() -> Self {
        let mut limits = [[UNLIMITED; 2]; RLIM_NLIMITS as usize];
        limits[RLIMIT_NOFILE as usize] = [MAX_DESCRIPTORS as u64; 2];
        limits[RLIMIT_STACK as usize][0] = STACK.len() as u64;
        limits[RLIMIT_CORE as usize][0] = 0;
        Self {
            pid: FIRST_PID,
            main_tid: FIRST_PID,
            uid: 0,
            gid: 0,
            path: Vec::new(),
            prefixes: Vec::new(),
            command_line: Vec::new(),
            environment: Vec::new(),
            auxiliary_vector: Vec::new(),
            initial_stack: 0,
            limits,
        }
    }
}

impl Process {
    /// Whether a call's `pid` means this process. The program may remember the snapshot's.
    pub fn is(&self, pid: u32) -> bool {
        [0, self.pid, self.main_tid].contains(&pid)
    }

    pub fn name(&self) -> &[u8] {
        self.path.rsplit(|&byte| byte == b'/').next().unwrap_or_default()
    }

    pub fn descriptor_limit(&self) -> usize {
        self.limits[RLIMIT_NOFILE as usize][0] as usize
    }
}

/// Why the program has ended.
#[derive(Clone, Copy)]
pub enum Ending {
    Status(u8),
    Signal(u32),
    Fault(Trap),
}

struct SignalName(u32);

impl fmt::Display for SignalName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM";
        match NAMES.split(' ').nth(self.0 as usize - 1) {
            Some(name) => write!(f, "SIG{name}"),
            None => write!(f, "signal {}", self.0),
        }
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Status(status) => write!(f, "exited with status {status}"),
            Self::Signal(signal) => write!(f, "was killed by {}", SignalName(signal)),
            Self::Fault(Trap { signal, address, instruction, .. }) => {
                write!(f, "{} at {instruction:#x}", Self::Signal(signal as u32))?;
                if signal == SIGSEGV as usize {
                    write!(f, ", which accessed {address:#x}")?;
                }
                Ok(())
            }
        }
    }
}

impl Kernel {
    /// Gives the instance a pid of its own. OpenSSL and others notice a copy of themselves by it.
    pub fn renew_pid(&mut self) {
        self.process.pid =
            INSTANCE_PIDS.start + self.random.next_u32() % INSTANCE_PIDS.len() as u32;
    }

    /// Python's asyncio, up to 3.11, forgets its running loop when the pid changes. So that one
    /// module is told the snapshot's pid. A C library's `getpid` has its caller on top of the stack.
    pub fn getpid(&mut self) -> Result {
        let caller = self.memory.read(self.threads.current().registers.rsp).unwrap_or(0);
        let file = self.memory.areas.at(caller).and_then(|area| area.file.as_ref());
        let name = file.and_then(|file| file.path.rsplit(|&byte| byte == b'/').next());
        let is_asyncio = name.is_some_and(|name| name.starts_with(b"_asyncio."));
        Ok(if is_asyncio { self.process.main_tid } else { self.process.pid } as usize)
    }

    /// Ends the program, and with it the instance once its connections have closed. A signal counts
    /// as a crash, and so does a failure before any client has had an answer. After notice of the
    /// end, SIGTERM and a failure do not.
    pub fn exit(&mut self, ending: Ending) -> Result {
        let is_stopping = self.instance.is_stopping;
        if self.startup.is_some() && !is_stopping {
            self.fail_startup(format_args!("{ending} before it was ready for clients."));
        }
        self.output.flush();
        match ending {
            Ending::Status(0) => {}
            Ending::Signal(SIGTERM) if is_stopping => {}
            Ending::Status(_) if self.chain.has_answered || is_stopping => {
                output::log(format!("edgectl: the program {ending}").as_bytes());
            }
            _ => self.crash_once_saved(format!("edgectl: the program {ending}")),
        }
        self.startup = None;
        self.remove_all_threads();
        self.close_range(0, u32::MAX, 0)?;
        self.timers = Default::default();
        // `more` has the host wait until the streams have closed.
        self.send_once_saved(Header { more: 1, ..Header::new(abi::EVENT_EXIT, 0) }, &[]);
        Ok(0)
    }

    /// Takes the last of `ids` that is not -1 as the user's id, or with `is_group` as the group's.
    pub fn set_id(&mut self, ids: &[usize], is_group: bool) -> Result {
        let process = &mut self.process;
        if let Some(id) = ids.iter().map(|&id| id as u32).rfind(|&id| id != u32::MAX) {
            *(if is_group { &mut process.gid } else { &mut process.uid }) = id;
        }
        self.fs.owner = (process.uid, process.gid);
        Ok(0)
    }

    /// Writes `id` as the real, the effective and the saved one.
    pub fn write_ids(&self, addresses: [usize; 3], id: u32) -> Result {
        addresses.iter().try_fold(0, |_, &address| self.memory.write(address, id))
    }

    /// Root has every capability, and any other user has none.
    pub fn capget(&self, header: usize, data: usize) -> Result {
        let all = if self.process.uid == 0 { u32::MAX } else { 0 };
        // The effective, permitted and inheritable sets, in two halves.
        match self.memory.read(header)? {
            _LINUX_CAPABILITY_VERSION_1 => self.memory.write_optional(data, [all, all, 0]),
            _LINUX_CAPABILITY_VERSION_2 | _LINUX_CAPABILITY_VERSION_3 => {
                self.memory.write_optional(data, [[all, all, 0]; 2])
            }
            _ => {
                self.memory.write(header, _LINUX_CAPABILITY_VERSION_3)?;
                require(data == 0, Errno::EINVAL).map(|()| 0)
            }
        }
    }

    pub fn uname(&self, address: usize) -> Result {
        let fields = ["Linux", HOST_NAME, KERNEL_RELEASE, "#1", "x86_64", "(none)"].map(|text| {
            let mut field = [0_u8; 65];
            field[..text.len()].copy_from_slice(text.as_bytes());
            field
        });
        self.memory.write(address, fields)
    }

    pub fn sysinfo(&self, address: usize) -> Result {
        let (mut words, memory) = ([0; 14], self.memory.limit as u64);
        // The uptime, all the memory and the free memory, the processes, and the unit of memory.
        (words[0], words[4], words[5], words[10], words[13]) =
            (clock::now() / SECOND, memory, memory, 1, 1);
        self.memory.write(address, words)
    }

    pub fn getrusage(&self, address: usize) -> Result {
        let mut words = [[0; 2]; 9];
        words[0] = to_time(self.clock.busy(), MICROSECONDS);
        self.memory.write(address, words)
    }

    pub fn times(&self, address: usize) -> Result {
        const TICK: u64 = SECOND / 100;
        self.memory.write_optional(address, [self.clock.busy() / TICK, 0, 0, 0])?;
        Ok((clock::now() / TICK) as usize)
    }

    pub fn prlimit(&mut self, resource: u32, new: usize, old: usize) -> Result {
        let limit = self.process.limits.get_mut(resource as usize).ok_or(Errno::EINVAL)?;
        let previous = *limit;
        if let Some([soft, hard]) = self.memory.read_optional::<[u64; 2]>(new)? {
            require(soft <= hard, Errno::EINVAL)?;
            require(hard <= previous[1], Errno::EPERM)?;
            *limit = [soft, hard];
        }
        self.memory.write_optional(old, previous)
    }

    /// There is one processor.
    pub fn sched_getaffinity(&self, room: usize, address: usize) -> Result {
        require(room > 0 && room.is_multiple_of(size_of::<u64>()), Errno::EINVAL)?;
        self.memory.write(address, 1_u64).map(|_| size_of::<u64>())
    }

    pub fn prctl(&mut self, option: u32, argument: usize) -> Result {
        let name = &mut self.threads.current().name;
        match option {
            PR_SET_NAME => {
                let new = self.memory.string(argument)?;
                let len = new.len().min(name.len() - 1);
                name.fill(0);
                name[..len].copy_from_slice(&new[..len]);
                Ok(0)
            }
            PR_GET_NAME => self.memory.write(argument, *name),
            PR_GET_DUMPABLE => Ok(1),
            PR_SET_DUMPABLE | PR_SET_PDEATHSIG | PR_SET_NO_NEW_PRIVS | PR_SET_KEEPCAPS => Ok(0),
            PR_SET_THP_DISABLE | PR_SET_TIMERSLACK => Ok(0),
            _ => Err(Errno::EINVAL),
        }
    }

    pub fn getrandom(&mut self, address: usize, len: usize) -> Result {
        self.random.fill_bytes(self.memory.bytes_mut(address, len)?);
        Ok(len)
    }
}
