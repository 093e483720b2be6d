//! The daemon's handle on one Firecracker process, a virtual machine monitor (VMM). It starts the
//! process through `launcher`, calls its HTTP API, reads its console, and kills it when dropped.

use super::launcher::{API_SOCKET, TAP};
use super::link::{self, Link};
use super::process::{Process, ProcessState};
use super::tools::{Tools, start_timeout};
use crate::error::{Error, Step};
use crate::sandbox::Priority;
use mma::Descriptors;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::time::ClockId;
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::fs::{File, Permissions};
use std::io::{self, ErrorKind, PipeReader, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::thread;
use std::time::{Duration, Instant};

/// The most bytes of the console that one read takes, and that are kept from earlier reads.
const CONSOLE_TAIL_SIZE: usize = 2048;
/// Lines of the console that an error message shows.
const CONSOLE_LINES_SHOWN: usize = 12;
const LOWEST_PRIORITY_NICENESS: i32 = 19;

pub(crate) struct Vmm {
    pub(super) process: Process,
    /// Firecracker's standard input. The kernel kills Firecracker once no daemon has this end.
    lifeline: UnixStream,
    console: PipeReader,
    /// The last of what Firecracker and its guest have printed.
    console_tail: Vec<u8>,
    /// Firecracker's folder, on a tmpfs that only its mount namespace has.
    folder: Option<OwnedFd>,
    /// Firecracker's user and mount namespaces. Holding them keeps its files after it has ended.
    pub namespaces: Vec<OwnedFd>,
    api: Option<UnixStream>,
}

/// A `Vmm` that has been set up, in a reload.
#[derive(Serialize, Deserialize)]
pub(super) struct VmmState {
    process: ProcessState,
    lifeline: usize,
    console: usize,
}

impl Vmm {
    pub(super) fn hand_over(&self, files: &mut Descriptors) -> io::Result<VmmState> {
        Ok(VmmState {
            process: self.process.hand_over(files)?,
            lifeline: files.add(&self.lifeline)?,
            console: files.add(&self.console)?,
        })
    }

    pub(super) fn take_over(state: &VmmState, files: &mut Descriptors) -> io::Result<Self> {
        let process = Process::take_over(&state.process, files)?;
        Ok(Self::new(
            process,
            files.take(state.lifeline)?.into(),
            files.take(state.console)?.into(),
        ))
    }

    fn new(process: Process, lifeline: UnixStream, console: PipeReader) -> Self {
        Self {
            process,
            lifeline,
            console,
            console_tail: Vec::with_capacity(2 * CONSOLE_TAIL_SIZE),
            folder: None,
            namespaces: Vec::new(),
            api: None,
        }
    }

    /// Starts Firecracker, and waits until its API answers. The arguments are those of `launch`.
    pub(crate) fn start(
        tools: &Tools,
        scratch: &Path,
        snapshot: Option<&Path>,
        namespaces: &[OwnedFd],
    ) -> Result<(Self, Link), Error> {
        let spawn = || {
            let (lifeline, stdin) = UnixStream::pair()?;
            let (console, stdout) = io::pipe()?;
            fcntl(&console, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
            lifeline.set_read_timeout(Some(start_timeout()))?;
            let mut command = Command::new("/proc/self/exe");
            command.arg("launch").arg(&tools.firecracker).arg(scratch);
            if let Some(jailer) = &tools.jailer {
                command.arg("--jailer").arg(jailer);
            }
            if let Some(snapshot) = snapshot {
                command.arg("--snapshot").arg(snapshot);
            }
            for namespace in namespaces {
                let fd = namespace.as_raw_fd();
                command.arg(format!("--within=/proc/{}/fd/{fd}", std::process::id()));
            }
            let child = command
                .stdin(OwnedFd::from(stdin))
                .stderr(stdout.try_clone()?)
                .stdout(stdout)
                .spawn()?;
            io::Result::Ok(Self::new(Process::Child(child), lifeline, console))
        };
        let mut vmm = spawn().step("start a process for Firecracker")?;
        let link =
            vmm.connect().map_err(|error| vmm.with_console(error)).step("start Firecracker")?;
        Ok((vmm, link))
    }

    /// Receives the launcher's descriptors, and connects to the API.
    fn connect(&mut self) -> io::Result<Link> {
        let mut fds = receive_descriptors(&self.lifeline)?.into_iter();
        let link = Link::new(fds.next().ok_or(ErrorKind::UnexpectedEof)?);
        self.folder = fds.next();
        self.namespaces = fds.collect();

        let start = Instant::now();
        let timeout = start_timeout();
        let api = loop {
            match UnixStream::connect(self.file(API_SOCKET)) {
                Ok(api) => break api,
                Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                    return Err(error);
                }
                Err(_) if !self.read_console() => return Err(ErrorKind::UnexpectedEof.into()),
                Err(_) if start.elapsed() > timeout => return Err(ErrorKind::TimedOut.into()),
                // Firecracker has yet to listen. The pause grows with the time waited.
                Err(_) => thread::sleep(Duration::from_micros(200) + start.elapsed() / 16),
            }
        };
        api.set_read_timeout(Some(timeout))?;
        self.api = Some(api);
        Ok(link)
    }

    /// The path by which the daemon reaches a file in Firecracker's folder.
    pub(crate) fn file(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.folder.as_ref().map_or(-1, AsRawFd::as_raw_fd))
            .into()
    }

    /// Puts a read-only file in Firecracker's folder.
    pub(crate) fn write_file(&self, name: &str, contents: &[u8]) -> Result<(), Error> {
        self.create_file(name)
            .and_then(|mut file| file.write_all(contents))
            .step("give Firecracker a file")
    }

    /// Like `write_file`, for the caller to fill.
    pub(crate) fn create_file(&self, name: &str) -> io::Result<File> {
        let file = File::create(self.file(name))?;
        file.set_permissions(Permissions::from_mode(0o444))?;
        Ok(file)
    }

    /// Boots the file `kernel` with `memory` bytes, and with the file `root` if `has_initrd`.
    pub(crate) fn boot(
        &mut self,
        memory: usize,
        boot_args: &str,
        has_initrd: bool,
    ) -> Result<(), Error> {
        let mut source = json!({"kernel_image_path": "kernel", "boot_args": boot_args});
        if has_initrd {
            source["initrd_path"] = json!("root");
        }
        let mac = link::mac(mma::abi::LINK_GUEST).map(|byte| format!("{byte:02x}")).join(":");
        self.call_api(
            "PUT",
            "/machine-config",
            json!({"vcpu_count": 1, "mem_size_mib": memory.div_ceil(1 << 20)}),
        )?;
        self.call_api("PUT", "/boot-source", source)?;
        self.call_api(
            "PUT",
            "/network-interfaces/link",
            json!({"iface_id": "link", "host_dev_name": TAP, "guest_mac": mac}),
        )?;
        self.call_api("PUT", "/actions", json!({"action_type": "InstanceStart"}))
    }

    /// Firecracker's process id.
    pub(crate) fn id(&self) -> u32 {
        self.process.id()
    }

    pub(crate) fn call_api(
        &mut self,
        method: &str,
        route: &'static str,
        body: serde_json::Value,
    ) -> Result<(), Error> {
        let answered = self
            .api
            .as_ref()
            .ok_or(ErrorKind::NotConnected.into())
            .and_then(|api| request(api, method, route, &body.to_string()));
        answered
            .map_err(|error| io::Error::other(format!("{route}: {}", self.with_console(error))))
            .step("get Firecracker to do a request")
    }

    /// Closes the descriptors that are needed only to set the microVM up.
    pub(crate) fn close_setup_descriptors(&mut self) {
        self.api = None;
        self.folder = None;
        self.namespaces = Vec::new();
    }

    pub(crate) fn console_fd(&self) -> BorrowedFd<'_> {
        self.console.as_fd()
    }

    pub(crate) fn console_tail(&self) -> &[u8] {
        &self.console_tail
    }

    /// Reads some of the console's output without blocking. Returns false if Firecracker has ended.
    pub(crate) fn read_console(&mut self) -> bool {
        self.take_console().is_some()
    }

    /// Like `read_console`, but returns what it read, or `None` if Firecracker has ended.
    pub(crate) fn take_console(&mut self) -> Option<&[u8]> {
        let mut text = [0; CONSOLE_TAIL_SIZE];
        let len = match self.console.read(&mut text) {
            Ok(0) => return None,
            Ok(len) => len,
            Err(_) => return Some(&[]),
        };
        self.console_tail.drain(..self.console_tail.len().saturating_sub(CONSOLE_TAIL_SIZE));
        self.console_tail.extend(&text[..len]);
        Some(&self.console_tail[self.console_tail.len() - len..])
    }

    /// Rewords an error for the operator, and adds the console's last lines.
    pub(crate) fn with_console(&mut self, error: io::Error) -> io::Error {
        const PIPE_SIZE: usize = 64 << 10;
        // Enough reads to drain a full pipe, and no more, since a guest can print without end.
        for _ in 0..PIPE_SIZE / CONSOLE_TAIL_SIZE {
            self.read_console();
        }
        let cause = match error.kind() {
            ErrorKind::TimedOut | ErrorKind::WouldBlock => {
                format!("no answer in {} seconds", start_timeout().as_secs())
            }
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                "it ended".to_owned()
            }
            _ => error.to_string(),
        };
        let printed = String::from_utf8_lossy(&self.console_tail);
        let lines: Vec<_> = printed.lines().filter(|line| !line.trim().is_empty()).collect();
        let end = if lines.is_empty() {
            "(nothing)".into()
        } else {
            lines[lines.len().saturating_sub(CONSOLE_LINES_SHOWN)..].join("\n    ")
        };
        io::Error::other(format!("{cause}\nThe end of its console:\n    {end}"))
    }

    /// Sets the priority of all of Firecracker's threads. Does nothing if the daemon could not
    /// raise it again.
    pub(crate) fn set_priority(&self, priority: Priority) {
        let Some(normal) = restorable_niceness() else { return };
        let Some(id) = self.process.own_id() else { return };
        let niceness = match priority {
            Priority::Normal => normal,
            Priority::Lowest => LOWEST_PRIORITY_NICENESS,
        };
        // The launcher made Firecracker the leader of its own process group.
        // SAFETY: the call takes only numbers.
        unsafe { libc::setpriority(libc::PRIO_PGRP, id, niceness) };
    }

    pub(crate) fn cpu_time(&self) -> Duration {
        ClockId::pid_cpu_clock_id(Pid::from_raw(self.id() as i32))
            .map_or(Duration::ZERO, crate::clock::read)
    }
}

