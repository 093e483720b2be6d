/* fwp_fetch: an exchange whose request and response are each whole in memory. */
#include "../runtime/runtime.h"
#include "client.h"

#define DEFAULT_TIMEOUT_NS 60000000000
#define DEFAULT_MAX_BODY (1 << 20)
#define KEEPALIVE_NS 4000000000
#define MAX_REQUEST_HEAD (32 << 10)
#define PART (48 << 10) /* bytes of body in one send */

struct fetch {
    struct exchange exchange;
    void (*on_response)(void *context, const struct fwp_response *response);
    void *context;
    size_t max_body;

    struct client_request request; /* whose text, like `body`, is in `copies` */
    struct bytes body;
    size_t sent; /* bytes of `body` */

    int status;
    struct buffer headers, response_body;
    char copies[];
};

static void finish(struct fetch *fetch, struct fwp_response response)
{
    exchange_cancel(&fetch->exchange);
    if (fetch->on_response)
        fetch->on_response(fetch->context, &response);
    buffer_free(&fetch->headers);
    buffer_free(&fetch->response_body);
    free(fetch);
}

static void fail(struct fetch *fetch, int status, const char *error)
{
    static const char *const no_headers[] = {NULL};
    finish(fetch, (struct fwp_response){.status = status,
                                        .error = error,
                                        .headers = no_headers,
                                        .body = (const uint8_t *)""});
}

static void succeed(struct fetch *fetch)
{
    struct bytes rest = {(const char *)fetch->headers.data, fetch->headers.len};
    const char *headers[2 * MAX_HEADERS + 1], **to = headers;
    while (rest.len)
        *to++ = take_string(&rest).data;
    *to = NULL;
    finish(fetch, (struct fwp_response){.status = fetch->status,
                                        .headers = headers,
                                        .body = fetch->response_body.data,
                                        .body_len = fetch->response_body.len - 1});
}

static void on_response(struct exchange *exchange, const struct client_response *response)
{
    struct fetch *fetch = (struct fetch *)exchange;
    if (response->has_head)
        fetch->status = response->status;
    if (response->body.len > fetch->max_body - fetch->response_body.len)
        fail(fetch, 502, "its answer is longer than max_body");
    else if (!buffer_add(&fetch->headers, response->headers.data, response->headers.len) ||
             !buffer_add(&fetch->response_body, response->body.data, response->body.len) ||
             (!response->more && !buffer_add(&fetch->response_body, "", 1)))
        fail(fetch, 502, client_error_text(CLIENT_NO_ROOM));
    else if (!response->more)
        succeed(fetch);
}

static struct bytes next_part(struct fetch *fetch)
{
    size_t left = fetch->body.len - fetch->sent, len = left < PART ? left : PART;
    fetch->sent += len;
    return (struct bytes){fetch->body.data + fetch->sent - len, len};
}

static void send_rest(struct exchange *exchange)
{
    struct fetch *fetch = (struct fetch *)exchange;
    while (fetch->sent < fetch->body.len && !exchange_is_blocked(exchange)) {
        struct bytes part = next_part(fetch);
        exchange_send(exchange, part, fetch->sent < fetch->body.len);
    }
}

static bool start(struct fetch *fetch, bool is_retry)
{
    fetch->sent = 0;
    struct bytes part = next_part(fetch);
    bool more = fetch->sent < fetch->body.len;
    if (!exchange_start(&fetch->exchange, &fetch->request, part, more, is_retry))
        return false;
    send_rest(&fetch->exchange);
    return true;
}

static void on_error(struct exchange *exchange, enum client_error error)
{
    struct fetch *fetch = (struct fetch *)exchange;
    if (error != CLIENT_STALE || !is_idempotent(fetch->request.method) || !start(fetch, true))
        fail(fetch, error == CLIENT_TIMED_OUT ? 504 : 502, client_error_text(error));
}

static bool is_target(struct bytes target)
{
    for (size_t n = 0; n < target.len; n++)
        if ((uint8_t)target.data[n] <= ' ' || target.data[n] == 0x7f)
            return false;
    return *target.data == '/';
}

/* Logs why a request is not made, and returns the result for fwp_fetch. */
static int refuse(const char *why)
{
    fwp_log("a request to a backend was not made: %s", why);
    return FWP_INVALID;
}

