/* Says which instance a request has met, and what it has seen of the request.
 *
 * The body is the number of the instance's requests, its key's kind, and its key. Each `Reply`
 * header of the request, as in `Reply: Name=value`, becomes a header of the response. */
#include <fwp.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

static unsigned visits, opened, open_now;

static int describe(char *text, size_t size)
{
    return snprintf(text, size, "%u %d %s", ++visits, fwp_key().kind, fwp_key().text);
}

static void on_frame(const struct fwp_websocket_msg *msg)
{
    char text[300];
    fwp_websocket_send(msg->conn, FWP_TEXT, text, (size_t)describe(text, sizeof text), false);
}

static void on_message(struct fwp_msg *msg)
{
    char text[300], counts[32], address[16], port[8];
    const char *headers[64] = {"Opened", counts, "Client-Address", address, "Client-Port", port};
    const char **to = headers + 6;
    static unsigned cookies_in_parts;
    if (msg->more) {
        cookies_in_parts += strstr(fwp_header(msg, "Cookie") ?: "", "edgectl") != NULL;
        return;
    }
    snprintf(counts, sizeof counts, "%u %u", opened, open_now);
    const uint8_t *at = fwp_peer(msg->conn)->address;
    snprintf(address, sizeof address, "%u.%u.%u.%u", at[0], at[1], at[2], at[3]);
    snprintf(port, sizeof port, "%u", fwp_peer(msg->conn)->port);
    for (struct fwp_header header = {0}; to < headers + 60 && fwp_next_header(msg, &header);) {
        char *value = strchr(header.value, '=');
        if (!strcasecmp(header.name, "Reply") && value) {
            *to++ = header.value;
            *to++ = value + 1;
        } else if (!strcasecmp(header.name, "Cookie") || !strncasecmp(header.name, "edgectl", 7)) {
            *to++ = strcasecmp(header.name, "Cookie") ? "Seen-Login" : "Seen-Cookie";
            *to++ = header.value;
        }
    }
    for (const char **name = headers; name < to; name += 2)
        if (strchr(*name, '='))
            *strchr(*name, '=') = 0;
    if (fwp_is_websocket(msg))
        fwp_websocket_accept(msg->conn, headers, on_frame);
    else
        fwp_respond(msg->conn, cookies_in_parts ? 500 : 200, headers, text,
                    (size_t)describe(text, sizeof text));
}

static void on_open(uint32_t conn)
{
    (void)conn;
    opened++;
    open_now++;
}

static void on_close(uint32_t conn)
{
    (void)conn;
    open_now--;
}

FWP_STAGE(.on_message = on_message, .on_open = on_open, .on_close = on_close);
