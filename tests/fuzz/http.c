/* The input is cuts, then a stream. Requests and responses must not depend on the cuts, or on
 * whether the handler answers at once. The body of a RAW request is sent back as the handler's
 * whole message, since `http` does not trust that either. */
#include "../../libs/runtime/request.h"
#include "fake.h"

const char *const *const settings = FWP_PAIRS("max_body", "200000");

static struct blob requests, answer;
static bool is_owed;

static void send_answer(void)
{
    if (!is_owed)
        return;
    is_owed = false;
    fake_deliver(FWP_REQUEST, FWP_REPLY, answer.len ? (char *)answer.data : "", answer.len);
    free(answer.data);
    answer = (struct blob){0};
}

void on_sent(struct fwp_msg *msg)
{
    if (msg->direction == FWP_REPLY)
        return blob_add(&fake.replies, msg->data, msg->len);
    struct fwp_request request = fwp_request(msg);
    assert(!is_owed && *request.method && request.body_len <= 48 << 10);
    assert(*request.path == '/' || !strcmp(request.path, "*"));
    assert(!fwp_header(msg, "Content-Length") || !fwp_header(msg, "Transfer-Encoding"));
    blob_add(&requests, msg->data, msg->len);
    if (msg->more)
        return;
    struct response_start start = {*request.query ? -1 : (int64_t)request.body_len, 200, 0};
    if (strcmp(request.method, "RAW"))
        blob_add(&answer, &start, sizeof start);
    blob_add(&answer, request.body, request.body_len);
    is_owed = true;
    if (!fake.is_slow)
        send_answer();
}

static struct blob run(struct blob stream, const uint8_t *cuts)
{
    requests = (struct blob){0};
    fake_open(4, 6);
    fake_stream(stream, cuts, send_answer);
    assert(fake.closed);
    fake_close();
    blob_add(&requests, fake.replies.data, fake.replies.len);
    free(fake.replies.data);
    return requests;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t len)
{
    if (len < CUTS)
        return 0;
    struct blob stream = inflate(data + CUTS, len - CUTS);
    struct blob whole = run(stream, NULL), cut = run(stream, data);
    assert(blob_equals(whole, cut));
    free(stream.data), free(whole.data), free(cut.data);
    return 0;
}
