/* Counts in the instance, and tells the host in bulk. */
#include <fwp.h>
#include <stdlib.h>

#define REPORT_EVERY_NS 500000000
/* A pace that the host's allowance for counts keeps up with. */
#define REPORTS_PER_BATCH 256
#define BATCH_PAUSE_NS 10000000

/* A flow has one while it has something to tell. */
struct flow_stats {
    struct flow_stats *next;
    uint32_t conn; /* 0 once it has closed */
    uint64_t messages[2], bytes[2];
};

static struct flow_stats *first, **last = &first;

static bool report(struct flow_stats *stats)
{
    for (int direction = 0; direction < 2 && stats->conn; direction++) {
        if (stats->messages[direction] &&
            fwp_count(stats->conn, direction, stats->messages[direction],
                      stats->bytes[direction]) == FWP_FULL)
            return false;
        stats->messages[direction] = stats->bytes[direction] = 0;
    }
    return true;
}

static void on_timer(void)
{
    for (int n = 0; first && n < REPORTS_PER_BATCH && report(first); n++) {
        struct flow_stats *reported = first;
        fwp_set_context(reported->conn, NULL);
        first = reported->next;
        free(reported);
    }
    if (first)
        fwp_set_timer(BATCH_PAUSE_NS);
    else
        last = &first;
}

static void on_message(struct fwp_msg *msg)
{
    struct flow_stats *stats = fwp_context(msg->conn);
    if (!stats && (stats = calloc(1, sizeof *stats))) {
        if (!first)
            fwp_set_timer(REPORT_EVERY_NS);
        stats->conn = msg->conn;
        fwp_set_context(msg->conn, *last = stats);
        last = &stats->next;
    }
    if (stats)
        stats->messages[msg->direction]++, stats->bytes[msg->direction] += msg->len;
    else
        fwp_count(msg->conn, msg->direction, 1, msg->len);
    fwp_forward(msg);
}

static void on_close(uint32_t conn)
{
    struct flow_stats *stats = fwp_context(conn);
    if (stats)
        report(stats), stats->conn = 0;
}

FWP_STAGE(.on_message = on_message, .on_reply = on_message, .on_timer = on_timer,
          .on_close = on_close);
