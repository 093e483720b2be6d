/* __builtin_setjmp and __builtin_longjmp for the runtime's dispatch.c, since clang lacks them on
 * aarch64. */

/* The built-in functions' buffer of five words is too small for the callee-saved registers. So its
 * first word points to a larger buffer, which lasts to the end of the `if` that calls
 * __builtin_setjmp. */
#define __builtin_setjmp(buffer) save_registers((buffer)[0] = (unsigned long[21]){0})
#define __builtin_longjmp(buffer, one) restore_registers((buffer)[0])

/* Applies `stp` or `ldp` to all the callee-saved registers. */
#define EACH_PAIR(move)                                                                            \
    move " x19, x20, [x0]\n" move " x21, x22, [x0, 16]\n" move " x23, x24, [x0, 32]\n" move        \
         " x25, x26, [x0, 48]\n" move " x27, x28, [x0, 64]\n" move " x29, x30, [x0, 80]\n" move    \
         " d8, d9, [x0, 96]\n" move " d10, d11, [x0, 112]\n" move " d12, d13, [x0, 128]\n" move    \
         " d14, d15, [x0, 144]\n"

__attribute__((naked, returns_twice)) static int save_registers(void *to)
{
    __asm__(EACH_PAIR("stp") "mov x1, sp; str x1, [x0, 160]; mov w0, 0; ret");
}

__attribute__((naked, noreturn)) static void restore_registers(void *from)
{
    __asm__(EACH_PAIR("ldp") "ldr x1, [x0, 160]; mov sp, x1; mov w0, 1; ret");
}
