/* Builds the x86-64 page tables, and then starts the platform. map_memory runs on the boot page
 * tables, before the globals are at their addresses, so it may not use any. */
#include "../thread_pointer.h"
#include "machine.h"
#include <string.h>

/* The bits of a page table entry. */
#define PRESENT 0x61 /* with the accessed and dirty bits already set */
#define WRITE 2
#define USER 4
#define UNCACHED 0x10
#define NO_EXECUTE (1ull << 63)
#define TABLE_FLAGS 0x27 /* for an entry that points to a table: present, write, user, accessed */
#define ROUND_UP_TO_PAGE(size) (((size) + ABI_PAGE - 1) & -(uint64_t)ABI_PAGE)

/* Finds `name` on the kernel command line, and returns the number after the next `separator`; or 0
 * if the name is absent. */
static uint64_t boot_argument(const char *line, const char *name, char separator)
{
    const char *found = strstr(line, name);
    uint64_t value = 0;
    if (!found)
        return 0;
    /* Skip the separator and "0x". The digits are read by hand because strtoul would set errno. */
    for (found = strchr(found, separator) + 3; *found > ' ' && *found != ':'; found++)
        value = value * 16 + (*found <= '9' ? *found - '0' : (*found | 32) - 'a' + 10u);
    return value;
}

/* Maps the pages from `address` to `end`, onto physical memory from `frame` on. New tables are
 * taken from the unused physical memory at *next_table. */
static void map(uint64_t *next_table, uint64_t address, uint64_t end, uint64_t frame,
                uint64_t flags)
{
    for (; address < end; address += ABI_PAGE, frame += ABI_PAGE) {
        uint64_t *table = (uint64_t *)TOP_TABLE;
        for (int shift = 39; shift > 12; shift -= 9) {
            uint64_t *entry = &table[address >> shift & 511];
            if (!*entry) {
                *entry = *next_table | TABLE_FLAGS;
                *next_table += ABI_PAGE;
            }
            table = (uint64_t *)(*entry & -(uint64_t)ABI_PAGE);
        }
        table[address >> 12 & 511] = frame | flags | PRESENT;
    }
}

/* Called by ring0.S. Returns the offset of the network device's registers within their page. It
 * relies on memory being zero at boot. */
uint32_t map_memory(const char *command_line)
{
    uint64_t device = boot_argument(command_line, "virtio_mmio.device=", '@');
    uint64_t end = ROUND_UP_TO_PAGE((uintptr_t)rt_heap + boot_argument(command_line, "heap=", '='));
    uint64_t code = (uintptr_t)code_end, constants = (uintptr_t)constants_end;
    uint64_t next_table = physical((void *)end), stack = KERNEL_STACK - ABI_PAGE;
    map(&next_table, stack, KERNEL_STACK, stack, WRITE | NO_EXECUTE);
    map(&next_table, ABI_IMAGE, code, ABI_IMAGE, USER);
    map(&next_table, code, constants, code, USER | NO_EXECUTE);
    map(&next_table, ABI_STACK, end, constants, USER | WRITE | NO_EXECUTE);
    map(&next_table, DEVICE, DEVICE + ABI_PAGE, device & -(uint64_t)ABI_PAGE,
        USER | WRITE | NO_EXECUTE | UNCACHED);
    return device % ABI_PAGE;
}

uintptr_t link_program, link_stack = ABI_STACK;

/* map_memory has mapped the heap already, with the size from the command line. */
uint8_t *platform_heap(size_t size)
{
    (void)size;
    return rt_heap;
}

/* Called by ring0.S, in ring 3, once the new page tables are in use. */
_Noreturn void machine_start(uint32_t device_offset)
{
    net_start(device_offset);
    set_thread_pointer(); /* once, since a microVM keeps its registers */
    link_serve();
}
