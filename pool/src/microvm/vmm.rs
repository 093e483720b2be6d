//! One Firecracker process: its start, its API, its console and its end.

use super::launcher::API_SOCKET;
use super::link::Link;
use super::tools::{Tools, start_timeout};
use crate::error::{Error, Step};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::time::ClockId;
use nix::unistd::Pid;
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind, PipeReader, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::OnceLock;
use std::thread;
use std::time::{Duration, Instant};

const CONSOLE_KEPT: usize = 2048;

pub(crate) struct Vmm {
    child: Child,
    /// Firecracker is killed when this closes.
    lifeline: UnixStream,
    console: PipeReader,
    /// The end of what it and its guest have printed.
    console_tail: Vec<u8>,
    /// Its folder, then its user and mount namespaces. These keep its files after it has ended.
    pub place: Vec<OwnedFd>,
    api: Option<UnixStream>,
}

impl Drop for Vmm {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Vmm {
    pub(crate) fn start(
        tools: &Tools,
        scratch: &Path,
        snapshot: Option<&Path>,
        within: &[OwnedFd],
    ) -> Result<(Self, Link), Error> {
        let spawn = || {
            let ((lifeline, stdin), (console, stdout)) = (UnixStream::pair()?, io::pipe()?);
            fcntl(&console, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
            lifeline.set_read_timeout(Some(start_timeout()))?;
            let mut command = Command::new("/proc/self/exe");
            command.arg("launch").arg(&tools.firecracker).arg(scratch);
            for (option, path) in [("--jailer", tools.jailer.as_deref()), ("--snapshot", snapshot)]
            {
                command.args(path.iter().flat_map(|path| [option.as_ref(), path.as_os_str()]));
            }
            command.args(
                within.iter().map(|fd| {
                    format!("--within=/proc/{}/fd/{}", std::process::id(), fd.as_raw_fd())
                }),
            );
            let child = command
                .stdin(OwnedFd::from(stdin))
                .stderr(stdout.try_clone()?)
                .stdout(stdout)
                .spawn()?;
            io::Result::Ok(Self {
                child,
                lifeline,
                console,
                console_tail: Vec::with_capacity(2 * CONSOLE_KEPT),
                place: Vec::new(),
                api: None,
            })
        };
        let mut vmm = spawn().step("start a process for Firecracker")?;
        let link =
            vmm.connect().map_err(|error| vmm.with_console(error)).step("start Firecracker")?;
        Ok((vmm, link))
    }

    fn connect(&mut self) -> io::Result<Link> {
        let mut fds = receive_descriptors(&self.lifeline)?.into_iter();
        let link = Link::new(fds.next().ok_or(ErrorKind::UnexpectedEof)?);
        self.place = fds.collect();

        let (start, start_timeout) = (Instant::now(), start_timeout());
        let api = loop {
            match UnixStream::connect(self.file(API_SOCKET)) {
                Ok(api) => break api,
                Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                    return Err(error);
                }
                Err(_) if !self.read_console() => return Err(ErrorKind::UnexpectedEof.into()),
                Err(_) if start.elapsed() > start_timeout => return Err(ErrorKind::TimedOut.into()),
                Err(_) => std::thread::sleep(Duration::from_micros(200) + start.elapsed() / 16),
            }
        };
        api.set_read_timeout(Some(start_timeout))?;
        self.api = Some(api);
        Ok(link)
    }

    /// The daemon's way to a file in Firecracker's folder.
    pub(crate) fn file(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.place.first().map_or(-1, AsRawFd::as_raw_fd)).into()
    }

    pub(crate) fn write_file(&self, name: &str, contents: &[u8]) -> Result<(), Error> {
        let path = self.file(name);
        fs::write(&path, contents)
            .and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o444)))
            .step("give Firecracker a file")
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

    /// Closes what only starting needs.
    pub(crate) fn close_api(&mut self) {
        (self.api, self.place) = (None, Vec::new());
    }

    pub(crate) fn console_fd(&self) -> BorrowedFd<'_> {
        self.console.as_fd()
    }

    pub(crate) fn console_tail(&self) -> &[u8] {
        &self.console_tail
    }

    /// Takes some of what was printed, and returns whether Firecracker is still there.
    pub(crate) fn read_console(&mut self) -> bool {
        let mut text = [0; CONSOLE_KEPT];
        match self.console.read(&mut text) {
            Ok(0) => return false,
            Ok(len) => {
                self.console_tail.drain(..self.console_tail.len().saturating_sub(CONSOLE_KEPT));
                self.console_tail.extend(&text[..len]);
            }
            Err(_) => {}
        }
        true
    }

    /// The error in plain words, with the end of the console.
    pub(crate) fn with_console(&mut self, error: io::Error) -> io::Error {
        const PIPE_SIZE: usize = 64 << 10;
        (0..PIPE_SIZE / CONSOLE_KEPT).for_each(|_| _ = self.read_console());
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
            lines[lines.len().saturating_sub(12)..].join("\n    ")
        };
        io::Error::other(format!("{cause}\nThe end of its console:\n    {end}"))
    }

    /// Gives all of its threads the daemon's priority, or the lowest. That is done only if it can be undone.
    pub(crate) fn favour(&self, is_favoured: bool) {
        // SAFETY: these calls take only numbers. With 0, they concern the calling thread alone.
        let set = |which, who, nice| unsafe { libc::setpriority(which, who, nice) } == 0;
        static USUAL: OnceLock<Option<i32>> = OnceLock::new();
        let trial = move || {
            // SAFETY: likewise.
            let usual = unsafe { libc::getpriority(libc::PRIO_PROCESS, 0) };
            [19, usual].iter().all(|&nice| set(libc::PRIO_PROCESS, 0, nice)).then_some(usual)
        };
        if let Some(usual) =
            USUAL.get_or_init(|| thread::Builder::new().spawn(trial).ok()?.join().ok()?)
        {
            set(libc::PRIO_PGRP, self.child.id(), if is_favoured { *usual } else { 19 });
        }
    }

    pub(crate) fn cpu_time(&self) -> Duration {
        ClockId::pid_cpu_clock_id(Pid::from_raw(self.child.id() as i32))
            .map_or(Duration::ZERO, crate::clock::read)
    }
}

/// Takes the launcher's message. If the daemon has room for only some of its descriptors, those are
/// closed; `nix` would give no access to them, and so leak them.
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
    (message.msg_iov, message.msg_iovlen) = (&raw mut part, 1);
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

/// One exchange on a connection that stays open. Success has no body.
fn request(mut api: &UnixStream, method: &str, route: &str, body: &str) -> io::Result<()> {
    let len = body.len();
    api.write_all(format!("{method} {route} HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: {len}\r\n\r\n{body}").as_bytes())?;
    let (mut answer, mut filled) = ([0; 4096], 0);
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