/// The daemon's niceness, if the daemon may return to it from the lowest priority. That usually
/// takes `CAP_SYS_NICE`. It is tried once, on a throwaway thread.
fn restorable_niceness() -> Option<i32> {
    fn try_on_this_thread() -> Option<i32> {
        // SAFETY: the call takes only numbers. With 0, it concerns the calling thread alone.
        let normal = unsafe { libc::getpriority(libc::PRIO_PROCESS, 0) };
        // SAFETY: the call takes only numbers. With 0, it concerns the calling thread alone.
        let set = |niceness| unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, niceness) } == 0;
        (set(LOWEST_PRIORITY_NICENESS) && set(normal)).then_some(normal)
    }
    static NICENESS: OnceLock<Option<i32>> = OnceLock::new();
    *NICENESS.get_or_init(|| thread::Builder::new().spawn(try_on_this_thread).ok()?.join().ok()?)
}

/// Receives the descriptors that the launcher sends. If the daemon has room for only some of them,
/// this closes those and fails. `nix` gives no access to a truncated message, and would leak them.
fn receive_descriptors(socket: &UnixStream) -> io::Result<Vec<OwnedFd>> {
    #[repr(C)]
    struct Rights {
        header: libc::cmsghdr,
        fds: [RawFd; 4],
    }
    // SAFETY: zero is valid for these C structures.
    let (mut message, mut rights): (libc::msghdr, Rights) = unsafe { std::mem::zeroed() };
    let mut byte = 0_u8;
    let mut part = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
    message.msg_iov = &raw mut part;
    message.msg_iovlen = 1;
    message.msg_control = (&raw mut rights).cast();
    message.msg_controllen = size_of::<Rights>() as _;
    // SAFETY: the message points to live buffers of the sizes that it states.
    let len = unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message, libc::MSG_CMSG_CLOEXEC) };
    Errno::result(len)?;
    let size = usize::saturating_sub(rights.header.cmsg_len as _, size_of::<libc::cmsghdr>());
    let received = rights.fds.into_iter().take(size / size_of::<RawFd>());
    // SAFETY: the socket passes no credentials, so these are descriptors that the kernel just made.
    let fds = received.map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }).collect();
    if message.msg_flags & libc::MSG_CTRUNC == 0 { Ok(fds) } else { Err(Errno::EMFILE.into()) }
}

