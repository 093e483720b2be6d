/* The `unikraft` platform: a static PIE for Unikraft's binary-compatibility kernel, which loads the
 * program but does not relocate it. The only system calls are for one UDP socket, which carries the
 * link to the host (link.h), for memory, and for the thread pointer. */
#include "../link/link.h"
#include "../thread_pointer.h"
#include <elf.h>
#include <netinet/in.h>
#include <sys/mman.h>
#include <sys/syscall.h>

/* The stack's guard. Stages are compiled to touch every page of a large frame. */
#define GUARD_SIZE (16 * ABI_PAGE)
#define ARCH_SET_FS 0x1002

struct abi_control rt_control;
_Alignas(ABI_SLOT) uint8_t rt_inbox[ABI_RING_SLOTS * ABI_SLOT],
    rt_outbox[ABI_RING_SLOTS * ABI_SLOT];
uintptr_t link_program, link_stack;

static long udp_socket;
static struct sockaddr_in host;

static long system_call(long number, long a, long b, long c, long d, long e, long f)
{
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
}

/* Returns a system call's result; or, if the call failed, prints the message and crashes. */
static long check(long result, const char *message)
{
    if (result < 0) {
        system_call(SYS_write, 1, (long)message, (long)__builtin_strlen(message), 0, 0, 0);
        __builtin_trap();
    }
    return result;
}

static uintptr_t map(uintptr_t at, size_t size, int protection)
{
    long flags = MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0);
    long mapped = system_call(SYS_mmap, (long)at, (long)size, protection, flags, -1, 0);
    return (uintptr_t)check(mapped, "edgectl: the kernel gave no memory\n");
}

size_t wire_receive(struct datagram *datagram)
{
    long len;
    do {
        socklen_t size = sizeof host;
        len = system_call(SYS_recvfrom, udp_socket, (long)datagram, sizeof *datagram, 0,
                          (long)&host, (long)&size);
    } while (len < 0);
    return (size_t)len;
}

void wire_send(const struct datagram *datagram, size_t len)
{
    while (system_call(SYS_sendto, udp_socket, (long)datagram, (long)len, 0, (long)&host,
                       sizeof host) < 0)
        system_call(SYS_sched_yield, 0, 0, 0, 0, 0, 0);
}

/* Maps the heap, with a guard page after it. */
uint8_t *platform_heap(size_t size)
{
    size = (size + ABI_PAGE - 1) & -(size_t)ABI_PAGE;
    return (uint8_t *)map(map(0, size + ABI_PAGE, PROT_NONE), size, PROT_READ | PROT_WRITE);
}

_Noreturn static void on_empty_stack(void (*function)(void))
{
    __asm__ volatile("mov %1, %%rsp; xor %%ebp, %%ebp; call *%0"
                     :
                     : "a"(function), "c"(link_stack + LINK_STACK_SIZE));
    __builtin_unreachable();
}

void platform_yield(void)
{
    on_empty_stack(link_yield);
}

/* After a fault only the kernel runs, so the host gets only the output that was sent before. */
void platform_checkpoint(void)
{
    link_checkpoint();
}

/* Sets CR0.WP if the program runs in ring 0, which without that bit may write to read-only pages.
 * Not every version of the kernel sets it. */
static void enforce_read_only(void)
{
    uint64_t value;
    __asm__("mov %%cs, %0" : "=r"(value));
    if (value % 4 == 0) /* the privilege level */
        __asm__ volatile("mov %%cr0, %0; or $0x10000, %0; mov %0, %%cr0" : "=r"(value));
}

/* Moves the globals to fresh pages at the same addresses. The kernel loads them executable, and not
 * every version of it takes that permission away. */
static void remap_globals(void)
{
    __attribute__((visibility("hidden"))) extern char constants_end[], data_end[], bss_end[];
    size_t len = (size_t)(data_end - constants_end);
    void *copy = (void *)map(0, len, PROT_READ | PROT_WRITE);
    __builtin_memcpy(copy, constants_end, len);
    map((uintptr_t)constants_end, (size_t)(bss_end - constants_end), PROT_READ | PROT_WRITE);
    __builtin_memcpy(constants_end, copy, len);
    system_call(SYS_munmap, (long)copy, (long)len, 0, 0, 0, 0);
}

__attribute__((used)) _Noreturn static void start(void)
{
    __attribute__((visibility("hidden"))) extern char __ehdr_start[];
    __attribute__((visibility("hidden"))) extern const Elf64_Rela relocations[], relocations_end[];
    remap_globals();
    link_program = (uintptr_t)__ehdr_start;
    for (const Elf64_Rela *relocation = relocations; relocation < relocations_end; relocation++)
        *(volatile uintptr_t *)(link_program + relocation->r_offset) =
            link_program + (uintptr_t)relocation->r_addend;
    enforce_read_only();
    if (has_thread_locals()) {
        fill_thread_control_block();
        check(system_call(SYS_arch_prctl, ARCH_SET_FS, (long)thread_pointer, 0, 0, 0, 0),
              "edgectl: cannot set the thread pointer\n");
    }

    uintptr_t guard = map(0, GUARD_SIZE + LINK_STACK_SIZE, PROT_NONE);
    link_stack = map(guard + GUARD_SIZE, LINK_STACK_SIZE, PROT_READ | PROT_WRITE);
    struct sockaddr_in address = {.sin_family = AF_INET,
                                  .sin_port = __builtin_bswap16(ABI_LINK_PORT)};
    udp_socket =
        check(system_call(SYS_socket, AF_INET, SOCK_DGRAM, 0, 0, 0, 0), "edgectl: no UDP socket\n");
    check(system_call(SYS_bind, udp_socket, (long)&address, sizeof address, 0, 0, 0),
          "edgectl: cannot bind\n");
    on_empty_stack(link_serve);
}

__attribute__((naked, section(".entry"))) void platform_entry(void)
{
    __asm__("and $-16, %rsp; call start");
}
