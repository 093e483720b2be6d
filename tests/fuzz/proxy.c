/* The input is cuts, then a stream. The cuts must not change the backend, which gets every byte. */
#include "../../libs/stages/proxy/proxy.h"
#include "fake.h"

#define BACKEND 2

const char *const *const settings =
    FWP_PAIRS("reads_hello", "1", "proxy_protocol", "none", "backend", "other", "sni.a.test",
              "exact", "sni.*.b.test", "wildcard");

static const char *chosen;
static struct blob passed;

uint32_t fwp_connect(const char *backend)
{
    assert(!chosen);
    chosen = backend;
    return BACKEND;
}

void on_sent(struct fwp_msg *msg)
{
    assert(msg->conn == BACKEND);
    blob_add(&passed, msg->data, msg->len);
}

static const char *run(struct blob stream, const uint8_t *cuts)
{
    chosen = NULL;
    passed = (struct blob){0};
    fake_open(4, 6);
    fake_stream(stream, cuts, NULL);
    fake_close();
    if (chosen) {
        assert(blob_equals(passed, stream));
        fwp_stage_on_close(BACKEND);
    }
    free(passed.data);
    return chosen;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t len)
{
    if (len < CUTS)
        return 0;
    /* The stage's own buffer is larger than its contents, which would hide a read past them. */
    char name[MAX_NAME + 1];
    hello_server_name(data + CUTS, len - CUTS, name);

    struct blob stream = inflate(data + CUTS, len - CUTS);
    assert(run(stream, NULL) == run(stream, data));
    free(stream.data);
    return 0;
}
