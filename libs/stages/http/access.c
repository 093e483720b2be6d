/* Tells the host of each request: when it begins, so that a stop can wait for it, and when it is
 * over, for the counters and the access log. */
#include "http.h"

#define CLIENT_LEFT 499 /* the status of a request that ended before its response began */

/* The most bytes of each string in the log. With their zeros, they fit ABI_MAX_ACCESS_TEXT. */
#define MAX_METHOD 32
#define MAX_TARGET 2048
#define MAX_HOST 255
#define MAX_REFERER 1024
#define MAX_USER_AGENT 512

/* Records that found the outbox full: each is a struct abi_header and its body. */
static struct buffer backlog;

static void send_backlog(void);
static struct task retry = {.run = send_backlog};

static void send_backlog(void)
{
    size_t at = 0;
    for (struct abi_header header; at < backlog.len; at += sizeof header + header.len) {
        memcpy(&header, backlog.data + at, sizeof header);
        if (rt_outbox_put(header, backlog.data + at + sizeof header) != FWP_OK)
            break;
    }
    buffer_remove(&backlog, 0, at);
    if (backlog.len)
        rt_task_schedule(&retry, fwp_now_ns() + 1);
    else
        buffer_free(&backlog);
}

static char *put_at_most(char *to, struct bytes text, size_t limit)
{
    return put_string(to, (struct bytes){text.data, text.len < limit ? text.len : limit});
}

static void keep_strings(struct request *request, const struct httparse_head *head)
{
    struct bytes method = {0}, target = {0}, host = {0}, referer = {0}, user_agent = {0};
    for (size_t n = 0; head && n < head->count; n++) {
        struct bytes name = head->headers[n].name, value = head->headers[n].value;
        if (equals_ignoring_case(name, "host"))
            host = value;
        else if (equals_ignoring_case(name, "referer"))
            referer = value;
        else if (equals_ignoring_case(name, "user-agent"))
            user_agent = value;
    }
    if (head) {
        method = head->method;
        target = head->target;
    }
    size_t len = method.len + target.len + host.len + referer.len + user_agent.len + 5;
    char text[len], *to = put_at_most(text, method, MAX_METHOD);
    to = put_at_most(to, target, MAX_TARGET);
    to = put_at_most(to, host, MAX_HOST);
    to = put_at_most(to, referer, MAX_REFERER);
    to = put_at_most(to, user_agent, MAX_USER_AGENT);
    buffer_add(&request->access_text, text, (size_t)(to - text));
}

static void send_record(const struct request *request, uint8_t more, struct bytes strings)
{
    struct abi_header header = {.event = ABI_EVENT_RESPONSE,
                                .more = more,
                                .conn = request->client,
                                .len = (uint32_t)(sizeof request->record + strings.len)};
    char message[sizeof header + header.len], *body = message + sizeof header;
    memcpy(message, &header, sizeof header);
    memcpy(body, &request->record, sizeof request->record);
    put_bytes(body + sizeof request->record, strings);
    if (!backlog.len && rt_outbox_put(header, body) == FWP_OK)
        return;
    buffer_add(&backlog, message, sizeof message);
    rt_task_schedule(&retry, fwp_now_ns() + 1);
}

void access_begin(struct request *request, const struct connection *connection, uint8_t version,
                  const struct httparse_head *head)
{
    request->is_recorded = true;
    request->record = (struct abi_response){
        .status = CLIENT_LEFT, .version = version, .is_tls = connection->is_tls};
    fwp_random(request->record.request_id, sizeof request->record.request_id);
    request->started_ns = fwp_now_ns();
    if (http_settings.keeps_access_log)
        keep_strings(request, head);
    send_record(request, ABI_REQUEST_BEGINS, bytes_of(""));
}

void access_tunnel(const struct request *request)
{
    send_record(request, ABI_REQUEST_TUNNELS, bytes_of(""));
}

void access_end(struct request *request)
{
    if (!request->is_recorded)
        return;
    request->is_recorded = false;
    request->record.duration_ns = fwp_now_ns() - request->started_ns;
    struct bytes strings = {(const char *)request->access_text.data, request->access_text.len};
    send_record(request, 0, strings);
    buffer_clear(&request->access_text);
}
