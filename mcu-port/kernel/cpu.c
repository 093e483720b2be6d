/* The processor, an ARMv7-M: reset, exceptions, the MPU and sleep. The kernel runs in thread mode
 * on the main stack, and a group runs unprivileged on the process stack. Every exception in a group
 * returns to the kernel, as if from the call of cpu_enter that entered the group. */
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

#define SYST_RUN 7             /* enabled, with its interrupt, on the processor's clock */
#define AIRCR_RESET 0x05fa0004 /* the register's key, and SYSRESETREQ */
#define CFSR_MMFAR_VALID 0x80
#define CFSR_BFAR_VALID 0x8000
#define CFSR_STACKING 0x1818 /* a fault while pushing or popping an exception's frame */
#define CFSR_MEMORY_OR_BUS 0xffff
#define MPU_ENABLE 1
#define MPU_PRIVDEFENA 4 /* the kernel may use whatever no region covers */

extern uint8_t stack_top[], data_start[], data_end[], data_in_flash[], bss_end[];

_Noreturn void cpu_reset(void)
{
    memcpy(data_start, data_in_flash, (size_t)(data_end - data_start));
    memset(data_end, 0, (size_t)(bss_end - data_end));
    board_start();
    if ((MPU_TYPE >> 8 & 0xff) < MPU_REGIONS)
        halt("the processor has no MPU with 8 regions");
    kernel_main();
}

__attribute__((used)) static _Noreturn void panic(void)
{
    print("error: the kernel has faulted, and starts again\n");
    AIRCR = AIRCR_RESET;
    for (;;)
        ;
}

/* The handler of every exception, which switches between the kernel and a group. Bit 2 of lr says
 * which stack was in use, and so who was running. The kernel's r0, stacked on the main stack, holds
 * the struct context on the way in and gets the exception's number on the way back. */
__attribute__((naked)) static void exception(void)
{
    __asm__("   mrs r2, ipsr\n"
            "   tst lr, #4\n"
            "   bne 1f\n"
            /* From the kernel: ignore a late tick, panic on a fault, and for cpu_enter's `svc` load
             * the group's registers and drop privilege. */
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
            /* From a group. First clear the pending bits in SHCSR: if the group's `svc` could not
             * be stacked it is still pending, and would be taken for the kernel's. Then save the
             * group's registers, and restore the kernel's and its privilege. */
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
    for (int i = 0; i < MPU_REGIONS; i++) {
        MPU_RBAR = group->regions[i].base;
        MPU_RASR = group->regions[i].attributes;
    }
    MPU_CTRL = MPU_ENABLE | MPU_PRIVDEFENA;
    __asm__ volatile("dsb; isb" : : : "memory");
}

/* The separate fault exceptions are not enabled, so each fault comes as a hard fault, and CFSR
 * tells them apart. */
const char *cpu_fault(uint32_t *address)
{
    uint32_t status = CFSR;
    if (status & CFSR_MMFAR_VALID)
        *address = MMFAR;
    else if (status & CFSR_BFAR_VALID)
        *address = BFAR;
    else
        *address = 0;
    CFSR = status; /* writing its bits back clears them */
    if (status & CFSR_STACKING)
        return "overflowed its stack";
    if (status & CFSR_MEMORY_OR_BUS)
        return "made a forbidden memory access";
    return "ran an illegal instruction";
}

void cpu_tick(bool is_on)
{
    SYST_RVR = CLOCK_HZ / 1000;
    SYST_CVR = 0;
    SYST_CSR = is_on ? SYST_RUN : 0;
}

/* Interrupts stay masked throughout, so one that is raised ends the `wfi` but runs no handler. */
void cpu_wait(uint32_t interrupts)
{
    __asm__ volatile("cpsid i" : : : "memory");
    NVIC_ISER = interrupts;
    __asm__ volatile("dsb; wfi" : : : "memory");
    NVIC_ICER = interrupts;
    NVIC_ICPR = interrupts;
    __asm__ volatile("dsb; isb; cpsie i" : : : "memory");
}
