/* Answers the C library's system calls inside the guest, as a kernel would for a lone process that
 * has no files and no network. Nothing here reaches the host's kernel.
 *
 * The descriptors are standard input, which is empty; standard output and error, which go to the
 * log; and one for /dev/urandom. */
#define _GNU_SOURCE
#include "../libc_private.h"
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/utsname.h>
#include <time.h>
#include <unistd.h>

#define RANDOM_FILENO 3
#define NS_PER_SECOND 1000000000
#define FUTEX_COMMAND 127 /* the bits of an operation that are not flags */

enum {
    FUTEX_WAIT = 0,
    FUTEX_WAIT_BITSET = 9
};

/* ---- Clocks ---- */

static bool is_wall_clock(clockid_t clock)
{
    return clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE || clock == CLOCK_TAI;
}

/* Every other clock is the monotonic one, since a guest does not know its processor time. */
static uint64_t now_ns(clockid_t clock)
{
    return is_wall_clock(clock) ? fwp_wall_ns() : fwp_now_ns();
}

static long store_time(clockid_t clock, uint64_t ns, struct timespec *out)
{
    if (clock < 0 || clock > CLOCK_TAI)
        return -EINVAL;
    if (out)
        *out = (struct timespec){(time_t)(ns / NS_PER_SECOND), (long)(ns % NS_PER_SECOND)};
    return 0;
}

/* A handler cannot give up the processor, so it sleeps by spinning, within `cpu_limit`. */
static long sleep_on(clockid_t clock, bool is_absolute, const struct timespec *time)
{
    if (time->tv_sec < 0 || time->tv_nsec < 0 || time->tv_nsec >= NS_PER_SECOND)
        return -EINVAL;
    __int128 end = (__int128)time->tv_sec * NS_PER_SECOND + time->tv_nsec;
    if (!is_absolute)
        end += now_ns(clock);
    while (now_ns(clock) < end)
        continue;
    return 0;
}

static long futex(const int *word, int operation, int expected, const struct timespec *timeout)
{
    int command = operation & FUTEX_COMMAND;
    if (command != FUTEX_WAIT && command != FUTEX_WAIT_BITSET)
        return 0; /* no thread was woken */
    if (*word != expected)
        return -EAGAIN;
    if (!timeout)
        rt_crash("it waited for another thread, and a stage has only one");
    return -ETIMEDOUT;
}

/* ---- Descriptors ---- */

/* Some libraries refuse to start without random bytes, so init may have them too. All instances
 * share those, so there is a warning, unless the caller has said that it needs no secret. */
static long get_random(void *to, size_t len, unsigned flags)
{
    if (!rt_started && !(flags & GRND_INSECURE)) {
        if (!rt_has_init_seed)
            rt_crash("this host gives on_init no random bytes; upgrade it, or ask in on_start");
        rt_note_random_bytes();
    }
    rt_random_fill(to, len);
    return (long)len;
}

static long open_path(const char *path)
{
    bool is_random = !strcmp(path, "/dev/urandom") || !strcmp(path, "/dev/random");
    return is_random ? RANDOM_FILENO : -ENOENT;
}

static bool is_open(int descriptor)
{
    return descriptor >= 0 && descriptor <= RANDOM_FILENO;
}

static long read_from(int descriptor, void *to, size_t len)
{
    if (descriptor == RANDOM_FILENO)
        return get_random(to, len, 0);
    return descriptor == STDIN_FILENO ? 0 : -EBADF;
}

static long write_to(int descriptor, void *text, size_t len)
{
    if (descriptor != STDOUT_FILENO && descriptor != STDERR_FILENO)
        return -EBADF;
    rt_write_output(text, len);
    return (long)len;
}

static long for_each_part(long (*transfer)(int, void *, size_t), int descriptor,
                          const struct iovec *parts, int count)
{
    long total = 0;
    for (int i = 0; i < count; i++) {
        long done = transfer(descriptor, parts[i].iov_base, parts[i].iov_len);
        if (done < 0)
            return done;
        total += done;
    }
    return total;
}

/* On both processors, the kernel's `struct stat` is the C library's. */
static long describe(int descriptor, struct stat *out)
{
    if (!is_open(descriptor))
        return -EBADF;
    *out = (struct stat){.st_mode = S_IFCHR | 0666, .st_nlink = 1, .st_blksize = ABI_PAGE};
    return 0;
}

/* ---- Memory ---- */

/* An anonymous mapping is a block of the heap. */
struct mapping {
    struct mapping *next;
    void *start;
    size_t len;
};

static struct mapping *mappings;

static size_t whole_pages(size_t len)
{
    return (len + ABI_PAGE - 1) & -(size_t)ABI_PAGE;
}

