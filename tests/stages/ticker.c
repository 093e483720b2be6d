/* After a client's first message, sends it 1, 2, 3 and so on unasked, for some minutes. */
#include <fwp.h>
#include <stdio.h>

#define PERIOD_NS 20000000
#define TICKS 10000

static uint32_t client;
static unsigned sent;

static void tick(void)
{
    char text[16];
    fwp_send(client, FWP_REPLY, text, (size_t)sprintf(text, "%u", ++sent));
    if (sent < TICKS)
        fwp_set_timer(PERIOD_NS);
}

static void on_message(struct fwp_msg *msg)
{
    client = msg->conn;
    tick();
}

FWP_STAGE(.on_message = on_message, .on_timer = tick);
