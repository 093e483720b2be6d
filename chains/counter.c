#include <fwp.h>
#include <stdio.h>

static unsigned seen; /* an ordinary global, fresh for every client */

static void on_message(struct fwp_msg *msg)
{
    char line[16];
    fwp_reply(msg, line, snprintf(line, sizeof line, "%u\n", ++seen));
}

FWP_STAGE(.on_message = on_message);
