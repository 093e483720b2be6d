/* Answers with 32 bytes of ones from an AVX register, if the system says that AVX is turned on. */
#include <cpuid.h>
#include <fwp.h>

static void on_message(struct fwp_msg *msg)
{
    uint8_t ones[32] = {0};
    unsigned a, b, c, d;
    __cpuid(1, a, b, c, d);
    if (c & bit_OSXSAVE)
        __asm__("vcmptrueps %%ymm0, %%ymm0, %%ymm0; vmovups %%ymm0, %0" : "=m"(ones) : : "xmm0");
    fwp_reply(msg, ones, sizeof ones);
}

FWP_STAGE(.on_message = on_message);
