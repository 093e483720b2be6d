/* What Rust's standard library expects of glibc, beyond what the guest's C library offers. This
 * file is linked as a part of each Rust stage, so other stages do not see its symbols. */
#define _GNU_SOURCE
#include "../libc/libc_private.h"
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/random.h>
#include <sys/syscall.h>

/* Defines a function that ignores its arguments. It is weak, so that a C or C++ file of the same
 * stage can bring the real one. */
#define CONSTANT(name, result)                                                                     \
    long answer_##name(void) __asm__(#name) __attribute__((weak));                                 \
    long answer_##name(void)                                                                       \
    {                                                                                              \
        return result;                                                                             \
    }

/* ---- Random bytes ---- */

/* std asks for insecure bytes once, as the keys of every HashMap, and may do so in on_init. Any
 * other request there is a crash, since all instances would share the generator that it seeds. */
ssize_t getrandom(void *to, size_t len, unsigned flags)
{
    if (len && !(flags & GRND_INSECURE))
        fwp_random(to, len);
    else
        rt_random_fill(to, len);
    return (ssize_t)len;
}

/* The `getrandom` crate looks that function up by name. */
void *find_symbol(void *library, const char *name) __asm__("dlsym");
void *find_symbol(void *library, const char *name)
{
    (void)library;
    return strcmp(name, "getrandom") ? NULL : (void *)getrandom;
}

/* Older versions of that crate make the system call. Without this, a group that has `tls` or `http`
 * would give them libs/rust's `syscall`, whose bytes are zeros in on_init. */
long system_call(long number, long a, long b, long c, long d, long e, long f) __asm__("syscall");
long system_call(long number, long a, long b, long c, long d, long e, long f)
{
    if (number == SYS_getrandom)
        return getrandom((void *)a, (size_t)b, (unsigned)c);
    long result = rt_system_call(number, a, b, c, d, e, f);
    if (result >= 0)
        return result;
    errno = (int)-result;
    return -1;
}

/* ---- Files ---- */

/* Every program with std can open files, for its backtraces, so the build cannot refuse that. The
 * log explains the first failure instead, unless a crate is only asking about the machine. */
int open_file(const char *path, int flags) __asm__("open64");
int open_file(const char *path, int flags)
{
    static bool is_explained;
    bool is_about_machine = !strncmp(path, "/proc/", 6) || !strncmp(path, "/sys/", 5);
    int descriptor = open(path, flags, 0);
    if (descriptor < 0 && !is_about_machine && !is_explained) {
        fwp_log("cannot open %s: a stage has no operating system, and so no files; use "
                "include_bytes!, or a setting under `with:`",
                path);
        is_explained = true;
        errno = ENOENT;
    }
    return descriptor;
}

/* ---- Threads ---- */

/* The build refuses a stage that starts threads, unless it has rayon. With this error, and no
 * other, rayon does its work on the calling thread. */
CONSTANT(pthread_create, ENOSYS)
CONSTANT(pthread_getattr_np, ENOSYS)
CONSTANT(pthread_setname_np, ENOSYS)

/* ---- Unwinding ---- */

/* The prebuilt std refers to the unwinder, although a panic aborts. std::backtrace finds no frames.
 */
#define END_OF_STACK 5
CONSTANT(_Unwind_Backtrace, END_OF_STACK)
CONSTANT(_Unwind_FindEnclosingFunction, 0)
CONSTANT(_Unwind_GetCFA, 0)
CONSTANT(_Unwind_GetDataRelBase, 0)
CONSTANT(_Unwind_GetIP, 0)
CONSTANT(_Unwind_GetIPInfo, 0)
CONSTANT(_Unwind_GetLanguageSpecificData, 0)
CONSTANT(_Unwind_GetRegionStart, 0)
CONSTANT(_Unwind_GetTextRelBase, 0)
CONSTANT(_Unwind_Resume, 0)
CONSTANT(_Unwind_SetGR, 0)
CONSTANT(_Unwind_SetIP, 0)
CONSTANT(dl_iterate_phdr, 0)
