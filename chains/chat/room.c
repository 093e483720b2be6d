/* A chat room. Each of its members has a WebSocket, and gets every message that any of them sends.
 * The latest messages are in storage, under their numbers, and a new member gets those first. */
#include <fwp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define MAX_MESSAGE 1000 /* bytes */
#define HISTORY 50       /* messages, which all fit in one page of a list */
#define MAX_MEMBERS 256  /* the connections that an instance can have */
#define MAX_BACKLOG 100  /* messages that may wait for a member who is slow to read */
#define NAME_SIZE 21

static struct member {
    uint32_t conn;
    unsigned backlog;
} members[MAX_MEMBERS];
static size_t member_count;
static unsigned long long next_number;

/* The zeros in front make names sort as their numbers do. */
static const char *name_of(char name[NAME_SIZE], unsigned long long number)
{
    snprintf(name, NAME_SIZE, "%020llu", number);
    return name;
}

static void send_to(struct member *member, const void *text, size_t len)
{
    member->backlog = fwp_is_blocked(member->conn, FWP_REPLY) ? member->backlog + 1 : 0;
    if (member->backlog > MAX_BACKLOG ||
        fwp_websocket_send(member->conn, FWP_TEXT, text, len, false) == FWP_FULL)
        fwp_abort(member->conn);
}

static void on_chat(const struct fwp_websocket_msg *msg)
{
    char name[NAME_SIZE];
    if (msg->type != FWP_TEXT) {
        fwp_websocket_close(msg->conn, 1003, "a message must be text");
        return;
    }
    if (msg->more || msg->len > MAX_MESSAGE) {
        fwp_websocket_close(msg->conn, 1009, "a message may have 1000 bytes");
        return;
    }
    fwp_storage_put(name_of(name, next_number), msg->data, msg->len);
    if (next_number >= HISTORY)
        fwp_storage_delete(name_of(name, next_number - HISTORY));
    next_number++;
    /* These leave only once the message is on disk. */
    for (size_t n = 0; n < member_count; n++)
        send_to(&members[n], msg->data, msg->len);
}

/* No message can come between the list and this, so the member misses none. */
static void join(void *context, int result, const struct fwp_page *history)
{
    uint32_t conn = (uint32_t)(uintptr_t)context;
    if (result != FWP_OK || member_count == MAX_MEMBERS) {
        fwp_respond(conn, 503, NULL, NULL, 0);
        return;
    }
    if (history->count)
        next_number = strtoull(history->entries[history->count - 1].name, NULL, 10) + 1;
    if (fwp_websocket_accept(conn, NULL, on_chat) != FWP_OK)
        return;
    struct member *member = &members[member_count++];
    *member = (struct member){.conn = conn};
    for (size_t n = 0; n < history->count; n++)
        send_to(member, history->entries[n].value, history->entries[n].len);
}

/* Any site's page may open a WebSocket, and the browser says which did. */
static bool is_from_another_site(const struct fwp_msg *msg)
{
    const char *origin = fwp_header(msg, "Origin"), *host = fwp_header(msg, "Host");
    const char *scheme_end = origin ? strstr(origin, "://") : NULL;
    return origin && (!scheme_end || !host || strcasecmp(scheme_end + strlen("://"), host));
}

static void on_message(struct fwp_msg *msg)
{
    struct fwp_list history = {.on_page = join, .context = (void *)(uintptr_t)msg->conn};
    if (msg->more)
        return;
    if (!fwp_is_websocket(msg))
        fwp_respond(msg->conn, 400, NULL, "a room takes only WebSockets\n", 29);
    else if (is_from_another_site(msg))
        fwp_respond(msg->conn, 403, NULL, NULL, 0);
    else if (fwp_storage_list(&history) != FWP_OK)
        fwp_respond(msg->conn, 503, NULL, NULL, 0);
}

static void on_close(uint32_t conn)
{
    for (size_t n = 0; n < member_count; n++)
        if (members[n].conn == conn)
            members[n] = members[--member_count];
}

FWP_STAGE(.on_message = on_message, .on_close = on_close);