static bool are_allowed_headers(const char *const *pairs)
{
    for (; pairs && pairs[0] && pairs[1]; pairs += 2) {
        struct bytes name = bytes_of(pairs[0]);
        if (!is_token(name) || !is_header_value(bytes_of(pairs[1])) || is_hop_by_hop(name))
            return false;
    }
    return true;
}

static uint64_t deadline_after(uint64_t timeout_ns)
{
    uint64_t now_ns = fwp_now_ns();
    return timeout_ns < NEVER - now_ns ? now_ns + timeout_ns : NEVER;
}

/* Copies text to `*to`, and moves that past the copy and its zero. */
static struct bytes copy(char **to, struct bytes text)
{
    struct bytes copied = {*to, text.len};
    *to = put_string(*to, text);
    return copied;
}

/* Copies the headers to the request, except a Host, which replaces `request->host`. */
static void copy_headers(char *to, struct client_request *request, const char *const *pairs)
{
    const char *host = NULL;
    request->headers.data = to;
    for (; pairs && pairs[0] && pairs[1]; pairs += 2) {
        struct bytes name = bytes_of(pairs[0]), value = bytes_of(pairs[1]);
        if (equals_ignoring_case(name, "host"))
            host = pairs[1];
        else
            to = put_string(put_string(to, name), value);
    }
    request->headers.len = (size_t)(to - request->headers.data);
    if (host)
        request->host = copy(&to, bytes_of(host));
}

int fwp_fetch(const struct fwp_fetch *given)
{
    static const struct exchange_hooks hooks = {on_response, on_error, send_rest, NULL};
    const char *host = given->backend ? backend_host(given->backend) : NULL;
    struct bytes method = bytes_of(given->method ?: "GET"), target = bytes_of(given->target ?: "/");
    if (!rt_started)
        rt_crash("fwp_fetch was called in on_init, where there is no instance to get the response");
    if (!host)
        return refuse("chain.yaml has none of that name under `backends`");
    if (!is_token(method) || equals(method, "CONNECT"))
        return refuse("its method is not allowed");
    if (!is_target(target))
        return refuse("its target must start with /, and have no space or control character");
    if (!are_allowed_headers(given->headers))
        return refuse("a header is malformed, or is about the connection or the body's length");
    struct bytes key = bytes_of(given->key ?: "");
    if (given->key && !backend_is_chain(given->backend))
        return refuse("it has a key, which is only for a chain:// backend");
    if (given->key && key_problem(key))
        return refuse(key_problem(key));
    size_t head_len = method.len + target.len + rt_pack_pairs(NULL, given->headers);
    if (head_len > MAX_REQUEST_HEAD || given->body_len > UINT32_MAX)
        return FWP_TOO_BIG;
    struct bytes backend = bytes_of(given->backend), body = {given->body, given->body_len};
    struct fetch *fetch = malloc(sizeof *fetch + backend.len + key.len + head_len + body.len + 5);
    if (!fetch)
        return FWP_FULL;

    *fetch = (struct fetch){
        .exchange = {.hooks = &hooks,
                     .deadline_ns = deadline_after(given->timeout_ns ?: DEFAULT_TIMEOUT_NS),
                     .keepalive_ns = KEEPALIVE_NS},
        .on_response = given->on_response,
        .context = given->context,
        .max_body = given->max_body ?: DEFAULT_MAX_BODY,
    };
    char *to = fetch->copies;
    struct client_request *request = &fetch->request;
    bool expects_body = equals(method, "POST") || equals(method, "PUT") || equals(method, "PATCH");
    request->backend = copy(&to, backend).data;
    request->key = (struct client_key){given->key ? ABI_KEY_NAME : ABI_KEY_NONE, copy(&to, key)};
    request->client_conn = rt_client_conn(rt_handled_conn);
    request->codec = &http1_codec;
    request->method = copy(&to, method);
    request->target = copy(&to, target);
    request->host = bytes_of(host);
    request->length = body.len || expects_body ? (int64_t)body.len : NO_BODY;
    fetch->body = copy(&to, body);
    copy_headers(to, request, given->headers);
    if (start(fetch, false))
        return FWP_OK;
    free(fetch);
    return FWP_FULL;
}

const char *fwp_response_header(const struct fwp_response *response, const char *name)
{
    for (const char *const *pair = response->headers; *pair; pair += 2)
        if (!strcasecmp(*pair, name))
            return pair[1];
    return NULL;
}
