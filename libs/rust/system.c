/* Stands in for the one call that the Rust library's dependencies make to an operating system. */
#include "runtime.h"
#include <errno.h>
#include <stdarg.h>
#include <string.h>
#include <sys/syscall.h>

/* The only system call made is `getrandom`. In on_init, which may have no random bytes, it gives
 * zeros. That is safe because the one use there is to hedge ECDSA's nonces, which also draw on the
 * key and on fresh bytes for each signature. */
long syscall(long number, ...)
{
    if (number != SYS_getrandom) { /* from another stage of the group */
        errno = ENOSYS;
        return -1;
    }
    va_list arguments;
    va_start(arguments, number);
    void *to = va_arg(arguments, void *);
    size_t len = va_arg(arguments, size_t);
    va_end(arguments);
    if (rt_started)
        fwp_random(to, len);
    else
        memset(to, 0, len);
    return (long)len;
}
