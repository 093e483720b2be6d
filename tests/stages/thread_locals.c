/* Counts messages in thread-local variables, which init has already changed. */
#include "command.h"

#ifdef ZEROS_ONLY /* so that the image has .tbss but no .tdata */
static _Thread_local int seen;
#else
static _Thread_local int seen = 30;
#endif
static _Thread_local _Alignas(128) char letters[5000];
static volatile char globals[256];

static void on_init(void)
{
    seen += 10;
}

static void on_message(struct fwp_msg *msg)
{
    char *volatile at = letters;
    int stray = at[0] != at[sizeof letters - 1];
    memset(at, 'a' + seen++ % 10, sizeof letters);
    for (size_t i = 0; i < sizeof globals; i++)
        stray |= globals[i];
    say(msg->conn, "%d %c %d %d", seen, at[99], (int)((uintptr_t)at % 128), stray);
}

FWP_STAGE(.on_init = on_init, .on_message = on_message);
