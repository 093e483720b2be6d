/* The registers of marks.c, on x86-64. */

#include <cpuid.h>

/* Parts of the extended state, by their bits in XCR0. */
enum {
    FIRST_AFTER_AVX = 3,
    MPX_CONFIG = 4,
    PKRU = 9,
    TILE_CONFIG = 17,
    TILE_DATA = 18
};
#define XSAVE_SIZE 16384

/* The processor's state on entry, before the runtime changes any of it. */
struct {
    uint64_t general[16], flags, fs_base, gs_base, pkru;
    uint16_t segments[4];
    _Alignas(64) uint8_t extended[XSAVE_SIZE];
} found;

/* Whether to touch the state that only some processors have. */
bool has_pkru, has_avx;

__asm__(".section .entry, \"ax\"\n"
        ".set at, 0\n"
        ".irp r, rax,rbx,rcx,rdx,rsi,rdi,rbp,rsp,r8,r9,r10,r11,r12,r13,r14,r15\n"
        "mov %\\r, found+at(%rip)\n"
        ".set at, at+8\n"
        ".endr\n"
        "pushfq; popq found+128(%rip)\n"
        "rdfsbase %rax; mov %rax, found+136(%rip)\n"
        "rdgsbase %rax; mov %rax, found+144(%rip)\n"
        "mov %ds, found+160(%rip); mov %es, found+162(%rip)\n"
        "mov %fs, found+164(%rip); mov %gs, found+166(%rip)\n"
        /* Every part but PKRU, which is read below, and the tiles, which need permission. */
        "mov $~(1 << 9 | 1 << 18), %eax; mov $-1, %edx; xsave found+192(%rip)\n"
        "cmpb $0, has_pkru(%rip); je platform_entry\n"
        "xor %ecx, %ecx; rdpkru; mov %rax, found+152(%rip)\n"
        "jmp platform_entry\n"
        ".text");

/* Fills each further part of the extended state that is turned on, whatever it may be. */
static void dirty_other_parts(void)
{
    static _Alignas(64) uint8_t area[XSAVE_SIZE];
    uint32_t low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    uint64_t parts = ((uint64_t)high << 32 | low) & -(1ull << FIRST_AFTER_AVX) &
                     ~(1ull << MPX_CONFIG | 1ull << PKRU | 1ull << TILE_DATA);
    for (unsigned part = 0; part < 64; part++) {
        unsigned size, offset, flags, unused;
        if (!(parts >> part & 1))
            continue;
        __cpuid_count(0xd, part, size, offset, flags, unused);
        if (part == TILE_CONFIG) {
            area[offset] = 1; /* the palette; the processor ignores an invalid configuration */
            area[offset + 16] = 64; /* the first tile's bytes in a row */
            area[offset + 48] = 16; /* its rows */
        } else {
            memset(area + offset, 'M', size);
        }
    }
    memcpy(area + 512, &parts, sizeof parts);
    __asm__ volatile("xrstor %0" : : "m"(area), "a"((uint32_t)parts), "d"((uint32_t)(parts >> 32)));
}

/* Yields from `at` with these flags, straight from the dirty state. */
static void yield_dirty(uint64_t at, uint64_t flags, uint64_t selector)
{
    uint32_t mxcsr = 0x7f80;
    uint16_t x87_control = 0x0c7f;
    dirty_other_parts();
    __asm__ volatile("ldmxcsr %0; fldcw %1; fldpi" : : "m"(mxcsr), "m"(x87_control));
    __asm__ volatile(".irp r, ds,es,fs,gs\n mov %k0, %%\\r\n .endr" : : "r"(selector));
    __asm__ volatile("wrfsbase %0; wrgsbase %0" : : "r"(MARK >> 20));
    if (has_pkru)
        __asm__ volatile("wrpkru" : : "a"(0x4d415200), "c"(0), "d"(0));
    __asm__ volatile(".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n"
                     "movq %2, %%xmm\\n\n"
                     "cmpb $0, has_avx(%%rip); je 1f\n"
                     "vinsertf128 $1, %%xmm\\n, %%ymm\\n, %%ymm\\n\n"
                     "1:\n"
                     ".endr\n"
                     "test $0x100, %1; jz 2f\n"
                     /* Only iret can start single-stepping at the yield itself. */
                     "mov %%ss, %%eax; push %%rax; push %%rsp; push %1\n"
                     "mov %%cs, %%eax; push %%rax\n"
                     "2: push %0; push %1\n"
                     ".irp r, rsi,rbp,rdx,r8,r9,r10,r11,r12,r13,r14,r15,rbx\n"
                     "mov %2, %%\\r\n"
                     ".endr\n"
                     "xor %%edi, %%edi; mov $110, %%eax\n" /* the yield is getppid */
                     "testw $0x100, (%%rsp); jnz 3f\n"
                     "popfq; ret\n"
                     "3: add $8, %%rsp; iretq"
                     :
                     : "S"(at), "d"(flags), "c"(MARK));
}

static void on_init(void)
{
    has_pkru = *fwp_setting("pkru") == '1';
    has_avx = *fwp_setting("avx") == '1';
}
