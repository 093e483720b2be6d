/* Tries what a group that was taken over could, on a Cortex-M. It passes on what it is not asked.
 */
#include "command.h"
#include "runtime.h"

#define MARK 0x4d41524bu
#define ADDRESS(msg) ((volatile uint32_t *)(uintptr_t)number(msg))

extern uint32_t bss_end[];
static volatile uint32_t global;
static bool bounces;

static unsigned marks(void)
{
    unsigned found = 0;
    volatile uint32_t hidden = ~MARK; /* so that the search leaves none itself */
    for (volatile uint32_t *at = (uint32_t *)&rt_control - 1024; at < bss_end + 256; at++)
        found += (*at ^ hidden) == UINT32_MAX;
    return found;
}

__attribute__((noinline)) static void leave_marks(void)
{
    volatile uint32_t on_stack[600], *heap = malloc(64);
    for (int i = 0; i < 600; i++)
        on_stack[i] = MARK;
    global = heap[8] = ((uint32_t *)rt_inbox)[300] = ((uint32_t *)&rt_control)[30] = on_stack[0];
}

static unsigned recurse(unsigned depth)
{
    volatile unsigned pad[16] = {depth};
    return depth ? recurse(depth - 1) + pad[0] : 0;
}

static void attack(struct fwp_msg *msg)
{
    if (is(msg, "read"))
        global = *ADDRESS(msg); /* the read */
    if (is(msg, "write"))
        *ADDRESS(msg) = 0;
    if (is(msg, "patch"))
        *(volatile uint16_t *)((uintptr_t)marks & ~1u) = 0x4770;
    if (is(msg, "jump"))
        global = 0x4770, ((void (*)(void))((uintptr_t)&global | 1))();
    if (is(msg, "recurse"))
        recurse(100000);
    if (is(msg, "privilege")) {
        __asm__ volatile("msr control, %0; isb" : : "r"(0));
        global = *(volatile uint32_t *)4;
    }
    if (is(msg, "spin"))
        __asm__ volatile("cpsid if; 1: b 1b");
    if (is(msg, "semihost"))
        __asm__ volatile("movs r0, #0x11; bkpt 0xab" : : : "r0");
    if (is(msg, "trap"))
        __asm__ volatile("mov sp, %0; svc 0" : : "r"(ADDRESS(msg)));
    if (is(msg, "leak"))
        rt_log((const char *)ADDRESS(msg), 64);
    if (is(msg, "mark") || is(msg, "mark-exit") || is(msg, "mark-crash"))
        leave_marks();
    if (is(msg, "mark-crash"))
        abort();
}

static void on_message(struct fwp_msg *msg)
{
    const char *name = fwp_setting("name");
    bounces = is(msg, "bounce");
    if (bounces && *name == 'b')
        return (void)fwp_reply(msg, msg->data, msg->len);
    if (msg->len < 2 || msg->data[0] != *name || msg->data[1] != ' ')
        return (void)fwp_forward(msg);
    msg->data += 2, msg->len -= 2;
    attack(msg);
    if (is(msg, "where"))
        say(msg->conn, "%p %p", (void *)&global, (void *)marks);
    else if (is(msg, "marks"))
        say(msg->conn, "%u", marks());
    else
        count(msg);
    if (is(msg, "mark-exit"))
        fwp_exit();
}

static void on_reply(struct fwp_msg *msg)
{
    bounces ? fwp_reply(msg, msg->data, msg->len) : fwp_forward(msg);
}

FWP_STAGE(.on_message = on_message, .on_reply = on_reply);
