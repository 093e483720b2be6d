/* Chooses the fastest SHA-256 that an x86-64 processor has. */
#include "crypto.h"

#ifdef __x86_64__
#include <cpuid.h>

typeof(hmac_sha256) hmac_plain, hmac_with_avx2, hmac_with_sha;

static typeof(hmac_sha256) *choose(void)
{
    enum {
        SAVES_AVX = 6,
        OF_LEAF_1 = bit_OSXSAVE | bit_AVX,
        OF_LEAF_7 = bit_AVX2 | bit_BMI2
    };
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & OF_LEAF_1) != OF_LEAF_1)
        return hmac_plain;
    __asm__("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    if ((a & SAVES_AVX) != SAVES_AVX || !__get_cpuid_count(7, 0, &a, &b, &c, &d) ||
        (b & OF_LEAF_7) != OF_LEAF_7)
        return hmac_plain;
    return b & bit_SHA ? hmac_with_sha : hmac_with_avx2;
}

void hmac_sha256(uint8_t *out, const void *key, size_t key_len, const void *data, size_t len)
{
    static typeof(hmac_sha256) *chosen;
    if (!chosen)
        chosen = choose();
    chosen(out, key, key_len, data, len);
}
#endif
