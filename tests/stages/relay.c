/* Takes a line with a command on each stream, as a front or as a callee. It calls as a stage that
 * has been taken over could, with any kind of key.
 *
 *   who                     answers with its count of `who`s, the client's address and its key
 *   call BACKEND KIND KEY   joins the stream to a new call; a cookie is passed back as a line
 *   as CONN BACKEND         the same, without a key, and in the name of that connection
 *   loop BACKEND            answers with a dot, and tells a key that is one longer to loop
 *   bounce BACKEND          calls the instance's own key, and passes a byte to and fro for ever
 *   quiet                   has the instance close its calls as idle ones
 *   closes                  answers with the number of connections that have closed
 *   spin                    never finishes
 *   echo, crash
 */
#include "command.h"
#include <runtime.h>

#define ECHOING ((void *)-1)

static bool is_quiet;
static unsigned closes;

static uint32_t peer_of(uint32_t conn)
{
    return fwp_context(conn) == ECHOING ? conn : (uint32_t)(uintptr_t)fwp_context(conn);
}

/* The direction in which this stage sends on a connection. */
static enum fwp_direction outward(uint32_t conn)
{
    return rt_is_backend(conn) ? FWP_FORWARD : FWP_REPLY;
}

static void pass(struct fwp_msg *msg)
{
    uint32_t peer = peer_of(msg->conn);
    fwp_send(peer, outward(peer), msg->data, msg->len);
    if (fwp_is_blocked(peer, outward(peer)))
        fwp_pause(msg->conn, msg->direction);
}

static void on_drain(uint32_t conn)
{
    fwp_resume(peer_of(conn), !outward(peer_of(conn)));
}

static void on_cookie(uint32_t conn, uint32_t max_age_s, const char *cookie, size_t len)
{
    say(peer_of(conn), "cookie %u %.*s\n", max_age_s, (int)len, cookie);
}

static uint32_t join(uint32_t conn, const char *backend, struct rt_key key)
{
    rt_on_cookie = on_cookie;
    uint32_t call = rt_connect_key(backend, NULL, key);
    fwp_set_context(conn, (void *)(uintptr_t)call);
    fwp_set_context(call, (void *)(uintptr_t)conn);
    return call;
}

static void run(uint32_t conn, char *line)
{
    static unsigned visits;
    const char *command = strsep(&line, " "), *first = strsep(&line, " ");
    const char *own = fwp_key().text ? fwp_key().text : "";
    if (!strcmp(command, "who")) {
        const uint8_t *at = fwp_peer(conn)->address;
        say(conn, "%u %u.%u.%u.%u %u %s\n", ++visits, at[0], at[1], at[2], at[3], fwp_key().kind,
            own);
    } else if (!strcmp(command, "call")) {
        uint8_t kind = (uint8_t)atoi(strsep(&line, " "));
        join(conn, first, (struct rt_key){kind, line, line ? strlen(line) : 0, conn});
    } else if (!strcmp(command, "as")) {
        join(conn, line, (struct rt_key){.client_conn = (uint32_t)atoi(first)});
    } else if (!strcmp(command, "loop")) {
        char text[128];
        say(conn, ".");
        size_t len = (size_t)snprintf(text, sizeof text, "%sx", own);
        uint32_t call = join(conn, first, (struct rt_key){ABI_KEY_NAME, text, len, conn});
        fwp_send(call, FWP_FORWARD, text, (size_t)snprintf(text, sizeof text, "loop %s\n", first));
    } else if (!strcmp(command, "bounce")) {
        uint32_t call = rt_connect_key(first, NULL, (struct rt_key){0});
        fwp_set_context(call, ECHOING);
        fwp_send(call, FWP_FORWARD, "echo\nx", 6);
    } else if (!strcmp(command, "spin")) {
        for (volatile unsigned count = 0;; count++)
            ;
    } else if (!strcmp(command, "quiet")) {
        is_quiet = true;
    } else if (!strcmp(command, "closes")) {
        say(conn, "%u\n", closes);
    } else if (!strcmp(command, "echo")) {
        fwp_set_context(conn, ECHOING);
    } else {
        abort();
    }
}

static void on_message(struct fwp_msg *msg)
{
    for (uint8_t *end; !peer_of(msg->conn) && (end = memchr(msg->data, '\n', msg->len));) {
        *end = 0;
        run(msg->conn, (char *)msg->data);
        msg->len -= (size_t)(end + 1 - msg->data);
        msg->data = end + 1;
    }
    if (msg->len)
        pass(msg);
}

static void on_end(uint32_t conn, enum fwp_direction direction)
{
    (void)direction;
    uint32_t peer = peer_of(conn) ? peer_of(conn) : conn;
    if (is_quiet) {
        rt_outbox_put((struct abi_header){ABI_CLOSE_IDLE_CALL, ABI_EVENT_CLOSE, .conn = peer},
                      NULL);
        fwp_close(conn);
    } else {
        fwp_end(peer, outward(peer));
    }
}

static void on_close(uint32_t conn)
{
    closes++;
    fwp_close(peer_of(conn));
}

FWP_STAGE(.on_message = on_message, .on_reply = pass, .on_drain = on_drain, .on_end = on_end,
          .on_close = on_close);
