/* HTTP/2 on a link, for gRPC, which needs trailers and both directions at once. A link has one
 * stream at a time, so pausing its connection is all the flow control that a response needs. */
#include "../../../http/fields.h"
#include "../route.h"

#define WINDOW (16 << 20)
#define MAX_WAITING_BODY (16 << 10) /* bytes of a request, at which the link counts as blocked */
#define OWN_FIELDS 6                /* four pseudo-headers, TE and Content-Length */

struct h2_link {
    struct link link;
    nghttp2_session *frames;
    int32_t id; /* of the exchange's stream */
    struct outgoing request_body;

    /* What nghttp2's callbacks have noted since the last delivery. */
    struct client_response response;
    struct buffer fields; /* the head's, and then the trailers' */
    size_t headers_len;   /* of the head's */
    struct buffer body;
    bool is_after_head, has_ended;
    enum client_error error;
};

static nghttp2_session_callbacks *callbacks;

static bool is_current(const struct h2_link *own, int32_t id)
{
    return own->link.exchange && id == own->id;
}

static int on_header(nghttp2_session *frames, const nghttp2_frame *frame, const uint8_t *name_data,
                     size_t name_len, const uint8_t *value_data, size_t value_len, uint8_t flags,
                     void *context)
{
    struct h2_link *own = context;
    struct bytes name = {(const char *)name_data, name_len};
    struct bytes value = {(const char *)value_data, value_len};
    (void)frames, (void)flags;
    if (!is_current(own, frame->hd.stream_id))
        return 0;
    if (equals(name, ":status"))
        own->response.status = (uint16_t)parse_length(value);
    else if (equals(name, "content-length"))
        own->response.length = parse_length(value);
    else if (own->fields.len + name.len + value.len > MAX_RESPONSE_HEAD ||
             (!is_hop_by_hop(name) && !fields_add(&own->fields, name, value)))
        return NGHTTP2_ERR_CALLBACK_FAILURE;
    return 0;
}

static int on_frame(nghttp2_session *frames, const nghttp2_frame *frame, void *context)
{
    struct h2_link *own = context;
    (void)frames;
    bool is_headers = frame->hd.type == NGHTTP2_HEADERS;
    if (!is_current(own, frame->hd.stream_id) || (!is_headers && frame->hd.type != NGHTTP2_DATA))
        return 0;
    own->link.has_heard = true;
    own->has_ended = frame->hd.flags & NGHTTP2_FLAG_END_STREAM;
    if (!is_headers || own->is_after_head)
        return 0;
    if (own->response.status < 200) { /* an interim response */
        own->fields.len = 0;
        return 0;
    }
    own->is_after_head = own->response.has_head = true;
    own->response.may_have_trailers = !own->has_ended;
    own->headers_len = own->fields.len;
    return own->response.status > 599 ? NGHTTP2_ERR_CALLBACK_FAILURE : 0;
}

static int on_data(nghttp2_session *frames, uint8_t flags, int32_t id, const uint8_t *data,
                   size_t len, void *context)
{
    struct h2_link *own = context;
    (void)frames, (void)flags;
    return !is_current(own, id) || buffer_add(&own->body, data, len) ? 0
                                                                     : NGHTTP2_ERR_CALLBACK_FAILURE;
}

static int on_stream_close(nghttp2_session *frames, int32_t id, uint32_t code, void *context)
{
    struct h2_link *own = context;
    (void)frames;
    if (is_current(own, id) && !own->has_ended)
        own->error = code == NGHTTP2_PROTOCOL_ERROR ? CLIENT_MALFORMED : CLIENT_CLOSED;
    return 0;
}

void h2_codec_init(void)
{
    if (nghttp2_session_callbacks_new(&callbacks))
        fwp_fail("`memory` is too small for HTTP/2");
    nghttp2_session_callbacks_set_on_header_callback(callbacks, on_header);
    nghttp2_session_callbacks_set_on_frame_recv_callback(callbacks, on_frame);
    nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, on_data);
    nghttp2_session_callbacks_set_on_stream_close_callback(callbacks, on_stream_close);
}

/* ---- The request ---- */

static nghttp2_ssize next_frame(nghttp2_session *frames, int32_t id, uint8_t *to, size_t room,
                                uint32_t *flags, nghttp2_data_source *source, void *context)
{
    struct h2_link *own = context;
    (void)frames, (void)id, (void)source;
    nghttp2_ssize len = outgoing_next(&own->request_body, room, flags);
    if (len > 0)
        outgoing_take(&own->request_body, to, (size_t)len);
    return len;
}

static bool flush(struct link *link)
{
    struct h2_link *own = (struct h2_link *)link;
    const uint8_t *data;
    /* After an error, such as a full heap, there is no session or it may not be used again. */
    while (!link->error && !fwp_is_blocked(link->conn, FWP_FORWARD)) {
        nghttp2_ssize len = nghttp2_session_mem_send2(own->frames, &data);
        if (len < 0)
            link_fail_soon(link, CLIENT_NO_ROOM);
        if (len <= 0)
            return outgoing_len(&own->request_body) >= MAX_WAITING_BODY;
        fwp_send(link->conn, FWP_FORWARD, data, (size_t)len);
    }
    return true;
}

