/* Uses every part of fwp.h. */
#include "command.h"
#include <assert.h>

static unsigned inits, starts, ticks, closes, left_to_send;
static uint32_t timer_conn;
static uint64_t start_wall_ns;

static void on_init(void)
{
    inits++;
    if (fwp_setting("init_log"))
        fwp_log("%s", fwp_setting("init_log"));
    if (fwp_setting("init_timer"))
        fwp_set_timer(200000000);
    if (fwp_setting("init_random"))
        rand();
}

static void on_start(void)
{
    starts++;
    start_wall_ns = fwp_wall_ns();
    if (fwp_setting("exit_on_start"))
        fwp_exit();
}

static void on_open(uint32_t conn)
{
    fwp_set_context(conn, calloc(1, sizeof(unsigned)));
}

static void on_close(uint32_t conn)
{
    free(fwp_context(conn));
    closes++;
}

static void on_timer(void)
{
    say(timer_conn, "tick %u", ++ticks);
}

static void on_drain(uint32_t conn)
{
    static uint32_t block[250];
    for (; left_to_send; left_to_send--) {
        block[0] = left_to_send;
        if (fwp_send(conn, FWP_REPLY, block, sizeof block) == FWP_FULL) {
            fwp_log("full");
            return;
        }
    }
}

static void on_message(struct fwp_msg *msg)
{
    uint32_t conn = msg->conn;
    const struct fwp_peer *peer = fwp_peer(conn);
    char text[256] = {0};
    memcpy(text, msg->data, msg->len < 255 ? msg->len : 255);
    if (is(msg, "hooks")) {
        say(conn, "%u %u %u %u", inits, starts, ticks, closes);
    } else if (is(msg, "context")) {
        say(conn, "%u", ++*(unsigned *)fwp_context(conn));
    } else if (is(msg, "peer")) {
        const uint8_t *from = peer->address, *to = peer->local_address;
        say(conn, "%u.%u.%u.%u:%u %u.%u.%u.%u:%u", from[0], from[1], from[2], from[3], peer->port,
            to[0], to[1], to[2], to[3], peer->local_port);
    } else if (is(msg, "setting")) {
        say(conn, "%s", fwp_setting(text + 8) ? fwp_setting(text + 8) : "unset");
    } else if (is(msg, "random")) {
        int word = rand();
        fwp_random(text, 100);
        fwp_reply(msg, memcpy(text + 100, &word, 4) ? text : NULL, 104);
    } else if (is(msg, "wall")) {
        say(conn, "%llu", (unsigned long long)start_wall_ns);
    } else if (is(msg, "timer") || is(msg, "cancel")) {
        timer_conn = conn;
        is(msg, "timer") ? fwp_set_timer(number(msg) * 1000000) : fwp_cancel_timer();
    } else if (is(msg, "bulk")) {
        left_to_send = (unsigned)number(msg);
        on_drain(conn);
    } else if (is(msg, "refusals")) {
        say(conn, "%d %d", fwp_reply(msg, text, FWP_MAX_LEN + 1), fwp_send(99, FWP_REPLY, "", 0));
    } else if (is(msg, "malloc")) {
        void *volatile block = malloc(number(msg));
        say(conn, "%d", block != NULL);
    } else if (is(msg, "log")) {
        fwp_log("%s", text + 4);
    } else if (is(msg, "printf")) {
        printf("%s", "half a ");
        fprintf(stderr, "line %.2f\n", 1.5);
    } else if (is(msg, "flood")) {
        for (int i = 0; i < 2000; i++)
            fwp_log("line %d", i);
    } else if (is(msg, "assert")) {
        assert(msg->len == 0);
    } else if (is(msg, "divide")) {
        say(conn, "%zu", (size_t)(msg->len / number(msg)));
    } else if (is(msg, "forward")) {
        fwp_forward(msg);
    } else {
        count(msg);
        if (is(msg, "close"))
            fwp_close(conn);
        if (is(msg, "exit"))
            fwp_exit();
    }
}

FWP_STAGE(.on_init = on_init, .on_start = on_start, .on_message = on_message, .on_timer = on_timer,
          .on_open = on_open, .on_drain = on_drain, .on_close = on_close);
