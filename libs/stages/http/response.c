/* Turns a later stage's response (runtime/request.h) into HTTP/1.1. That stage may be in another
 * group, so nothing in the response is trusted. A response may come in several messages, all but
 * the last with `more` set. */
#include "../../runtime/request.h"
#include "../http_date.h"
#include "http.h"
#include <ctype.h>

/* Room for all that this file adds to one message: the status line, headers and chunk marks. */
#define MAX_FRAMING 256

static const char *reason_phrase(unsigned status)
{
    static const struct {
        unsigned status;
        const char *text;
    } known[] = {{200, "OK"},
                 {201, "Created"},
                 {202, "Accepted"},
                 {203, "Non-Authoritative Information"},
                 {204, "No Content"},
                 {205, "Reset Content"},
                 {206, "Partial Content"},
                 {300, "Multiple Choices"},
                 {301, "Moved Permanently"},
                 {302, "Found"},
                 {303, "See Other"},
                 {304, "Not Modified"},
                 {307, "Temporary Redirect"},
                 {308, "Permanent Redirect"},
                 {400, "Bad Request"},
                 {401, "Unauthorized"},
                 {402, "Payment Required"},
                 {403, "Forbidden"},
                 {404, "Not Found"},
                 {405, "Method Not Allowed"},
                 {406, "Not Acceptable"},
                 {407, "Proxy Authentication Required"},
                 {408, "Request Timeout"},
                 {409, "Conflict"},
                 {410, "Gone"},
                 {411, "Length Required"},
                 {412, "Precondition Failed"},
                 {413, "Content Too Large"},
                 {414, "URI Too Long"},
                 {415, "Unsupported Media Type"},
                 {416, "Range Not Satisfiable"},
                 {417, "Expectation Failed"},
                 {421, "Misdirected Request"},
                 {422, "Unprocessable Content"},
                 {426, "Upgrade Required"},
                 {428, "Precondition Required"},
                 {429, "Too Many Requests"},
                 {431, "Request Header Fields Too Large"},
                 {500, "Internal Server Error"},
                 {501, "Not Implemented"},
                 {502, "Bad Gateway"},
                 {503, "Service Unavailable"},
                 {504, "Gateway Timeout"},
                 {505, "HTTP Version Not Supported"}};
    for (size_t n = 0; n < sizeof known / sizeof *known; n++)
        if (known[n].status == status)
            return known[n].text;
    return "";
}

static const char *current_date(void)
{
    static char text[HTTP_DATE_SIZE];
    static uint64_t cached_second;
    uint64_t now = fwp_wall_ns() / 1000000000;
    if (now != cached_second) {
        cached_second = now;
        http_date_write(text, now);
    }
    return text;
}

/* Every put_ function returns the end of what it wrote. */
static char *put_bytes(char *to, struct bytes text)
{
    return (char *)memcpy(to, text.data, text.len) + text.len;
}

static char *put_text(char *to, const char *text)
{
    return put_bytes(to, (struct bytes){text, strlen(text)});
}

static char *put_number(char *to, uint64_t number, unsigned base)
{
    if (number >= base)
        to = put_number(to, number / base, base);
    *to = "0123456789abcdef"[number % base];
    return to + 1;
}

/* Chooses how the body is framed, and writes the status line and the headers that say so. `length`
 * is -1 if it is unknown. */
static char *put_start(char *to, struct connection *connection, unsigned status, int64_t length)
{
    bool may_have_body = status != 204 && status != 304;
    if (status == 205) /* which has no content, but has to say so */
        length = 0;
    connection->has_body = may_have_body && status != 205 && !connection->is_head;
    connection->is_chunked = connection->has_body && length < 0 && !connection->is_http_1_0;
    if (length < 0 && connection->is_http_1_0) /* only a close can end such a body */
        connection->keeps_alive = false;
    connection->response_left = connection->has_body && length >= 0 ? length : -1;
    to = put_text(to, "HTTP/1.1 ");
    to = put_number(to, status, 10);
    to = put_text(to, " ");
    to = put_text(to, reason_phrase(status));
    if (may_have_body && length >= 0)
        to = put_number(put_text(to, "\r\nContent-Length: "), (uint64_t)length, 10);
    if (connection->is_chunked)
        to = put_text(to, "\r\nTransfer-Encoding: chunked");
    if (!connection->keeps_alive)
        to = put_text(to, "\r\nConnection: close");
    else if (connection->is_http_1_0)
        to = put_text(to, "\r\nConnection: keep-alive");
    return put_text(to, "\r\n");
}

static char *put_date(char *to)
{
    to = put_text(to, "Date: ");
    to = put_text(to, current_date());
    return put_text(to, "\r\n");
}

