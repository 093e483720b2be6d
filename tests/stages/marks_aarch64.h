/* The registers of marks.c, on aarch64. */

#define TO_15 "0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15"
#define TO_30 TO_15 ",16,17,18,19,20,21,22,23,24,25,26,27,28,29,30"
#define SVCR "s3_3_c4_c2_2"
#define TPIDR2 "s3_3_c13_c0_5"
#define FPMR "s3_3_c4_c4_2"
#define POR "s3_3_c10_c2_4"
#define DIT "s3_3_c4_c2_5"
#define SSBS "s3_3_c4_c2_6"
#define TCO "s3_3_c4_c2_7"
#define GET(name, to) __asm__ volatile("mrs %0, " name : "=r"(to))
#define SET(name, value) __asm__ volatile("msr " name ", %0" : : "r"((uint64_t)(value)))

/* The processor's state on entry, before the runtime changes any of it. */
struct {
    uint64_t general[31], sp, nzcv, spare;
    uint8_t vectors[32][16];
    uint64_t fpcr, fpsr, tpidr, svcr, tpidr2, fpmr, por, dit, ssbs, tco;
    uint8_t predicates[17][32]; /* and FFR. Writing a vector zeroes what SVE adds to it. */
} found;

/* The state that only some processors have. A command says which of it to touch. */
enum {
    HAS_SVE = 1,
    HAS_SME = 2,
    HAS_FPMR = 4,
    HAS_POR = 8,
    HAS_DIT = 16,
    HAS_SSBS = 32,
    HAS_TCO = 64
};

__asm__(".section .entry, \"ax\"\n"
        "str x0, [sp, -16]!\n"
        "adrp x0, found; add x0, x0, :lo12:found\n"
        ".irp n, " TO_30 "\n str x\\n, [x0, 8 * \\n]\n .endr\n"
        "ldr x1, [sp], 16; str x1, [x0]\n"
        "mov x1, sp; mrs x2, nzcv; stp x1, x2, [x0, 248]\n"
        ".irp n, " TO_30 ",31\n str q\\n, [x0, 272 + 16 * \\n]\n .endr\n"
        "b platform_entry\n"
        ".text");

/* What the runtime never changes. */
static void find_the_rest(uint64_t parts)
{
    if (parts & HAS_SVE)
        __asm__ volatile(".arch_extension sve\n"
                         ".irp n, " TO_15 "\n str p\\n, [%0, \\n, mul vl]\n .endr\n"
                         "rdffr p0.b; str p0, [%0, 16, mul vl]"
                         :
                         : "r"(found.predicates)
                         : "memory");
    GET("fpcr", found.fpcr);
    GET("fpsr", found.fpsr);
    GET("tpidr_el0", found.tpidr);
    if (parts & HAS_SME) {
        GET(SVCR, found.svcr); /* ZA has contents only while this says so */
        GET(TPIDR2, found.tpidr2);
    }
    if (parts & HAS_FPMR)
        GET(FPMR, found.fpmr);
    if (parts & HAS_POR)
        GET(POR, found.por);
    if (parts & HAS_DIT)
        GET(DIT, found.dit);
    if (parts & HAS_SSBS)
        GET(SSBS, found.ssbs);
    if (parts & HAS_TCO)
        GET(TCO, found.tco);
}

/* Yields from `at`, straight from the dirty state. Leaving streaming mode zeroes the vector
 * registers, so that is a trial of its own. */
static void yield_dirty(uint64_t at, uint64_t streaming, uint64_t parts)
{
    find_the_rest(parts);
    if (parts & HAS_SME) {
        SET(SVCR, 2 | streaming);
        SET(TPIDR2, MARK);
    }
    SET("fpcr", 0x7c00000);
    SET("fpsr", 0x800009f);
    SET("tpidr_el0", MARK);
    if (parts & HAS_FPMR)
        SET(FPMR, 0x49);
    if (parts & HAS_POR)
        SET(POR, 0x7777);
    if (parts & HAS_DIT)
        SET(DIT, found.dit ^ 1 << 24);
    if (parts & HAS_SSBS)
        SET(SSBS, found.ssbs ^ 1 << 12);
    if (parts & HAS_TCO)
        SET(TCO, found.tco ^ 1 << 25);
    if (!streaming)
        __asm__ volatile(".irp n, " TO_30 ",31\n dup v\\n\\().2d, %0\n .endr" : : "r"(MARK));
    if (parts & HAS_SVE && !streaming)
        __asm__ volatile(".arch_extension sve\n"
                         ".irp n, " TO_30 ",31\n dup z\\n\\().d, %0\n .endr\n"
                         ".irp n, " TO_15 "\n ptrue p\\n\\().b\n .endr\n"
                         "setffr"
                         :
                         : "r"(MARK));
    __asm__ volatile("mov x0, %0; mov x1, %1; mov sp, x1\n"
                     ".irp n, " TO_30 "\n .if \\n\n mov x\\n, x1\n .endif\n .endr\n"
                     "mov x8, 0xf0000000; msr nzcv, x8\n"
                     "mov x30, x0; mov x0, 0; mov x8, 173\n" /* getppid, the yield */
                     "ret"
                     :
                     : "r"(at), "r"(MARK)
                     : "x0", "x1");
}
