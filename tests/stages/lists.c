/* A list to which clients only append, for tests/histories.py.
 *
 * A request's body, if it has one, is appended. The response's body is the whole list, with spaces
 * between, and its headers have the instance's random name and its count of responses. Each
 * message of a WebSocket is answered with that name and count.
 *
 * With STORED, each value is an entry of its own in the key's storage, so that no later write can
 * make up for a lost one. */
#include <fwp.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static char list[60000];
static size_t list_len;
static unsigned values, responses;
static uint64_t name;

static void append(const void *value, size_t len)
{
    if (len >= sizeof list - list_len)
        fwp_fail("the list is full");
    list[list_len++] = ' ';
    memcpy(list + list_len, value, len);
    list_len += len;
    values++;
}

#ifdef STORED
static void on_page(void *context, int result, const struct fwp_page *page)
{
    (void)context;
    if (result != FWP_OK)
        fwp_fail("cannot read the list");
    for (size_t n = 0; n < page->count; n++)
        append(page->entries[n].value, page->entries[n].len);
    if (page->more)
        fwp_storage_list(
            &(struct fwp_list){.after = page->entries[page->count - 1].name, .on_page = on_page});
}
#endif

static void on_start(void)
{
    fwp_random(&name, sizeof name);
#ifdef STORED
    if (fwp_storage_list(&(struct fwp_list){.on_page = on_page}) != FWP_OK)
        fwp_fail("cannot ask for the list");
#endif
}

static void on_frame(const struct fwp_websocket_msg *msg)
{
    char text[40];
    int len = snprintf(text, sizeof text, "%016" PRIx64 " %u", name, ++responses);
    fwp_websocket_send(msg->conn, FWP_TEXT, text, (size_t)len, false);
}

static void on_message(struct fwp_msg *msg)
{
    if (fwp_is_websocket(msg)) {
        fwp_websocket_accept(msg->conn, NULL, on_frame);
        return;
    }
    struct fwp_request request = fwp_request(msg);
    if (request.body_len) {
#ifdef STORED
        char entry[16];
        snprintf(entry, sizeof entry, "%08u", values);
        if (fwp_storage_put(entry, request.body, request.body_len) != FWP_OK)
            fwp_fail("cannot write a value");
#endif
        append(request.body, request.body_len);
    }
    char instance[24], count[16];
    snprintf(instance, sizeof instance, "%016" PRIx64, name);
    snprintf(count, sizeof count, "%u", ++responses);
    fwp_respond(msg->conn, 200, FWP_PAIRS("Instance", instance, "Count", count), list, list_len);
}

FWP_STAGE(.on_start = on_start, .on_message = on_message);
