/* For the runtime's dispatch.c: clang lacks these two built-in functions on aarch64. */

/* Their buffer is too small for the registers that a call preserves, so it points to a larger one,
 * which lasts to the end of the statement. */
#define __builtin_setjmp(buffer) keep_registers((buffer)[0] = (unsigned long[21]){0})
#define __builtin_longjmp(buffer, one) return_again((buffer)[0])

#define EACH_PAIR(move)                                                                            \
    move " x19, x20, [x0]\n" move " x21, x22, [x0, 16]\n" move " x23, x24, [x0, 32]\n" move        \
         " x25, x26, [x0, 48]\n" move " x27, x28, [x0, 64]\n" move " x29, x30, [x0, 80]\n" move    \
         " d8, d9, [x0, 96]\n" move " d10, d11, [x0, 112]\n" move " d12, d13, [x0, 128]\n" move    \
         " d14, d15, [x0, 144]\n"

__attribute__((naked, returns_twice)) static int keep_registers(void *to)
{
    __asm__(EACH_PAIR("stp") "mov x1, sp; str x1, [x0, 160]; mov w0, 0; ret");
}

__attribute__((naked, noreturn)) static void return_again(void *from)
{
    __asm__(EACH_PAIR("ldp") "ldr x1, [x0, 160]; mov sp, x1; mov w0, 1; ret");
}