static long map(size_t len, int protection, int flags)
{
    if (!(flags & MAP_ANONYMOUS))
        return -EBADF;
    if (protection & PROT_EXEC)
        return -EACCES;
    if (flags & MAP_FIXED || !whole_pages(len))
        return -EINVAL;
    struct mapping *mapping = malloc(sizeof *mapping);
    void *start = mapping ? rt_allocate_zeroed(ABI_PAGE, whole_pages(len)) : NULL;
    if (!start) {
        free(mapping);
        return -ENOMEM;
    }
    *mapping = (struct mapping){mappings, start, whole_pages(len)};
    mappings = mapping;
    return (long)start;
}

/* Frees a whole mapping. A part of a mapping stays allocated. */
static long unmap(void *start, size_t len)
{
    for (struct mapping **link = &mappings; *link; link = &(*link)->next) {
        struct mapping *mapping = *link;
        if (mapping->start == start && mapping->len == whole_pages(len)) {
            *link = mapping->next;
            free(start);
            free(mapping);
            break;
        }
    }
    return 0;
}

/* ---- The process ---- */

static long get_limit(int resource, struct rlimit *out)
{
    rlim_t limit = resource == RLIMIT_STACK ? ABI_CONTROL - ABI_STACK : RLIM_INFINITY;
    if (out)
        *out = (struct rlimit){limit, limit};
    return 0;
}

long rt_system_call(long number, long a, long b, long c, long d, long e, long f)
{
    (void)e, (void)f;
    switch (number) {
    case SYS_clock_gettime:
        rt_note_clock_read();
        return store_time((clockid_t)a, now_ns((clockid_t)a), (void *)b);
    case SYS_clock_getres:
        return store_time((clockid_t)a, 1, (void *)b);
    case SYS_nanosleep:
        return sleep_on(CLOCK_MONOTONIC, false, (void *)a);
    case SYS_clock_nanosleep:
        return sleep_on((clockid_t)a, b & TIMER_ABSTIME, (void *)c);
    case SYS_futex:
        return futex((void *)a, (int)b, (int)c, (void *)d);

    case SYS_getrandom:
        return get_random((void *)a, (size_t)b, (unsigned)c);
    case SYS_openat:
        return open_path((void *)b);
    case SYS_read:
        return read_from((int)a, (void *)b, (size_t)c);
    case SYS_readv:
        return for_each_part(read_from, (int)a, (void *)b, (int)c);
    case SYS_write:
        return write_to((int)a, (void *)b, (size_t)c);
    case SYS_writev:
        return for_each_part(write_to, (int)a, (void *)b, (int)c);
    case SYS_fstat:
        return describe((int)a, (void *)b);
    case SYS_close:
    case SYS_fcntl:
        return is_open((int)a) ? 0 : -EBADF;
    case SYS_ioctl:
        return is_open((int)a) ? -ENOTTY : -EBADF;
    case SYS_lseek:
        return is_open((int)a) ? -ESPIPE : -EBADF;

    case SYS_mmap:
        return map((size_t)b, (int)c, (int)d);
    case SYS_munmap:
        return unmap((void *)a, (size_t)b);

    case SYS_getpid:
    case SYS_gettid:
        return 1;
    case SYS_sched_yield:
        return 0;
    case SYS_prlimit64:
        return c ? -EPERM : get_limit((int)b, (void *)d);
    case SYS_uname:
        *(struct utsname *)a = (struct utsname){.sysname = "edgectl", .nodename = "localhost"};
        return 0;
    case SYS_rt_sigprocmask: /* no signal ever comes, so the mask stays empty */
        if (c)
            memset((void *)c, 0, (size_t)d);
        return 0;
    case SYS_exit:
    case SYS_exit_group:
        exit((int)a);

#ifdef __x86_64__
    case SYS_open:
        return open_path((void *)a);
    case SYS_chmod:
    case SYS_lstat:
    case SYS_mkdir:
    case SYS_readlink:
    case SYS_rename:
    case SYS_stat:
    case SYS_unlink:
#endif
    case SYS_faccessat:
    case SYS_fchmodat:
    case SYS_getcwd:
    case SYS_mkdirat:
    case SYS_newfstatat:
    case SYS_readlinkat:
    case SYS_renameat:
    case SYS_statfs:
    case SYS_statx:
    case SYS_truncate:
    case SYS_unlinkat:
    case SYS_utimensat:
        return -ENOENT;
    case SYS_socket:
    case SYS_socketpair:
        return -EAFNOSUPPORT;
    default:
        return -ENOSYS;
    }
}

/* musl's name for a call at which a thread can be cancelled. */
long __syscall_cp(long, long, long, long, long, long, long)
    __attribute__((alias("rt_system_call")));
