//! The parts of `/dev`, `/proc` and `/sys` that runtimes read. They describe a machine with one
//! processor and the chain's `memory`, and nothing of the host.

use super::{Body, FileSystem, Ino, ROOT};
use crate::files::Kind;
use crate::host::clock::{self, SECOND};
use crate::kernel::Kernel;
use crate::memory::{STACK, areas::Sharing};
use crate::process::{HOST_NAME, KERNEL_RELEASE};
use alloc::{format, string::String, string::ToString, vec::Vec};
use core::fmt::Write;
use linux_raw_sys::general::*;
use rand_chacha::rand_core::Rng;

#[derive(Clone, Copy, PartialEq)]
pub enum Device {
    Null,
    Zero,
    Full,
    Random,
    /// Standard output, which is 0, or standard error.
    Output(usize),
}

impl Device {
    /// The major and minor numbers that Linux has for it.
    pub fn numbers(self) -> (u32, u32) {
        match self {
            Self::Null => (1, 3),
            Self::Zero => (1, 5),
            Self::Full => (1, 7),
            Self::Random => (1, 9),
            Self::Output(stream) => (136, stream as u32), // pseudo-terminals
        }
    }
}

const DEVICES: [(&str, Device); 7] = [
    ("/dev/null", Device::Null),
    ("/dev/zero", Device::Zero),
    ("/dev/full", Device::Full),
    ("/dev/random", Device::Random),
    ("/dev/urandom", Device::Random),
    ("/dev/stdout", Device::Output(0)),
    ("/dev/stderr", Device::Output(1)),
];

const LINKS: [(&str, &str); 6] = [
    ("/dev/stdin", "null"),
    ("/dev/fd", "/proc/self/fd"),
    ("/proc/thread-self", "self"),
    ("/proc/mounts", "self/mounts"),
    ("/proc/self/root", "/"),
    ("/proc/self/cwd", "."),
];

const TEXTS: [(&str, &str); 17] = [
    ("/proc/cpuinfo", "processor\t: 0\nphysical id\t: 0\ncore id\t\t: 0\ncpu cores\t: 1\n\n"),
    ("/proc/loadavg", "0.00 0.00 0.00 1/1 1\n"),
    ("/proc/net/if_inet6", "00000000000000000000000000000001 01 80 10 80 lo\n"),
    ("/proc/version", "Linux version 6.1.0\n"),
    ("/proc/self/comm", "program\n"),
    ("/proc/stat", "cpu  0 0 0 0 0 0 0 0 0 0\ncpu0 0 0 0 0 0 0 0 0 0 0\nbtime 0\n"),
    ("/proc/self/cgroup", "0::/\n"),
    ("/proc/self/mounts", "tmpfs / tmpfs rw 0 0\n"),
    ("/proc/self/mountinfo", "1 1 0:1 / / rw - tmpfs tmpfs rw\n"),
    ("/proc/sys/kernel/hostname", HOST_NAME),
    ("/proc/sys/kernel/osrelease", KERNEL_RELEASE),
    ("/proc/sys/net/core/somaxconn", "4096\n"),
    ("/proc/sys/vm/overcommit_memory", "1\n"),
    ("/sys/devices/system/cpu/online", "0\n"),
    ("/sys/devices/system/cpu/possible", "0\n"),
    ("/sys/devices/system/cpu/present", "0\n"),
    ("/sys/kernel/mm/transparent_hugepage/enabled", "always madvise [never]\n"),
];

type Generator = fn(&Kernel) -> Vec<u8>;

const GENERATED: [(&str, Generator); 9] = [
    ("/proc/meminfo", meminfo),
    ("/proc/uptime", |_| format!("{}.00 0.00\n", clock::now() / SECOND).into()),
    ("/proc/self/cmdline", |kernel| kernel.process.command_line.clone()),
    ("/proc/self/environ", |kernel| kernel.process.environment.clone()),
    ("/proc/self/auxv", |kernel| kernel.process.auxiliary_vector.clone()),
    ("/proc/self/maps", maps),
    ("/proc/self/stat", stat),
    ("/proc/self/statm", |kernel| format!("{0} {0} 0 0 0 0 0\n", used_kib(kernel) / 4).into()),
    ("/proc/self/status", status),
];

