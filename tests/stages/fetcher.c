/* Makes a request to a backend for each request or datagram, and answers with the response.
 *
 * A request's method, target and body are passed on. Its `Fetch-` headers set the rest, with each
 * `~` standing for a line break. A datagram is a target. */
#include "command.h"

struct job {
    uint32_t conn;
    bool is_http, exits;
    char next[64]; /* a target to fetch next, with this response's body */
    uint8_t *body;
    size_t len, sent;
};

static void on_init(void)
{
    if (fwp_setting("early"))
        fwp_fetch(&(struct fwp_fetch){.backend = "app"});
}

static void append(struct job *job, const uint8_t *data, size_t len)
{
    job->body = realloc(job->body, job->len + len + 1);
    memcpy(job->body + job->len, data, len);
    job->len += len;
}

static void end(struct job *job)
{
    fwp_set_context(job->conn, NULL);
    free(job->body);
    free(job);
}

static void on_drain(uint32_t conn)
{
    struct job *job = fwp_context(conn);
    while (job && !fwp_is_blocked(conn, FWP_REPLY)) {
        size_t left = job->len - job->sent, len = left < 60000 ? left : 60000;
        fwp_respond_part(conn, job->body + job->sent, len, len < left);
        job->sent += len;
        if (len == left) {
            if (job->exits)
                fwp_exit();
            end(job);
            return;
        }
    }
}

static void on_response(void *context, const struct fwp_response *response)
{
    struct job *job = context;
    const char *body = response->error ?: (const char *)response->body;
    size_t len = response->error ? strlen(body) : response->body_len;
    if (*job->next) {
        fwp_fetch(&(struct fwp_fetch){"app", "PUT", job->next, .body = body, .body_len = len,
                                      .on_response = on_response, .context = job});
        *job->next = 0;
    } else if (!job->is_http) {
        say(job->conn, "%d %.9s %.99s", response->status,
            fwp_response_header(response, "x-NOTE") ?: "-", body);
        end(job);
    } else if (fwp_respond_start(job->conn, response->status, response->headers, (int64_t)len)) {
        fwp_log("the client has left, and missed a %d", response->status);
        end(job);
    } else {
        job->len = 0;
        append(job, (const uint8_t *)body, len);
        on_drain(job->conn);
    }
}

static const char *option(const struct fwp_msg *msg, const char *name, const char *otherwise)
{
    char *value = (char *)fwp_header(msg, name);
    for (char *at = value; at && (at = strchr(at, '~'));)
        *at = '\n';
    return value ?: otherwise;
}

static int fetch_for_request(const struct fwp_msg *msg, struct job *job)
{
    job->exits = option(msg, "Fetch-Exit", NULL);
    snprintf(job->next, sizeof job->next, "%s", option(msg, "Fetch-Next", ""));
    static char padding[40000];
    size_t padding_len = (size_t)atoi(option(msg, "Fetch-Padding", "0"));
    memset(padding, 'a', padding_len);
    padding[padding_len] = 0;
    return fwp_fetch(&(struct fwp_fetch){
        .backend = option(msg, "Fetch-Backend", "app"),
        .method = option(msg, "Fetch-Method", fwp_request(msg).method),
        .target = option(msg, "Fetch-Target", fwp_target(msg)),
        .headers = FWP_PAIRS(option(msg, "Fetch-Name", "X-A"), option(msg, "Fetch-Value", padding)),
        .body = job->body,
        .body_len = job->len,
        .timeout_ns = strtoull(option(msg, "Fetch-Timeout", "0"), NULL, 10),
        .max_body = strtoull(option(msg, "Fetch-Max-Body", "0"), NULL, 10),
        .on_response = on_response,
        .context = job,
        .key = option(msg, "Fetch-Key", NULL),
    });
}

static void on_message(struct fwp_msg *msg)
{
    bool is_http = msg->kind == FWP_REQUEST;
    struct job *job = fwp_context(msg->conn) ?: calloc(1, sizeof *job);
    job->conn = msg->conn;
    job->is_http = is_http;
    char text[64] = {0};
    int result = FWP_OK;
    if (is_http) {
        fwp_set_context(msg->conn, job);
        append(job, fwp_request(msg).body, fwp_request(msg).body_len);
        result = msg->more ? FWP_OK : fetch_for_request(msg, job);
    } else {
        memcpy(text, msg->data, msg->len < 63 ? msg->len : 63);
        result = fwp_fetch(
            &(struct fwp_fetch){"app", .target = text, .on_response = on_response, .context = job});
    }
    if (result == FWP_OK)
        return;
    size_t len = (size_t)sprintf(text, "result %d", result);
    if (is_http)
        fwp_respond(msg->conn, 500, NULL, text, len);
    else
        fwp_reply(msg, text, len);
    end(job);
}

static void on_close(uint32_t conn)
{
    if (fwp_context(conn))
        fwp_log("a client has not waited");
}

FWP_STAGE(.on_init = on_init, .on_message = on_message, .on_drain = on_drain, .on_close = on_close);
