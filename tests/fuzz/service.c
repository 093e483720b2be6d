/* The input is a datagram for stages/mirror.c. What it echoes has to echo as itself. */
#include "fake.h"

#define ECHO "Mirror.Echo\n"

const char *const *const settings = NULL;

static struct blob reply;

int fwp_reply(const struct fwp_msg *msg, const void *data, size_t len)
{
    assert(!reply.len && len && len <= 1441);
    blob_add(&reply, data, len);
    return FWP_OK;
}

void on_sent(struct fwp_msg *msg)
{
    abort();
}

static struct blob ask(const uint8_t *data, size_t len)
{
    reply = (struct blob){0};
    fake_deliver(FWP_DATAGRAM, FWP_FORWARD, data, len);
    assert(reply.len && *reply.data <= 1);
    return reply;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t len)
{
    struct blob first = ask(data, len), again = {0};
    if (!*first.data && !memcmp(data, ECHO, strlen(ECHO))) {
        blob_add(&again, ECHO, strlen(ECHO));
        blob_add(&again, first.data + 1, first.len - 1);
        assert(blob_equals(first, ask(again.data, again.len)));
        free(again.data);
        free(reply.data);
    }
    free(first.data);
    return 0;
}
