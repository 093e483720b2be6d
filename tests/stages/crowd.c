/* Fills the outbox, and only then shows each connection to the next group. */
#include <fwp.h>

static void on_open(uint32_t conn)
{
    (void)conn;
    fwp_hold_open();
}

static void on_message(struct fwp_msg *msg)
{
    static const char filling[1000];
    for (int n = 0; n < 60; n++)
        fwp_reply(msg, filling, sizeof filling);
    fwp_open(msg->conn, FWP_PAIRS("fact", "long enough for its opening to take a few slots"));
    fwp_forward(msg);
}

FWP_STAGE(.on_open = on_open, .on_message = on_message);