/// Only the host knows which pages have been touched, so this counts the files that are mapped.
fn used_kib(kernel: &Kernel) -> usize {
    let mapped = kernel.memory.areas.all().iter().filter(|area| area.file.is_some());
    mapped.map(|area| area.range.len() >> 10).sum()
}

fn meminfo(kernel: &Kernel) -> Vec<u8> {
    let total = kernel.memory.limit >> 10;
    let free = total.saturating_sub(used_kib(kernel));
    let sizes = format!("MemTotal: {total} kB\nMemFree: {free} kB\nMemAvailable: {free} kB\n");
    (sizes + "Buffers: 0 kB\nCached: 0 kB\nSwapTotal: 0 kB\nSwapFree: 0 kB\n").into()
}

fn maps(kernel: &Kernel) -> Vec<u8> {
    let mut text = String::new();
    for area in kernel.memory.areas.all() {
        let [read, write, execute] = [(PROT_READ, 'r'), (PROT_WRITE, 'w'), (PROT_EXEC, 'x')]
            .map(|(right, letter)| if area.rights & right != 0 { letter } else { '-' });
        let (start, end) = (area.range.start, area.range.end);
        let _ = write!(text, "{start:08x}-{end:08x} {read}{write}{execute}");
        let _ = match &area.file {
            Some(file) => {
                let (offset, number) = (start.wrapping_sub(file.origin), file.ino + 2);
                let sharing = if file.sharing == Sharing::Private { 'p' } else { 's' };
                let path = String::from_utf8_lossy(&file.path);
                writeln!(text, "{sharing} {offset:08x} 00:01 {number} {path}")
            }
            None if end == STACK.end => writeln!(text, "p 00000000 00:00 0 [stack]"),
            None => writeln!(text, "p 00000000 00:00 0 "),
        };
    }
    text.into()
}

fn stat(kernel: &Kernel) -> Vec<u8> {
    const FIELDS: usize = 52;
    const TICK: u64 = SECOND / 100;
    let (pid, name) = (kernel.process.pid, String::from_utf8_lossy(kernel.process.name()));
    let mut text = format!("{pid} ({name}) R");
    for field in 4..=FIELDS {
        // The fields are numbered as in proc(5).
        let value = match field {
            5 | 6 => pid as usize,
            14 => (kernel.clock.busy() / TICK) as usize,
            20 => kernel.threads.count(),
            23 => used_kib(kernel) << 10,
            24 => used_kib(kernel) / 4,
            28 => kernel.process.initial_stack,
            _ => 0,
        };
        let _ = write!(text, " {value}");
    }
    (text + "\n").into()
}

fn status(kernel: &Kernel) -> Vec<u8> {
    let (process, name) = (&kernel.process, String::from_utf8_lossy(kernel.process.name()));
    let (pid, uid, gid, used) = (process.pid, process.uid, process.gid, used_kib(kernel));
    let text = format!(
        "Name:\t{name}\nState:\tR (running)\nTgid:\t{pid}\nPid:\t{pid}\nPPid:\t0\nTracerPid:\t0\n\
         Uid:\t{uid}\t{uid}\t{uid}\t{uid}\nGid:\t{gid}\t{gid}\t{gid}\t{gid}\n\
         VmSize:\t{used} kB\nVmRSS:\t{used} kB\nThreads:\t{}\n",
        kernel.threads.count()
    );
    text.into()
}

impl FileSystem {
    /// The folder at an absolute path without links, which replaces whatever else is on the way.
    fn folder_at(&mut self, path: &str) -> Ino {
        path.split('/').filter(|name| !name.is_empty()).fold(ROOT, |folder, name| {
            let existing = self.child(folder, name.as_bytes());
            existing.filter(|&ino| self.attributes(ino).is(S_IFDIR)).unwrap_or_else(|| {
                self.add(folder, name.as_bytes(), S_IFDIR | 0o755, Body::folder(folder))
            })
        })
    }

    fn put(&mut self, path: &str, mode: u32, body: Body) {
        let (folder, name) = path.rsplit_once('/').unwrap_or_default();
        let (folder, ino) = (self.folder_at(folder), self.create(ROOT, mode, body));
        if let Some(old) = self.set_entry(folder, name.as_bytes(), Some(ino)) {
            self.changed.remove(&old);
        }
    }