/// Makes one HTTP request on a connection that stays open. Success is status 204, with no body.
fn request(mut api: &UnixStream, method: &str, route: &str, body: &str) -> io::Result<()> {
    let len = body.len();
    let headers = format!("Content-Type: application/json\r\nContent-Length: {len}\r\n");
    api.write_all(format!("{method} {route} HTTP/1.1\r\n{headers}\r\n{body}").as_bytes())?;
    let mut answer = [0; 4096];
    let mut filled = 0;
    loop {
        match api.read(&mut answer[filled..]) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            len => filled += len?,
        }
        let mut headers = [httparse::EMPTY_HEADER; 16];
        let mut response = httparse::Response::new(&mut headers);
        let httparse::Status::Complete(start) =
            response.parse(&answer[..filled]).map_err(io::Error::other)?
        else {
            continue;
        };
        if response.code == Some(204) {
            return Ok(());
        }
        // An error's body is JSON, which parses once all of it has come.
        if let Ok(fault) = serde_json::from_slice::<serde_json::Value>(&answer[start..filled]) {
            return Err(io::Error::other(fault["fault_message"].as_str().unwrap_or("it refused")));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};

    #[test]
    fn descriptors_are_all_taken_or_all_closed() {
        for (sent, taken) in [(0, Some(0)), (4, Some(4)), (5, None)] {
            let (ours, theirs) = UnixStream::pair().unwrap();
            let (mut watcher, passed) = UnixStream::pair().unwrap();
            let fds = vec![passed.as_raw_fd(); sent];
            let (byte, rights) = ([io::IoSlice::new(&[0])], [ControlMessage::ScmRights(&fds)]);
            sendmsg::<()>(theirs.as_raw_fd(), &byte, &rights, MsgFlags::empty(), None).unwrap();
            drop(passed);
            assert_eq!(receive_descriptors(&ours).ok().map(|fds| fds.len()), taken);
            watcher.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
            assert_eq!(watcher.read(&mut [0]).unwrap(), 0);
        }
    }
}
