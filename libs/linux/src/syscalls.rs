//! The table of system calls. Any that is not here fails with `ENOSYS`, and is logged once by name.

use crate::kernel::Kernel;
use crate::process::Ending;
use crate::threads::time::{MICROSECONDS, NANOSECONDS, Timeout};
use crate::{Errno, Result, WAIT_UNLESS_SIGNALLED};
use linux_raw_sys::general::{
    AT_EMPTY_PATH, AT_FDCWD, AT_REMOVEDIR, AT_SYMLINK_NOFOLLOW, CLOCK_MONOTONIC, O_CREAT, O_TRUNC,
    O_WRONLY,
};
use syscalls::Sysno::{self, *};

impl Kernel {
    /// Each arm casts the arguments to the types that Linux takes them as.
    #[rustfmt::skip]
    pub fn system_call(&mut self, number: usize, arguments: [usize; 6]) -> Result {
        let [a, b, c, d, e, _] = arguments;
        let fd = a as i32;
        let Some(call) = Sysno::new(number) else {
            return self.unsupported(format_args!("system call {number}"));
        };
        // The offset -1 of `preadv2` and `pwritev2` is the file's own.
        let offset_unless_own = Some(d as isize).filter(|&offset| offset != -1);
        match call {
            // Reading and writing
            read => self.read(fd, b, c, None),
            pread64 => self.read(fd, b, c, Some(d as _)),
            readv => self.readv(fd, b, c, None),
            preadv => self.readv(fd, b, c, Some(d as _)),
            preadv2 => self.readv(fd, b, c, offset_unless_own),
            write => self.write(fd, b, c, None),
            pwrite64 => self.write(fd, b, c, Some(d as _)),
            writev => self.writev(fd, b, c, None),
            pwritev => self.writev(fd, b, c, Some(d as _)),
            pwritev2 => self.writev(fd, b, c, offset_unless_own),
            sendfile => self.sendfile(fd, b as _, c, d),
            // This error has Go and others copy the bytes themselves, which ENOSYS does not.
            splice => Err(Errno::EINVAL),
            lseek => self.lseek(fd, b as _, c as _),
            getdents64 => self.getdents(fd, b, c as u32 as _),

            // Descriptors
            open => self.openat(AT_FDCWD, a, b as _, c as _),
            openat => self.openat(fd, b, c as _, d as _),
            creat => self.openat(AT_FDCWD, a, O_CREAT | O_WRONLY | O_TRUNC, b as _),
            memfd_create => self.memfd_create(b as _),
            pipe => self.pipe(a, 0),
            pipe2 => self.pipe(a, b as _),
            eventfd => self.eventfd(a as _, 0),
            eventfd2 => self.eventfd(a as _, b as _),
            inotify_init => self.inotify_init(0),
            inotify_init1 => self.inotify_init(a as _),
            inotify_add_watch => self.inotify_add_watch(fd, b, c as _),
            inotify_rm_watch => self.inotify_rm_watch(fd, b as _),
            close => self.close(fd),
            close_range => self.close_range(a as _, b as _, c as _),
            dup => self.dup(fd),
            dup2 => self.dup2(fd, b as _),
            dup3 => self.dup3(fd, b as _, c as _),
            fcntl => self.fcntl(fd, b as _, c),
            ioctl => self.ioctl(fd, b as _, c),
            fsync | fdatasync | syncfs | sync_file_range | flock | fadvise64 | readahead => {
                self.files.find(fd).map(|_| 0)
            }

            // Waiting for descriptors
            poll => self.poll_files(a, b as u32 as _, Timeout::in_milliseconds(c as _)),
            ppoll => self.ppoll(a, b as u32 as _, c, d),
            select => self.select(a as _, [b, c, d], e, MICROSECONDS),
            pselect6 => self.pselect(arguments),
            epoll_create if fd <= 0 => Err(Errno::EINVAL),
            epoll_create => self.epoll_create(0),
            epoll_create1 => self.epoll_create(a as _),
            epoll_ctl => self.epoll_ctl(fd, b as _, c as _, d),
            epoll_wait => self.epoll_wait([a, b, c, 0, 0, 0], Timeout::in_milliseconds(d as _)),
            epoll_pwait => self.epoll_wait(arguments, Timeout::in_milliseconds(d as _)),
            epoll_pwait2 => self.epoll_wait(arguments, Timeout::After(self.read_timespec(d)?)),

            // Files' attributes
            stat => self.fstatat(AT_FDCWD, a, b, 0),
            lstat => self.fstatat(AT_FDCWD, a, b, AT_SYMLINK_NOFOLLOW),
            fstat if fd < 0 => Err(Errno::EBADF),
            fstat => self.fstatat(fd, 0, b, AT_EMPTY_PATH),
            newfstatat => self.fstatat(fd, b, c, d as _),
            statx => self.statx(fd, b, c as _, e),
            statfs => self.statfs(AT_FDCWD, a, 0, b),
            fstatfs => self.statfs(fd, 0, AT_EMPTY_PATH, b),
            access => self.faccessat(AT_FDCWD, a, b as _, 0),
            faccessat => self.faccessat(fd, b, c as _, 0),
            faccessat2 => self.faccessat(fd, b, c as _, d as _),
            chmod => self.chmod((AT_FDCWD, a, 0), b as _),
            fchmod => self.chmod((fd, 0, AT_EMPTY_PATH), b as _),
            fchmodat => self.chmod((fd, b, 0), c as _),
            fchmodat2 => self.chmod((fd, b, d as _), c as _),
            chown => self.chown((AT_FDCWD, a, 0), b as _, c as _),
            lchown => self.chown((AT_FDCWD, a, AT_SYMLINK_NOFOLLOW), b as _, c as _),
            fchown => self.chown((fd, 0, AT_EMPTY_PATH), b as _, c as _),
            fchownat => self.chown((fd, b, e as _), c as _, d as _),
            utimes => self.utimes(AT_FDCWD, a, b, 0, MICROSECONDS),
            utimensat => self.utimes(fd, b, c, d as _, NANOSECONDS),
            truncate => self.truncate(AT_FDCWD, a, 0, b as _),
            ftruncate => self.truncate(fd, 0, AT_EMPTY_PATH, b as _),
            fallocate => self.fallocate(fd, b as _, c as _, d as _),
            getxattr | lgetxattr | fgetxattr | setxattr | lsetxattr | fsetxattr | listxattr
            | llistxattr | flistxattr | removexattr | lremovexattr | fremovexattr => {
                Err(Errno::EOPNOTSUPP)
            }

            // Folders
            mkdir => self.mkdirat(AT_FDCWD, a, b as _),
            mkdirat => self.mkdirat(fd, b, c as _),
            rmdir => self.unlinkat(AT_FDCWD, a, AT_REMOVEDIR),
            unlink => self.unlinkat(AT_FDCWD, a, 0),
            unlinkat => self.unlinkat(fd, b, c as _),
            rename => self.renameat((AT_FDCWD, a), (AT_FDCWD, b), 0),
            renameat => self.renameat((fd, b), (c as _, d), 0),
            renameat2 => self.renameat((fd, b), (c as _, d), e as _),
            link => self.linkat((AT_FDCWD, a), (AT_FDCWD, b), 0),
            linkat => self.linkat((fd, b), (c as _, d), e as _),
            symlink => self.symlinkat(a, AT_FDCWD, b),
            symlinkat => self.symlinkat(a, b as _, c),
            readlink => self.readlinkat(AT_FDCWD, a, b, c as _),
            readlinkat => self.readlinkat(fd, b, c, d as _),
            chdir => self.chdir(AT_FDCWD, a, 0),
            fchdir => self.chdir(fd, 0, AT_EMPTY_PATH),
            getcwd => self.getcwd(a, b),
            umask => self.umask(a as _),

            // Sockets
            socket => self.socket(a as _, b as _, c as _),
            socketpair => self.socketpair(a as _, b as _, c as _, d),
            bind => self.bind(fd, b, c),
            listen => self.listen(fd),
            accept => self.accept(fd, b, c, 0),
            accept4 => self.accept(fd, b, c, d as _),
            connect => self.connect(fd, b, c),
            shutdown => self.shutdown(fd, b as _),
            getsockname => self.getsockname(fd, b, c),
            getpeername => self.getpeername(fd, b, c),
            getsockopt => self.getsockopt(fd, (b as _, c as _), d, e),
            setsockopt => self.setsockopt(fd, (b as _, c as _), d, e as _),
            sendto => self.sendto(arguments),
            sendmsg => self.sendmsg(fd, b, c as _),
            sendmmsg => self.for_each_message(arguments, Self::sendmsg),
            recvfrom => self.recvfrom(arguments),
            recvmsg => self.recvmsg(fd, b, c as _),
            recvmmsg => self.for_each_message(arguments, Self::recvmsg),

            // Memory
            brk => self.memory.brk(a),
            mmap => self.mmap(arguments),
            munmap => self.munmap(a, b),
            mremap => self.mremap(arguments),
            mprotect => self.mprotect(a, b, c as _),
            madvise => self.madvise(a, b, c as _),
            msync => self.msync(a, b),
            mincore => self.memory.mincore(a, b, c),

            // Threads
            clone => self.clone(arguments),
            fork | vfork => self.fork(),
            wait4 | waitid => Err(Errno::ECHILD),
            execve => self.execve(a, b, c),
            exit => self.exit_thread(a as _),
            exit_group => self.exit(Ending::Status(a as _)),
            futex => self.futex(arguments),
            sched_yield => self.sched_yield(),
            arch_prctl => self.arch_prctl(a as _, b),
            set_tid_address => self.set_tid_address(a),
            gettid => Ok(self.threads.current().tid as _),

            // Signals
            rt_sigaction => self.sigaction(a as _, b, c),
            rt_sigprocmask => self.sigprocmask(a as _, b, c),
            rt_sigreturn => self.sigreturn(),
            rt_sigpending => self.sigpending(a),
            rt_sigsuspend => self.sigsuspend(a),
            rt_sigtimedwait => self.sigtimedwait(a, b, c),
            rt_sigqueueinfo => self.sigqueueinfo(a as _, 0, b as _, c),
            rt_tgsigqueueinfo => self.sigqueueinfo(a as _, b as _, c as _, d),
            sigaltstack => self.sigaltstack(a, b),
            signalfd => self.signalfd(fd, b, 0),
            signalfd4 => self.signalfd(fd, b, d as _),
            kill => self.kill(a as _, b as _),
            tkill => self.tkill(a as _, b as _),
            tgkill => self.tkill(b as _, c as _),
            pause => Err(WAIT_UNLESS_SIGNALLED),

            // Time
            clock_gettime => self.clock_gettime(a as _, b),
            clock_getres => self.clock_getres(a as _, b),
            gettimeofday => self.gettimeofday(a, b),
            time => self.time(a),
            nanosleep => self.clock_nanosleep(CLOCK_MONOTONIC, 0, a, b),
            clock_nanosleep => self.clock_nanosleep(a as _, b as _, c, d),
            alarm => self.alarm(a as _),
            getitimer => self.getitimer(a as _, b),
            setitimer => self.setitimer(a as _, b, c),
            timer_create => self.timer_create(a as _, b, c),
            timer_settime => self.timer_settime(a as _, b as _, c, d),
            timer_gettime => self.timer_gettime(a as _, b),
            timer_delete => self.timer_delete(a as _),
            timerfd_create => self.timerfd_create(a as _, b as _),
            timerfd_settime => self.timerfd_settime(fd, b as _, c, d),
            timerfd_gettime => self.timerfd_gettime(fd, b),

            // The process and the machine
            getpid => self.getpid(),
            getpgrp | getpgid | getsid | setsid => Ok(self.process.pid as _),
            getppid => Ok(1),
            getuid | geteuid => Ok(self.process.uid as _),
            getgid | getegid => Ok(self.process.gid as _),
            getresuid => self.write_ids([a, b, c], self.process.uid),
            getresgid => self.write_ids([a, b, c], self.process.gid),
            setuid | setgid => self.set_id(&[a], call == setgid),
            setreuid | setregid | setresuid | setresgid => {
                self.set_id(&[a, b], matches!(call, setregid | setresgid))
            }
            capget => self.capget(a, b),
            uname => self.uname(a),
            sysinfo => self.sysinfo(a),
            getrusage => self.getrusage(b),
            times => self.times(a),
            getrlimit => self.prlimit(a as _, 0, b),
            setrlimit => self.prlimit(a as _, b, 0),
            prlimit64 => self.prlimit(b as _, c, d),
            prctl => self.prctl(a as _, b),
            getrandom => self.getrandom(a, b),
            sched_getaffinity => self.sched_getaffinity(b as u32 as _, c),
            sched_getparam => self.memory.write(b, 0_i32),
            getcpu => self.memory.write_optional(a, 0_u32).and(self.memory.write_optional(b, 0_u32)),
            getpriority => Ok(20), // the kernel's form of a niceness of 0

            // These have nothing to do, with one process on one processor and no disk.
            sync | mlock | mlock2 | munlock | mlockall | munlockall | set_robust_list | setpgid
            | getgroups | setgroups | capset | setpriority | sched_setaffinity | sched_setparam
            | sched_setscheduler | sched_getscheduler | sched_get_priority_min
            | sched_get_priority_max | timer_getoverrun => Ok(0),

            // Programs try these, and do without them. So they are not logged.
            clone3 | rseq | membarrier | io_uring_setup | openat2 | copy_file_range
            | pidfd_open | pkey_alloc | get_mempolicy | set_mempolicy | mbind => Err(Errno::ENOSYS),

            _ => self.unsupported(format_args!("the system call {}", call.name())),
        }
    }
}