    pub fn put_link(&mut self, path: &str, target: Vec<u8>) {
        self.put(path, S_IFLNK | 0o777, Body::Bytes(target.into()));
    }

    /// Removes all that is in a folder of the layer's own.
    fn empty(&mut self, path: &str) {
        let folder = self.folder_at(path);
        if let Body::Folder { entries, .. } = &mut self.edit(folder).body {
            for ino in core::mem::take(entries).into_values().flatten() {
                self.changed.remove(&ino);
            }
        }
    }

    pub fn add_special_files(&mut self) {
        for path in ["/dev", "/proc", "/sys"] {
            self.put(path, S_IFDIR | 0o755, Body::folder(ROOT));
        }
        for path in ["/tmp", "/dev/shm", "/var/tmp", "/run", "/var/run"] {
            if self.resolve(ROOT, path.as_bytes(), true).and_then(|it| it.place()).is_err() {
                self.put(path, S_IFDIR | 0o1777, Body::folder(ROOT));
            }
        }
        for (path, device) in DEVICES {
            self.put(path, S_IFCHR | 0o666, Body::Device(device));
        }
        for (path, target) in LINKS {
            self.put_link(path, target.into());
        }
        for (path, text) in TEXTS {
            self.put(path, S_IFREG | 0o444, Body::Bytes(text.as_bytes().into()));
        }
        for (path, generate) in GENERATED {
            self.put(path, S_IFREG | 0o444, Body::Generated(generate));
        }
    }

    pub fn add_key_files(&mut self) {
        let key = Body::OfKey(|kernel| kernel.instance.key.clone());
        let kind = Body::OfKey(|kernel| kernel.instance.key_kind_name().into());
        self.put("/run/edgectl/key", S_IFREG | 0o444, key);
        self.put("/run/edgectl/key-kind", S_IFREG | 0o444, kind);
    }
}

impl Kernel {
    /// Brings the parts of `/proc` that change up to date, if `path` may lead to them.
    pub(super) fn refresh_proc(&mut self, path: &[u8]) {
        let Some(rest) = path.strip_prefix(b"/proc/").or(path.strip_prefix(b"/dev/")) else {
            return;
        };
        let has = |name: &[u8]| rest.split(|&byte| byte == b'/').any(|part| part == name);
        if rest.first().is_some_and(u8::is_ascii_digit) {
            for pid in [self.process.pid, self.process.main_tid] {
                self.fs.put_link(&format!("/proc/{pid}"), "self".into());
            }
        }
        if has(b"cwd") {
            let place = super::Place { ino: self.fs.working_folder, folder: ROOT };
            self.fs.put_link("/proc/self/cwd", self.fs.path_of(place));
        }
        if has(b"task") {
            self.fs.empty("/proc/self/task");
            for tid in self.threads.tids() {
                self.fs.put_link(&format!("/proc/self/task/{tid}"), "..".into());
            }
        }
        if has(b"uuid") {
            let hex = format!("{:016x}{:016x}", self.random.next_u64(), self.random.next_u64());
            let parts = [&hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..]];
            let [a, b, c, d, e] = parts;
            let uuid = format!("{a}-{b}-4{c}-8{d}-{e}\n").into_bytes();
            self.fs.put("/proc/sys/kernel/random/uuid", S_IFREG | 0o444, Body::Bytes(uuid.into()));
        }
        if has(b"fd") {
            self.fs.empty("/proc/self/fd");
            for (fd, file) in self.files.descriptors() {
                let link = format!("/proc/self/fd/{fd}");
                let target = match &self.files[file].kind {
                    Kind::Inode(open) if self.fs.attributes(open.ino).links == 0 => {
                        self.fs.put(&link, S_IFLNK | 0o777, Body::Nameless(open.ino));
                        continue;
                    }
                    Kind::Inode(open) => self.fs.path_of(open.place()),
                    Kind::Socket(socket) if socket.is_pipe() => {
                        format!("pipe:[{}]", file + 1).into()
                    }
                    Kind::Socket(_) => format!("socket:[{}]", file + 1).into(),
                    _ => "anon_inode:[]".to_string().into(),
                };
                self.fs.put_link(&link, target);
            }
        }
    }
}
