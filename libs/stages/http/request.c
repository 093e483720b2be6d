/* Makes the messages in which a request goes to the later stages, as runtime/request.h lays them
 * out. A long body takes several messages, or parts. Each part repeats the request's strings, and
 * all but the last have `more` set. */
#include "http.h"

/* Whether a header is `Range` or starts with `If-`. Repeats of these are joined, because fwp_header
 * gives only the first header of a name, and a stage must not act on half of a condition. */
static bool is_condition(struct bytes name)
{
    if ((*name.data | 32) == 'i') /* in either case */
        return name.len > 3 && !strncasecmp(name.data, "if-", 3);
    return equals_ignoring_case(name, "range");
}

/* Appends the values of later headers with the name of header `n`, and removes those. */
static char *join_repeats(char *to, struct httparse_head *head, size_t n)
{
    struct bytes name = head->headers[n].name;
    while (++n < head->count) {
        struct bytes *other = &head->headers[n].name;
        if (other->len == name.len && !strncasecmp(other->data, name.data, name.len)) {
            to[-1] = ','; /* over the zero that ended the value so far */
            *to++ = ' ';
            to = put_string(to, head->headers[n].value);
            other->len = 0;
        }
    }
    return to;
}

/* Writes the headers. The host of an absolute target, if there is one, replaces any `Host`
 * header. */
static char *put_headers(char *to, struct httparse_head *head, struct bytes host)
{
    if (host.data)
        to = put_string(put_string(to, (struct bytes){"Host", 4}), host);
    for (size_t n = 0; n < head->count; n++) {
        struct bytes name = head->headers[n].name;
        if (!name.len || (host.data && equals_ignoring_case(name, "host")))
            continue;
        to = put_string(put_string(to, name), head->headers[n].value);
        if (is_condition(name))
            to = join_repeats(to, head, n);
    }
    return to;
}

static char *put_id(char *to, const struct request *request)
{
    for (size_t n = 0; n < sizeof request->record.request_id; n++) {
        *to++ = "0123456789abcdef"[request->record.request_id[n] >> 4];
        *to++ = "0123456789abcdef"[request->record.request_id[n] & 15];
    }
    *to = 0;
    return to + 1;
}

/* Writes the strings. Returns NULL if the target is not valid. */
static char *put_strings(char *to, const struct request *request, struct httparse_head *head)
{
    struct bytes target = head->target, host = target_take_host(&target);
    to = put_string(to, head->method);
    if (equals(head->target, "*") && equals_ignoring_case(head->method, "OPTIONS"))
        to = put_string(put_string(to, target), target);
    else if (host.data ? host_is_valid(host) : *target.data == '/')
        to = target_put(to, target);
    else
        return NULL;
    return to ? put_headers(put_id(to, request), head, host) : NULL;
}

/* An upper bound on the length of the strings. */
static size_t room_for(const struct httparse_head *head)
{
    size_t room = head->method.len + 2 * head->target.len + REQUEST_ID_LEN + sizeof "//Host" + 8;
    for (size_t n = 0; n < head->count; n++)
        room += head->headers[n].name.len + head->headers[n].value.len + 2;
    return room;
}

int request_too_large(void)
{
    fwp_log("a request was refused: its body is longer than `max_body`, which is %llu bytes",
            (unsigned long long)http_settings.max_body);
    return 413;
}

int request_begin(struct request *request, struct httparse_head *head, int64_t length)
{
    struct request_start start = {.version = request->record.version};
    char text[sizeof start + room_for(head)];
    char *end = put_strings(text + sizeof start, request, head);
    if (!end)
        return 400;
    if (length > 0 && (uint64_t)length > http_settings.max_body)
        return request_too_large();
    request->head_len = (size_t)(end - text);
    start.strings_len = (uint16_t)(request->head_len - sizeof start);
    start.flags = (request->record.is_tls ? REQUEST_IS_TLS : 0) |
                  (request->is_websocket ? REQUEST_IS_WEBSOCKET : 0);
    memcpy(text, &start, sizeof start);

    bool is_long = length < 0 || (uint64_t)length > rt_body_room(request->head_len);
    request->is_streamed = http_settings.streaming == STREAM_ALL ||
                           (http_settings.streaming == STREAM_LONG && is_long);
    return buffer_add(&request->message, text, request->head_len) ? 0 : 500;
}

size_t request_unsent(const struct request *request)
{
    return request->message.len - request->head_len;
}

static void forward(const struct request *request, uint8_t *data, size_t len, bool more)
{
    if (fwp_forward(&(struct fwp_msg){data, len, request->conn, .more = more}) == FWP_FULL)
        fwp_abort(request->conn);
}

/* The next stage may change what it is given, so it gets a copy. The function is out of line so
 * that its callers need no frame of variable size. */
NO_INLINE static void forward_part(struct request *request, size_t len)
{
    uint8_t copy[request->head_len + len];
    memcpy(copy, request->message.data, sizeof copy);
    buffer_remove(&request->message, request->head_len, len);
    forward(request, copy, sizeof copy, true);
}

size_t request_forward(struct request *request, bool has_ended)
{
    size_t unsent = request_unsent(request), room = rt_body_room(request->head_len);
    size_t len = unsent < room ? unsent : room;
    request->awaits_response = true; /* the next stage may answer before the last part */
    if (has_ended && len == unsent) {
        forward(request, request->message.data, request->message.len, false);
        buffer_clear(&request->message);
        request->head_len = 0;
    } else {
        forward_part(request, len);
    }
    return len;
}

void request_free(struct request *request)
{
    access_end(request);
    buffer_free(&request->access_text);
    buffer_free(&request->message);
}
