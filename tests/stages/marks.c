/* Leaves marks in memory and in every register that it can, and reports what it found there. */
#include "command.h"
#include <runtime.h>

#define MARK 0x4b52414d4b52414dULL /* "MARKMARK" */

#ifdef __aarch64__
#include "marks_aarch64.h"
#else
#include "marks_x86_64.h"
#endif

/* A message is a command letter, seven spare bytes, and 64-bit arguments. */
static void on_message(struct fwp_msg *msg)
{
    uint64_t arguments[200] = {0}, marks = 0;
    size_t count = msg->len / 8 - 1;
    memcpy(arguments, msg->data + 8, count * 8);
    switch (msg->data[0]) {
    case 'r':
#ifdef __aarch64__
        find_the_rest(arguments[0]);
#endif
        fwp_reply(msg, &found, sizeof found);
        break;
    case 'm':
        for (size_t i = 0; i < count; i++)
            *(volatile uint64_t *)arguments[i] = MARK;
        __attribute__((fallthrough)); /* at once, before parking can drop any */
    case 'l':                         /* looks through whole pages */
        for (size_t i = 0; i < count; i++)
            for (size_t at = 0; at < ABI_PAGE; at += 8)
                marks += !memcmp((char *)(arguments[i] & -ABI_PAGE) + at, "MARKMARK", 8);
        say(msg->conn, "%lu", marks);
        break;
    case 'x':
        say(msg->conn, "leaving");
        rt_inbox_release();
        rt_outbox_put((struct abi_header){.event = ABI_EVENT_EXIT}, NULL);
        yield_dirty(arguments[0], arguments[1], arguments[2]);
    }
}

#ifdef __aarch64__
FWP_STAGE(.on_message = on_message);
#else
FWP_STAGE(.on_init = on_init, .on_message = on_message);
#endif
