/* Builds the page tables. It runs before there are any globals. */
#include "machine.h"
#include <string.h>

#define PRESENT 0x61 /* and accessed and dirty */
#define WRITE 2
#define USER 4
#define UNCACHED 0x10
#define NO_EXECUTE (1ull << 63)
#define PAGES(size) (((size) + ABI_PAGE - 1) & -(uint64_t)ABI_PAGE)

/* The number that follows `name` and then the character `then` on the command line. */
static uint64_t argument(const char *line, const char *name, char then)
{
    const char *found = strstr(line, name);
    uint64_t value = 0;
    if (!found)
        return 0;
    /* Always hexadecimal, and read by hand because strtoul would set errno. */
    for (found = strchr(found, then) + 3; *found > ' ' && *found != ':'; found++)
        value = value * 16 + (*found <= '9' ? *found - '0' : (*found | 32) - 'a' + 10u);
    return value;
}

static void map(uint64_t *spare, uint64_t address, uint64_t end, uint64_t to, uint64_t flags)
{
    for (; address < end; address += ABI_PAGE, to += ABI_PAGE) {
        uint64_t *table = (uint64_t *)TOP_TABLE;
        for (int shift = 39; shift > 12; shift -= 9) {
            uint64_t *entry = &table[address >> shift & 511];
            if (!*entry) {
                *entry = *spare | 0x27;
                *spare += ABI_PAGE;
            }
            table = (uint64_t *)(*entry & -(uint64_t)ABI_PAGE);
        }
        table[address >> 12 & 511] = to | flags | PRESENT;
    }
}

/* Returns where in its page the device's registers start. Memory is zero at boot. */
uint32_t map_memory(const char *command_line)
{
    uint64_t device = argument(command_line, "virtio_mmio.device=", '@');
    uint64_t end = PAGES((uintptr_t)rt_heap + argument(command_line, "heap=", '='));
    uint64_t code = (uintptr_t)code_end, constants = (uintptr_t)constants_end;
    uint64_t spare = physical((void *)end), stack = KERNEL_STACK - ABI_PAGE;
    map(&spare, stack, KERNEL_STACK, stack, WRITE | NO_EXECUTE);
    map(&spare, ABI_IMAGE, code, ABI_IMAGE, USER);
    map(&spare, code, constants, code, USER | NO_EXECUTE);
    map(&spare, ABI_STACK, end, constants, USER | WRITE | NO_EXECUTE);
    map(&spare, DEVICE, DEVICE + ABI_PAGE, device & -(uint64_t)ABI_PAGE,
        USER | WRITE | NO_EXECUTE | UNCACHED);
    return device % ABI_PAGE;
}

uintptr_t link_program, link_stack = ABI_STACK;

/* The command line sized the memory for it. */
uint8_t *platform_heap(size_t size)
{
    (void)size;
    return rt_heap;
}

_Noreturn void machine_start(uint32_t device_offset)
{
    net_start(device_offset);
    link_serve();
}
