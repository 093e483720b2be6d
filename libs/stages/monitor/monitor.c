/* Counts in the instance, and tells the host in bulk. */
#include <fwp.h>
#include <stdlib.h>

#define EVERY_NS 500000000
/* A pace that the host's allowance for counts keeps up with. */
#define AT_ONCE 256
#define PAUSE_NS 10000000

/* A flow has one while it has something to tell. */
struct tally {
    struct tally *next;
    uint32_t conn; /* 0 once it has closed */
    uint64_t messages[2], bytes[2];
};

static struct tally *first, **last = &first;

static bool tell(struct tally *it)
{
    for (int way = 0; way < 2 && it->conn; way++) {
        if (it->messages[way] &&
            fwp_count(it->conn, way, it->messages[way], it->bytes[way]) == FWP_FULL)
            return false;
        it->messages[way] = it->bytes[way] = 0;
    }
    return true;
}

static void on_timer(void)
{
    for (int n = 0; first && n < AT_ONCE && tell(first); n++) {
        struct tally *told = first;
        fwp_set_context(told->conn, NULL);
        first = told->next;
        free(told);
    }
    if (first)
        fwp_set_timer(PAUSE_NS);
    else
        last = &first;
}

static void on_message(struct fwp_msg *msg)
{
    struct tally *it = fwp_context(msg->conn);
    if (!it && (it = calloc(1, sizeof *it))) {
        if (!first)
            fwp_set_timer(EVERY_NS);
        it->conn = msg->conn;
        fwp_set_context(msg->conn, *last = it);
        last = &it->next;
    }
    if (it)
        it->messages[msg->direction]++, it->bytes[msg->direction] += msg->len;
    else
        fwp_count(msg->conn, msg->direction, 1, msg->len);
    fwp_forward(msg);
}

static void on_close(uint32_t conn)
{
    struct tally *it = fwp_context(conn);
    if (it)
        tell(it), it->conn = 0;
}

FWP_STAGE(.on_message = on_message, .on_reply = on_message, .on_timer = on_timer,
          .on_close = on_close);
