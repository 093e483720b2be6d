/* What the Rust library asks of an operating system. */
#include "runtime.h"
#include <stdarg.h>
#include <string.h>

/* Only ever `getrandom`. In init that is just to hedge ECDSA's nonces, which also draw on the key
 * and on fresh bytes for each signature. */
long syscall(long number, ...)
{
    va_list arguments;
    va_start(arguments, number);
    void *to = va_arg(arguments, void *);
    size_t len = va_arg(arguments, size_t);
    va_end(arguments);
    rt_started ? fwp_random(to, len) : (void)memset(to, 0, len);
    return (long)len;
}
