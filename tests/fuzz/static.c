/* The input is a request's head, which `http`'s parser decodes. A response must hold just the bytes
 * that it announces. In every file, the byte at offset n is n % 251. */
#include "../../libs/runtime/request.h"
#include "../../libs/stages/http/http.h"
#include "fake.h"
#include <stdio.h>

const char *const *const settings = FWP_PAIRS("index", "index.html");

bool buffer_add(struct connection *connection, struct buffer *buffer, const void *data, size_t len)
{
    fake_deliver(FWP_REQUEST, FWP_FORWARD, data, len);
    return true;
}

void on_sent(struct fwp_msg *msg)
{
    if (msg->direction == FWP_REPLY)
        blob_add(&fake.replies, msg->data, msg->len);
}

static void check_response(bool is_head)
{
    struct response_start start;
    memcpy(&start, fake.replies.data, sizeof start);
    const char *name = (char *)fake.replies.data + sizeof start, *end = name + start.headers_len;
    size_t len = fake.replies.len - sizeof start - start.headers_len, first = 0, last, total;
    assert(is_head || (int64_t)len == start.length);
    for (const char *value; name < end; name = value + strlen(value) + 1) {
        value = name + strlen(name) + 1;
        if (!strcmp(name, "Location")) /* which must stay on this site */
            assert(value[0] == '/' && value[1] != '/' && !strpbrk(value, "\r\n"));
        if (!strcmp(name, "Content-Range") && start.status == 206) {
            assert(sscanf(value, "bytes %zu-%zu/%zu", &first, &last, &total) == 3);
            assert(first <= last && last < total && len == last - first + 1);
        }
    }
    for (size_t n = 0; n < len; n++)
        assert((uint8_t)end[n] == (first + n) % 251);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t len)
{
    struct connection connection = {0};
    fake_open(4, 6);
    fake.is_slow = len % 2;
    head_parse(&connection, data, len);
    fake_drain();
    if (fake.replies.len)
        check_response(connection.is_head);
    fake_close();
    free(fake.replies.data);
    return 0;
}
