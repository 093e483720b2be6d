#include <fwp.h>

static const double numbers[] = {ZERO, ZEROS, HEX, LEADING, HALF, TINY, UNSIGNED, NO};
static const char texts[] = QUOTED DIGITS TEXT;

static void on_message(struct fwp_msg *msg)
{
    fwp_log("%g %s", numbers[msg->len % (sizeof numbers / sizeof *numbers)], texts);
    fwp_forward(msg);
}

FWP_STAGE(.on_message = on_message);
