/* Chooses the fastest HMAC-SHA-256 that an x86-64 processor can run. The build compiles crypto.zig
 * once for each choice. */
#include "crypto.h"

#ifdef __x86_64__
#include <cpuid.h>

typeof(hmac_sha256) hmac_plain, hmac_with_avx2, hmac_with_sha;

static typeof(hmac_sha256) *choose(void)
{
    enum {
        XCR0_SSE_AND_AVX = 6,
        NEEDED_IN_LEAF_1 = bit_OSXSAVE | bit_AVX,
        NEEDED_IN_LEAF_7 = bit_AVX2 | bit_BMI2
    };
    unsigned eax, ebx, ecx, edx;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || (ecx & NEEDED_IN_LEAF_1) != NEEDED_IN_LEAF_1)
        return hmac_plain;
    __asm__("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
    if ((eax & XCR0_SSE_AND_AVX) != XCR0_SSE_AND_AVX ||
        !__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) ||
        (ebx & NEEDED_IN_LEAF_7) != NEEDED_IN_LEAF_7)
        return hmac_plain;
    return ebx & bit_SHA ? hmac_with_sha : hmac_with_avx2;
}

void hmac_sha256(uint8_t *out, const void *key, size_t key_len, const void *data, size_t len)
{
    static typeof(hmac_sha256) *chosen;
    if (!chosen)
        chosen = choose();
    chosen(out, key, key_len, data, len);
}
#endif