static bool open_session(struct h2_link *own)
{
    static const nghttp2_settings_entry settings[] = {
        {NGHTTP2_SETTINGS_ENABLE_PUSH, false},
        {NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, WINDOW},
    };
    return !nghttp2_session_client_new(&own->frames, callbacks, own) &&
           !nghttp2_submit_settings(own->frames, NGHTTP2_FLAG_NONE, settings,
                                    sizeof settings / sizeof *settings) &&
           !nghttp2_session_set_local_window_size(own->frames, NGHTTP2_FLAG_NONE, 0, WINDOW);
}

static bool send(struct link *link, struct bytes body, bool more)
{
    struct h2_link *own = (struct h2_link *)link;
    if (link->error || !outgoing_add(&own->request_body, body))
        return false;
    own->request_body.has_ended = !more;
    nghttp2_session_resume_data(own->frames, own->id);
    flush(link);
    return true;
}

static bool start(struct link *link, const struct client_request *request, struct bytes body,
                  bool more)
{
    struct h2_link *own = (struct h2_link *)link;
    if (link->error || (!own->frames && !open_session(own)))
        return false;
    own->response = (struct client_response){.length = UNKNOWN_LENGTH};
    own->fields.len = own->headers_len = 0;
    own->is_after_head = own->has_ended = false;

    nghttp2_nv fields[OWN_FIELDS + count_fields(request->headers)], *to = fields;
    char length[20];
    *to++ = field_of(bytes_of(":method"), request->method);
    *to++ =
        field_of(bytes_of(":scheme"), bytes_of(backend_is_tls(link->backend) ? "https" : "http"));
    *to++ = field_of(bytes_of(":authority"), request->host);
    *to++ = field_of(bytes_of(":path"), request->target);
    *to++ = field_of(bytes_of("te"), bytes_of("trailers"));
    if (request->length >= 0) {
        char *end = put_number(length, (uint64_t)request->length, 10);
        *to++ =
            field_of(bytes_of("content-length"), (struct bytes){length, (size_t)(end - length)});
    }
    for (struct bytes rest = request->headers; rest.len;) {
        struct bytes name = take_string(&rest);
        *to++ = field_of(name, take_string(&rest));
    }
    nghttp2_data_provider2 provider = {.read_callback = next_frame};
    own->id = nghttp2_submit_request2(own->frames, NULL, fields, (size_t)(to - fields),
                                      more || body.len ? &provider : NULL, NULL);
    return own->id > 0 && send(link, body, more);
}

/* ---- The response ---- */

static void deliver(struct h2_link *own)
{
    /* The link may be freed during the delivery, so the buffers that it reads are taken out. */
    struct buffer body = own->body, fields = {0};
    struct client_response response = own->response;
    struct bytes all = bytes_in(&own->fields);
    own->body = (struct buffer){0};
    own->response.has_head = false;
    response.body = bytes_in(&body);
    response.more = !own->has_ended;
    if (response.has_head)
        response.headers = (struct bytes){all.data, own->headers_len};
    if (own->has_ended) {
        if (all.len)
            response.trailers =
                (struct bytes){all.data + own->headers_len, all.len - own->headers_len};
        fields = own->fields;
        own->fields = (struct buffer){0};
    }
    /* On a kept link, any unsent bytes of this request's body would start the next request's. */
    bool is_reusable = !outgoing_len(&own->request_body) &&
                       nghttp2_session_check_request_allowed(own->frames) &&
                       !nghttp2_session_find_stream(own->frames, own->id);
    link_deliver(&own->link, &response, is_reusable);
    buffer_free(&body);
    buffer_free(&fields);
}

static void receive(struct link *link, uint8_t *data, size_t len)
{
    struct h2_link *own = (struct h2_link *)link;
    bool had_backlog = outgoing_len(&own->request_body) >= MAX_WAITING_BODY;
    if (!own->frames || nghttp2_session_mem_recv2(own->frames, data, len) < 0) {
        link_fail(link, CLIENT_MALFORMED);
        return;
    }
    bool is_blocked = flush(link);
    if (!link->exchange) {
        if (!nghttp2_session_check_request_allowed(own->frames))
            link_fail(link, CLIENT_CLOSED);
    } else if (own->error || (!own->has_ended && !nghttp2_session_want_read(own->frames))) {
        link_fail(link, own->error ?: CLIENT_MALFORMED);
    } else {
        if (had_backlog && !is_blocked)
            link_on_drain(link);
        if (own->response.has_head || own->body.len || own->has_ended)
            deliver(own);
    }
}

static void on_end(struct link *link)
{
    link_fail(link, CLIENT_CLOSED);
}

static void free_link(struct link *link)
{
    struct h2_link *own = (struct h2_link *)link;
    nghttp2_session_del(own->frames);
    buffer_free(&own->request_body.buffer);
    buffer_free(&own->fields);
    buffer_free(&own->body);
}

const struct codec h2_codec = {.link_size = sizeof(struct h2_link),
                               .alpn = "h2",
                               .start = start,
                               .send = send,
                               .receive = receive,
                               .on_end = on_end,
                               .flush = flush,
                               .free = free_link};
