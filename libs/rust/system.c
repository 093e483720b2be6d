/* What the Rust library asks of an operating system. */
#include "runtime.h"
#include <stdarg.h>
#include <string.h>
#include <sys/auxv.h>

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

#ifdef __aarch64__
/* Only ever AT_HWCAP, from which ring chooses its code. Linux answers the read of this register
 * with what all of the cores have. */
unsigned long getauxval(unsigned long entry)
{
    (void)entry;
    uint64_t features;
    __asm__("mrs %0, id_aa64isar0_el1" : "=r"(features));
    unsigned aes = features >> 4 & 15, sha2 = features >> 12 & 15;
    return HWCAP_ASIMD | (aes >= 1 ? HWCAP_AES : 0) | (aes >= 2 ? HWCAP_PMULL : 0) |
           (sha2 >= 1 ? HWCAP_SHA2 : 0) | (sha2 >= 2 ? HWCAP_SHA512 : 0);
}
#endif
