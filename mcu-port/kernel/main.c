/* The kernel's start-up checks and its main loop. It sleeps whenever the link has no input. */
#include "kernel.h"

void kernel_main(void)
{
    if (CAPLETS_GROUP >= 0 && !board_wall_ns)
        halt("`caplets` needs the time, and the board has no clock");
    if (CAPLETS_GROUP >= 0 && !ledger_start())
        halt("the ledger of spent and revoked tokens is damaged, newer, or cannot be stored");
    for (int group = 0; group < GROUPS; group++)
        if (!instance_init(group))
            halt("a stage failed in its init");
    link_power(true);
    print("ready\n");
    for (;;) {
        uint64_t next_ns = earlier(clients_maintain(), gateway_maintain());
        next_ns = earlier(next_ns, console_maintain());
        if (!gateway_receive())
            board_sleep(next_ns);
    }
}