void response_refuse(struct connection *connection, int status)
{
    char text[MAX_FRAMING];
    bool is_too_late = connection->responding;
    connection->reading = CLOSED;
    connection->keeps_alive = false;
    if (is_too_late) {
        fwp_abort(connection->conn);
        return;
    }
    char *end = put_start(text, connection, (unsigned)status, 0);
    end = put_date(end);
    end = put_text(end, "\r\n");
    fwp_send(connection->conn, FWP_REPLY, text, (size_t)(end - text));
    fwp_close(connection->conn);
}

static bool is_token_char(uint8_t c)
{
    return isalpha(c) || isdigit(c) || c == '-' || strchr("!#$%&'*+.^_`|~", c);
}

/* A stage may neither inject a line, nor set the headers that frame the response. */
static bool is_allowed_header(struct bytes name, struct bytes value)
{
    for (size_t n = 0; n < name.len; n++)
        if (!is_token_char((uint8_t)name.data[n]))
            return false;
    for (size_t n = 0; n < value.len; n++)
        if (((uint8_t)value.data[n] < ' ' && value.data[n] != '\t') || value.data[n] == 0x7f)
            return false;
    return name.len && !equals_ignoring_case(name, "content-length") &&
           !equals_ignoring_case(name, "transfer-encoding") &&
           !equals_ignoring_case(name, "connection");
}

/* Writes the head of the response that starts in msg, and moves msg on to its body. Returns NULL if
 * the head is not valid. */
static char *put_head(char *to, struct connection *connection, struct fwp_msg *msg)
{
    struct response_start start;
    if (msg->len < sizeof start)
        return NULL;
    memcpy(&start, msg->data, sizeof start);
    if (start.headers_len > msg->len - sizeof start || start.status < 200 || start.status > 599)
        return NULL;
    const char *at = (const char *)msg->data + sizeof start, *end = at + start.headers_len;
    if (at < end && end[-1])
        return NULL;
    if (start.is_early)
        connection->keeps_alive = false;
    to = put_start(to, connection, start.status, start.length);
    bool has_date = false;
    while (at < end) {
        struct bytes name = {at, strlen(at)};
        at += name.len + 1;
        if (at == end)
            return NULL;
        struct bytes value = {at, strlen(at)};
        at += value.len + 1;
        if (!is_allowed_header(name, value))
            return NULL;
        if (equals_ignoring_case(name, "date")) {
            if (has_date)
                continue;
            has_date = true;
        }
        to = put_bytes(to, name);
        to = put_text(to, ": ");
        to = put_bytes(to, value);
        to = put_text(to, "\r\n");
    }
    msg->data += sizeof start + start.headers_len;
    msg->len -= sizeof start + start.headers_len;
    return put_text(has_date ? to : put_date(to), "\r\n");
}

/* Answers 500 in place of a bad response. Returns true, for response_take to return: the response
 * is over. */
static bool fail(struct connection *connection, const char *why)
{
    fwp_log("a response was not sent: %s", why);
    response_refuse(connection, 500);
    return true;
}

bool response_take(struct connection *connection, struct fwp_msg *msg)
{
    /* Each header grows by two bytes as text, and is at least three bytes long in the message. */
    size_t headers_room = connection->responding ? 0 : msg->len * 2 / 3;
    char text[MAX_FRAMING + headers_room + msg->len], *to = text;
    if (!connection->responding && !(to = put_head(to, connection, msg)))
        return fail(connection, "its status or a header is not allowed");
    if (connection->response_left >= 0) {
        connection->response_left -= (int64_t)msg->len;
        if (connection->response_left < 0 || (connection->response_left && !msg->more))
            return fail(connection, "its body does not have the length that it announced");
    }
    if (connection->has_body && msg->len) {
        if (connection->is_chunked)
            to = put_text(put_number(to, msg->len, 16), "\r\n");
        to = (char *)memcpy(to, msg->data, msg->len) + msg->len;
        if (connection->is_chunked)
            to = put_text(to, "\r\n");
    }
    if (connection->is_chunked && !msg->more)
        to = put_text(to, "0\r\n\r\n");
    connection->responding = msg->more;
    connection->sent += (uint64_t)(to - text);
    for (char *at = text; at < to; at += FWP_MAX_LEN) {
        size_t len = to - at < FWP_MAX_LEN ? (size_t)(to - at) : FWP_MAX_LEN;
        struct fwp_msg part = {(uint8_t *)at, len, msg->conn, .direction = FWP_REPLY};
        if (fwp_forward(&part) == FWP_FULL)
            fwp_abort(msg->conn);
    }
    return !msg->more;
}
