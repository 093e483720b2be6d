/* Stands in for the few calls that the Rust library's dependencies make to an operating system. */
#include "runtime.h"
#include <stdarg.h>
#include <string.h>
#include <sys/auxv.h>

/* The only system call made is `getrandom`. In on_init, which may have no random bytes, it gives
 * zeros. That is safe because the one use there is to hedge ECDSA's nonces, which also draw on the
 * key and on fresh bytes for each signature. */
long syscall(long number, ...)
{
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

#ifdef __aarch64__
/* The only entry asked for is AT_HWCAP, from which the `ring` crate chooses its code. Linux
 * emulates the read of the feature register, and answers with the features that all cores have. */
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
