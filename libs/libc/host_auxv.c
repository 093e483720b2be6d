/* getauxval, from which libraries learn the page size and, on Arm, the processor's features. */
#include "runtime.h"
#include <errno.h>
#include <sys/auxv.h>

#ifdef __aarch64__
/* Linux emulates the read of the feature register, and answers with the features that all cores
 * have. */
static unsigned long processor_features(void)
{
    uint64_t features;
    __asm__("mrs %0, id_aa64isar0_el1" : "=r"(features));
    unsigned aes = features >> 4 & 15, sha2 = features >> 12 & 15;
    return HWCAP_FP | HWCAP_ASIMD | (aes >= 1 ? HWCAP_AES : 0) | (aes >= 2 ? HWCAP_PMULL : 0) |
           (sha2 >= 1 ? HWCAP_SHA2 : 0) | (sha2 >= 2 ? HWCAP_SHA512 : 0);
}
#endif

unsigned long getauxval(unsigned long entry)
{
    if (entry == AT_PAGESZ)
        return ABI_PAGE;
#ifdef __aarch64__
    if (entry == AT_HWCAP)
        return processor_features();
#endif
    errno = ENOENT;
    return 0;
}

/* The name that musl uses inside. */
unsigned long __getauxval(unsigned long) __attribute__((alias("getauxval")));
