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
    store_check_input();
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

static void act(uint32_t conn);

/* A callback's context is a name's number, and above it the connection to act on. */
static void on_value(void *context, int result, const void *value, size_t len)
{
    touch(value, value ? len + 1 : 0);
    store_check_value((uint8_t)(uintptr_t)context, result, value, len);
    act((uint32_t)((uintptr_t)context >> 8));
}

static void on_page(void *context, int result, const struct fwp_page *page)
{
    for (size_t n = 0; n < page->count; n++) {
        const struct fwp_entry *entry = &page->entries[n];
        touch_text(entry->name);
        touch(entry->value, entry->len + 1);
        store_check_value((unsigned)(*entry->name - 'a') % STORE_NAMES, result, entry->value,
                          entry->len);
    }
    act((uint32_t)((uintptr_t)context >> 8));
}

static void on_commit(void *context, int result)
{
    act((uint32_t)((uintptr_t)context >> 8));
}

static void write_value(const char *name, struct stored value)
{
    static uint8_t bytes[FWP_MAX_VALUE];
    memset(bytes, value.byte, value.len);
    store_note_write((unsigned)(*name - 'a'), value);
    if (value.is_present ? fwp_storage_put(name, bytes, value.len) : fwp_storage_delete(name))
        store_spoil();
}

/* Makes a call of storage, and perhaps a sync and a further call. */
static void use_storage(uint32_t conn)
{
    static const uint32_t lengths[] = {0, 9, 9000, FWP_MAX_VALUE};
    uint8_t choice = next_choice(), number = choice % STORE_NAMES;
    const char name[] = {(char)('a' + number), 0};
    void *context = (void *)((uintptr_t)conn << 8 | number);
    switch (choice >> 2 & 7) {
    case 0:
    case 1:
        fwp_storage_get(name, on_value, context);
        break;
    case 2:
        fwp_storage_list(&(struct fwp_list){.on_page = on_page, .context = context});
        break;
    case 3:
        write_value(name, (struct stored){0});
        break;
    default:
        write_value(name, (struct stored){true, next_choice(), lengths[choice >> 2 & 3]});
    }
    if (choice & 32)
        fwp_storage_sync(on_commit, context);
    if (choice & 64)
        act(conn);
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
        if (glue_streams && (conn = fwp_connect_key("backend", direction ? "key" : NULL)))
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
        return;
    case 15:
        if (glue_storage)
            use_storage(conn);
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
    store_check_input();
    act(0);
}

static void on_settings(void)
{
    touch_text(fwp_setting("a"));
}

static void on_idle(void)
{
    store_check_input();
    act(0);
}

static void on_cookie(uint32_t conn, uint32_t max_age_s, const char *cookie, size_t len)
{
    assert(rt_is_backend(conn) && rt_control.stage == rt_conn(conn)->first);
    assert(len && len <= ABI_MAX_COOKIE);
    touch(cookie, len);
}

static void on_start(void)
{
    rt_on_cookie = on_cookie;
    assert(strlen(fwp_key().text) == (glue_storage ? FWP_MAX_KEY : 0));
}

FWP_STAGE(.on_start = on_start, .on_idle = on_idle, .on_open = on_open, .on_message = on_message,
          .on_reply = on_message, .on_end = on_end, .on_drain = on_drain, .on_close = on_close,
          .on_timer = on_timer, .on_settings = on_settings);
