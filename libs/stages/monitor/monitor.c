/* The `monitor` stage: counts each flow's messages and bytes for `edgectl flows`. A report to the
 * host costs as much as a send, so the counts gather in the instance and a timer reports them. */
#include <fwp.h>
#include <stdlib.h>

#define REPORT_EVERY_NS 500000000
/* Reports go in batches, at a pace that stays within the host's rate limit on counts. */
#define REPORTS_PER_BATCH 256
#define BATCH_PAUSE_NS 10000000

/* A flow's unreported counts. This is the connection's context, and exists only while there are
 * any. */
struct flow_stats {
    struct flow_stats *next;
    uint32_t conn;                  /* 0 once it has closed */
    uint64_t messages[2], bytes[2]; /* by direction */
};

/* The queue of flows to report. */
static struct flow_stats *first, **last = &first;

/* Returns false if the outbox is full. */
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
        fwp_set_context(msg->conn, stats);
        *last = stats;
        last = &stats->next;
    }
    if (stats) {
        stats->messages[msg->direction]++;
        stats->bytes[msg->direction] += msg->len;
    } else { /* the heap is full */
        fwp_count(msg->conn, msg->direction, 1, msg->len);
    }
    fwp_forward(msg);
}

static void on_close(uint32_t conn)
{
    struct flow_stats *stats = fwp_context(conn);
    if (stats) {
        report(stats);
        stats->conn = 0; /* on_timer frees it */
    }
}

FWP_STAGE(.on_message = on_message, .on_reply = on_message, .on_timer = on_timer,
          .on_close = on_close);
