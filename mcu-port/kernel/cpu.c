/* ARMv7-M. The kernel runs in thread mode on the main stack, and a group unprivileged on the
 * process stack. Every exception in a group returns to the kernel, as if from the call that entered
 * it. */
#include "kernel.h"

#define SYST_CSR REGISTER(0xe000e010)
#define SYST_RVR REGISTER(0xe000e014)
#define SYST_CVR REGISTER(0xe000e018)
#define NVIC_ISER REGISTER(0xe000e100)
#define NVIC_ICER REGISTER(0xe000e180)
#define NVIC_ICPR REGISTER(0xe000e280)
#define AIRCR REGISTER(0xe000ed0c)
#define CFSR REGISTER(0xe000ed28)
#define MMFAR REGISTER(0xe000ed34)
#define BFAR REGISTER(0xe000ed38)
#define MPU_TYPE REGISTER(0xe000ed90)
#define MPU_CTRL REGISTER(0xe000ed94)
#define MPU_RBAR REGISTER(0xe000ed9c)
#define MPU_RASR REGISTER(0xe000eda0)

extern uint8_t stack_top[], data_start[], data_end[], data_in_flash[], bss_end[];

_Noreturn void cpu_reset(void)
{
    memcpy(data_start, data_in_flash, (size_t)(data_end - data_start));
    memset(data_end, 0, (size_t)(bss_end - data_end));
    board_start();
    if ((MPU_TYPE >> 8 & 0xff) < 8)
        halt("the processor has no MPU with 8 regions");
    kernel_main();
}

__attribute__((used)) static _Noreturn void panic(void)
{
    print("error: the kernel has faulted, and starts again\n");
    AIRCR = 0x05fa0004;
    for (;;)
        ;
}

__attribute__((naked)) static void exception(void)
{
    __asm__("   mrs r2, ipsr\n"
            "   tst lr, #4\n"
            "   bne 1f\n"
            /* From the kernel: a late tick, a fault, or cpu_enter. */
            "   cmp r2, #15\n"
            "   it eq\n"
            "   bxeq lr\n"
            "   cmp r2, #11\n"
            "   bne panic\n"
            "   ldr r0, [sp]\n"
            "   push {r4-r11}\n"
            "   ldm r0, {r1, r4-r11}\n"
            "   msr psp, r1\n"
            "   movs r1, #1\n"
            "   b 2f\n"
            /* From a group. If its call could not be stacked, that is still pending, and would pass
             * for the kernel's. */
            "1: ldr r0, =0xe000ed24\n"
            "   ldr r1, [r0]\n"
            "   bic r1, #0xf000\n"
            "   str r1, [r0]\n"
            "   dsb\n"
            "   ldr r0, [sp, #32]\n"
            "   mrs r1, psp\n"
            "   stm r0, {r1, r4-r11}\n"
            "   pop {r4-r11}\n"
            "   str r2, [sp]\n"
            "   movs r1, #0\n"
            "2: msr control, r1\n"
            "   eor lr, #4\n"
            "   bx lr\n"
            "   .ltorg\n");
}

__attribute__((section(".vectors"), used)) static const void *const vectors[16] = {
    stack_top, cpu_reset, panic, [3 ... 15] = exception};

int cpu_enter(struct context *context)
{
    register uintptr_t r0 __asm__("r0") = (uintptr_t)context;
    __asm__ volatile("svc 0" : "+r"(r0) : : "memory");
    return (int)r0;
}

void cpu_protect(const struct group *group)
{
    MPU_CTRL = 0;
    for (int i = 0; i < 8; i++) {
        MPU_RBAR = group->regions[i][0];
        MPU_RASR = group->regions[i][1];
    }
    MPU_CTRL = 5; /* on, and the rest is the kernel's */
    __asm__ volatile("dsb; isb" : : : "memory");
}

/* Faults are not enabled singly, so each comes as a hard fault. */
const char *cpu_fault(uint32_t *address)
{
    uint32_t status = CFSR;
    *address = status & 0x80 ? MMFAR : status & 0x8000 ? BFAR : 0;
    CFSR = status;
    return status & 0x1818   ? "overflowed its stack"
           : status & 0xffff ? "made a forbidden memory access"
                             : "ran an illegal instruction";
}

void cpu_tick(bool is_on)
{
    SYST_RVR = CLOCK_HZ / 1000;
    SYST_CVR = 0;
    SYST_CSR = is_on ? 7 : 0;
}

void cpu_wait(uint32_t interrupts)
{
    __asm__ volatile("cpsid i" : : : "memory");
    NVIC_ISER = interrupts;
    __asm__ volatile("dsb; wfi" : : : "memory");
    NVIC_ICER = interrupts;
    NVIC_ICPR = interrupts;
    __asm__ volatile("dsb; isb; cpsie i" : : : "memory");
}
