/* Every stage of the group is this one. It tells them apart by rt_control.stage. */
#include "harness.h"
#include <sanitizer/asan_interface.h>

#define MAX_STAGES 3
#define MAX_KNOWN 300
#define MAX_STACK (2 << 20)

/* What one stage has been told of a connection that is open. */
struct known {
    uint32_t conn;
    bool ended[2];
};

static struct stage {
    struct known known[MAX_KNOWN];
    size_t count;
} stages[MAX_STAGES];

static struct stage *self(void)
{
    assert(rt_control.stage < glue_stages);
    return &stages[rt_control.stage];
}

static struct known *find(uint32_t conn)
{
    for (size_t n = 0; n < self()->count; n++)
        if (self()->known[n].conn == conn)
            return &self()->known[n];
    return NULL;
}

static void remember(uint32_t conn)
{
    assert(conn && !find(conn) && self()->count < MAX_KNOWN);
    self()->known[self()->count++] = (struct known){conn};
}

/* No handler runs for a connection before its on_open, or after its on_close. */
static struct known *opened(uint32_t conn)
{
    struct known *known = find(conn);
    assert(known && fwp_peer(conn));
    return known;
}

/* Has ASan check that all of it can be read. */
static void touch(const void *data, size_t len)
{
    assert(!__asan_region_is_poisoned((void *)data, len));
}

static void touch_text(const char *text)
{
    if (text)
        touch(text, strlen(text) + 1);
}

static void send_filler(uint32_t conn, enum fwp_direction direction)
{
    static const uint8_t filler[FWP_MAX_LEN];
    static const size_t lengths[] = {0, 1, 3000, FWP_MAX_LEN};
    fwp_send(conn, direction, filler, lengths[next_choice() % 4]);
}

static void open_with_facts(uint32_t conn)
{
    if (fwp_open(conn, FWP_PAIRS("probe", "yes")) == FWP_OK && fwp_peer(conn)->protocol == 6)
        assert(!glue_streams || fwp_fact(conn, "probe")); /* earlier facts cannot swallow it */
}

/* Makes one of fwp.h's calls, on `conn` or on another connection of this stage. */
static void act(uint32_t conn)
{
    uint8_t choice = next_choice();
    enum fwp_direction direction = choice >> 4 & 1;
    if (choice >> 5 & 1 && self()->count)
        conn = self()->known[next_choice() % self()->count].conn;
    switch (choice % 16) {
    case 1:
    case 2:
        return send_filler(conn, direction);
    case 3:
        fwp_pause(conn, direction);
        return;
    case 4:
        fwp_resume(conn, direction);
        return;
    case 5:
        fwp_end(conn, direction);
        return;
    case 6:
        fwp_close(conn);
        return;
    case 7:
        fwp_abort(conn);
        return;
    case 8:
        return open_with_facts(conn);
    case 9:
        if (glue_streams && (conn = fwp_connect("backend")))
            remember(conn);
        return;
    case 10:
        return fwp_set_timer(direction);
    case 11:
        fwp_is_blocked(conn, direction);
        return;
    case 12:
        fwp_respond(conn, 200, FWP_PAIRS("a", "b"), "c", 1);
        return;
    case 13:
        fwp_count(conn, direction, 1, 1);
        return fwp_log("%u", conn);
    case 14:
        if (choice == 0xfe)
            fwp_exit();
    }
}

static void on_open(uint32_t conn)
{
    remember(conn);
    const struct fwp_peer *peer = fwp_peer(conn);
    assert(!rt_is_backend(conn) && (peer->ip_version == 4 || peer->ip_version == 6));
    touch_text(fwp_fact(conn, "a"));
    if (next_choice() % 2)
        fwp_hold_open();
    else
        act(conn);
}

/* Two stages can answer each other for as long as the input lasts, and each answer nests a call
 * with a copy of the message. A counter could not tell how deep, since fwp_exit does not return. */
static bool is_deeply_nested(void)
{
    return stack_at_entry - (uintptr_t)__builtin_frame_address(0) > MAX_STACK;
}

static void on_message(struct fwp_msg *msg)
{
    assert(!opened(msg->conn)->ended[msg->direction]);
    assert(!rt_is_backend(msg->conn) || msg->direction == FWP_REPLY);
    touch(msg->data, msg->len);
    if (msg->kind == FWP_REQUEST) {
        struct fwp_request request = fwp_request(msg);
        touch_text(request.query);
        touch(request.body, request.body_len);
        touch_text(fwp_header(msg, "a"));
    }
    switch (is_deeply_nested() ? 0 : next_choice() % 4) {
    case 0:
        fwp_forward(msg);
        return;
    case 1:
        msg->data += msg->len / 2;
        msg->len -= msg->len / 2;
        fwp_keep(msg);
        return;
    case 2:
        fwp_reply(msg, msg->data, msg->len);
        return;
    }
    fwp_drop(msg);
    act(msg->conn);
}

static void on_end(uint32_t conn, enum fwp_direction direction)
{
    struct known *known = opened(conn);
    assert(!known->ended[direction]);
    known->ended[direction] = true;
    act(conn);
    fwp_end(conn, direction);
}

static void on_drain(uint32_t conn)
{
    opened(conn);
    act(conn);
}

static void on_close(uint32_t conn)
{
    struct known *known = opened(conn);
    *known = self()->known[--self()->count];
}

static void on_timer(void)
{
    act(0);
}

static void on_settings(void)
{
    touch_text(fwp_setting("a"));
}

FWP_STAGE(.on_open = on_open, .on_message = on_message, .on_reply = on_message, .on_end = on_end,
          .on_drain = on_drain, .on_close = on_close, .on_timer = on_timer,
          .on_settings = on_settings);
