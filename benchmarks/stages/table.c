/* Answers "1\n" if the pages that it writes to were fresh. With the setting `varies`, each client
 * writes to different ones. */
#include "table.h"
#include <fwp.h>

static bool varies;

static void on_init(void)
{
    fill_table(strtoul(fwp_setting("mebibytes"), NULL, 10));
    varies = fwp_setting("varies");
}

static void on_message(struct fwp_msg *msg)
{
    fwp_reply(msg, write_pages(varies ? fwp_now_ns() : 0) ? "1\n" : "0\n", 2);
}

FWP_STAGE(.on_init = on_init, .on_message = on_message);
