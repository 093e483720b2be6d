//! The daemon's handle on a microVM's Firecracker or bridge, which it kills when dropped.
//!
//! A daemon that has taken a microVM over is not the parent of its processes, so their ids could be
//! given to others at any time. It holds them by pidfds instead.

use mma::Descriptors;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::process::Child;

/// Names one process for good. It polls as readable once that process has ended.
pub(super) struct PidFd(OwnedFd);

impl PidFd {
    pub(super) fn open(id: u32) -> nix::Result<Self> {
        // SAFETY: the call takes only numbers.
        let fd = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, id, 0) })?;
        // SAFETY: the kernel has just made this descriptor.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd as RawFd) }))
    }

    pub(super) fn signal(&self, signal: Signal) -> nix::Result<()> {
        let (fd, no_details) = (self.0.as_raw_fd(), std::ptr::null::<libc::siginfo_t>());
        // SAFETY: the call allows its one pointer to be null.
        let result =
            unsafe { libc::syscall(libc::SYS_pidfd_send_signal, fd, signal as i32, no_details, 0) };
        Errno::result(result).map(drop)
    }

    pub(super) fn has_ended(&self) -> bool {
        self.poll(PollTimeout::ZERO) == Ok(1)
    }

    fn poll(&self, timeout: PollTimeout) -> nix::Result<i32> {
        poll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], timeout)
    }
}

impl AsFd for PidFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub(super) enum Process {
    Child(Child),
    Inherited {
        id: u32,
        pidfd: PidFd,
        /// False while the daemon before may yet go on with the process, which a drop then spares.
        is_owned: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) struct ProcessState {
    id: u32,
    pidfd: usize,
}

impl Process {
    pub(super) fn id(&self) -> u32 {
        match self {
            Self::Child(child) => child.id(),
            Self::Inherited { id, .. } => *id,
        }
    }

    /// The id, unless it may be another process's by now.
    pub(super) fn own_id(&self) -> Option<u32> {
        match self {
            Self::Inherited { pidfd, .. } if pidfd.has_ended() => None,
            _ => Some(self.id()),
        }
    }

    pub(super) fn hand_over(&self, files: &mut Descriptors) -> io::Result<ProcessState> {
        let pidfd = match self {
            Self::Child(child) => files.add(PidFd::open(child.id())?)?,
            Self::Inherited { pidfd, .. } => files.add(pidfd)?,
        };
        Ok(ProcessState { id: self.id(), pidfd })
    }

    pub(super) fn take_over(state: &ProcessState, files: &mut Descriptors) -> io::Result<Self> {
        let pidfd = PidFd(files.take(state.pidfd)?);
        Ok(Self::Inherited { id: state.id, pidfd, is_owned: false })
    }

    /// Records that no other daemon will use the process again.
    pub(super) fn own(&mut self) {
        if let Self::Inherited { is_owned, .. } = self {
            *is_owned = true;
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        match self {
            Self::Child(child) => {
                let _ = child.kill();
                let _ = child.wait();
            }
            Self::Inherited { pidfd, is_owned: true, .. } => {
                if pidfd.signal(Signal::SIGKILL).is_ok() {
                    while pidfd.poll(PollTimeout::NONE) == Err(Errno::EINTR) {}
                }
            }
            Self::Inherited { is_owned: false, .. } => {}
        }
    }
}

#[test]
fn an_inherited_process_is_killed_only_once_it_is_owned() {
    let original = Process::Child(std::process::Command::new("sleep").arg("60").spawn().unwrap());
    let watcher = PidFd::open(original.id()).unwrap();
    for is_owned in [false, true] {
        let mut files = Descriptors::default();
        let state = original.hand_over(&mut files).unwrap();
        let mut inherited = Process::take_over(&state, &mut files).unwrap();
        if is_owned {
            inherited.own();
        }
        drop(inherited);
        assert_eq!(watcher.poll(PollTimeout::from(100_u8)), Ok(is_owned.into()));
    }
}
