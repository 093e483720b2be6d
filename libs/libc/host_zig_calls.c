/* Zig's part of the C library makes these system calls with the processor's own instruction, which
 * would crash a guest. Its definitions are weak, so these replace them. */
#include "libc_private.h"
#include <errno.h>
#include <sys/syscall.h>

static long with_errno(long result)
{
    if (result >= 0)
        return result;
    errno = (int)-result;
    return -1;
}

/* Defines a function that gets the answer of the system call `like`, which for all of these depends
 * on the first argument at most. */
#define ANSWER(name, like)                                                                         \
    long answer_##name(long first) __asm__(#name);                                                 \
    long answer_##name(long first)                                                                 \
    {                                                                                              \
        return with_errno(rt_system_call(SYS_##like, first, 0, 0, 0, 0, 0));                       \
    }

/* Defines a function that returns a constant, or -1 and an errno if the constant is negative. */
#define CONSTANT(name, result)                                                                     \
    long answer_##name(void) __asm__(#name);                                                       \
    long answer_##name(void)                                                                       \
    {                                                                                              \
        return with_errno(result);                                                                 \
    }

ANSWER(close, close)
ANSWER(posix_close, close)
ANSWER(uname, uname)
ANSWER(getpid, getpid)
ANSWER(getpgid, getpid)
ANSWER(getpgrp, getpid)
ANSWER(getsid, getpid)

/* The user and the group are `nobody`. */
CONSTANT(getuid, 65534)
CONSTANT(geteuid, 65534)
CONSTANT(getgid, 65534)
CONSTANT(getegid, 65534)
CONSTANT(getgroups, 0)
CONSTANT(getppid, 0)

/* No path exists. */
CONSTANT(access, -ENOENT)
CONSTANT(chdir, -ENOENT)
CONSTANT(chown, -ENOENT)
CONSTANT(chroot, -ENOENT)
CONSTANT(execve, -ENOENT)
CONSTANT(fchownat, -ENOENT)
CONSTANT(lchown, -ENOENT)
CONSTANT(link, -ENOENT)
CONSTANT(linkat, -ENOENT)
CONSTANT(renameat, -ENOENT)
CONSTANT(rmdir, -ENOENT)
CONSTANT(symlink, -ENOENT)
CONSTANT(symlinkat, -ENOENT)
CONSTANT(unlink, -ENOENT)
CONSTANT(unlinkat, -ENOENT)

/* Memory is never swapped out, and no disk has anything to write. */
CONSTANT(mlock, 0)
CONSTANT(mlockall, 0)
CONSTANT(munlock, 0)
CONSTANT(munlockall, 0)
CONSTANT(sync, 0)

/* These return an error number instead of setting errno. */
CONSTANT(posix_fadvise, EBADF)
CONSTANT(posix_fallocate, EBADF)
CONSTANT(posix_madvise, 0)

CONSTANT(__dup3, -ENOSYS)
CONSTANT(__madvise, -ENOSYS)
CONSTANT(__mprotect, -ENOSYS)
CONSTANT(acct, -ENOSYS)
CONSTANT(capget, -ENOSYS)
CONSTANT(capset, -ENOSYS)
CONSTANT(dup, -ENOSYS)
CONSTANT(dup2, -ENOSYS)
CONSTANT(dup3, -ENOSYS)
CONSTANT(fallocate, -ENOSYS)
CONSTANT(flock, -ENOSYS)
CONSTANT(isastream, -ENOSYS)
CONSTANT(madvise, -ENOSYS)
CONSTANT(mincore, -ENOSYS)
CONSTANT(mprotect, -ENOSYS)
CONSTANT(pipe, -ENOSYS)
CONSTANT(reboot, -ENOSYS)
CONSTANT(setpgid, -ENOSYS)
CONSTANT(setpgrp, -ENOSYS)
CONSTANT(tee, -ENOSYS)

/* Spin locks do nothing, like the other locks. */
CONSTANT(pthread_spin_lock, 0)
CONSTANT(pthread_spin_trylock, 0)
CONSTANT(pthread_spin_unlock, 0)
