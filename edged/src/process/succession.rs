//! What a reload changes in the processes of the two daemons, so that clients do not wait for the
//! kernel.

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::resource::{Resource, getrlimit};
use std::fs::{self, File};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::FileTypeExt;

/// The numbers that name the entries of a folder in /proc.
fn numbers_in(folder: &str) -> Vec<i32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// Grows the table of descriptors now, for about this many more. Each growth waits for the kernel's
/// other processors, which would take longer than a reload's whole pause.
pub(crate) fn make_room_for_descriptors(count: usize) {
    const SPARE: usize = 1024;
    let (Ok(lowest_free), Ok((limit, _))) = (File::open("/"), getrlimit(Resource::RLIMIT_NOFILE))
    else {
        return;
    };
    let highest = (lowest_free.as_raw_fd() as usize + count + SPARE).min(limit as usize - 1);
    if let Ok(copy) = fcntl(&lowest_free, FcntlArg::F_DUPFD_CLOEXEC(highest as RawFd)) {
        // SAFETY: the descriptor has just been made.
        drop(unsafe { OwnedFd::from_raw_fd(copy) });
    }
}

/// For a daemon that has been replaced: lets go of every socket and folder, and so of its ports and
/// locks. From then on its threads run only on idle cores.
pub(crate) fn step_aside() {
    if let Ok(nothing) = File::open("/dev/null") {
        for number in numbers_in("/proc/self/fd").into_iter().filter(|&it| it > libc::STDERR_FILENO)
        {
            let kind = fs::metadata(format!("/proc/self/fd/{number}")).map(|it| it.file_type());
            if kind.is_ok_and(|kind| kind.is_socket() || kind.is_dir()) {
                // SAFETY: the number stays open, so whatever owns it can still close it.
                unsafe { libc::dup2(nothing.as_raw_fd(), number) };
            }
        }
    }
    for thread in numbers_in("/proc/self/task") {
        // SAFETY: the structure is all integers, and outlives the call.
        unsafe { libc::sched_setscheduler(thread, libc::SCHED_IDLE, &std::mem::zeroed()) };
    }
}
