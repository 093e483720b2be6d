/* The input is cuts, then commands. The answers must be the same whole, cut, and in a datagram.
 * Then the input's first line goes into storage commands, whose values must not be run. */
#include "../../libs/stages/memcached/stats.h"
#include "fake.h"
#include <stdio.h>

/* Included, so that its state can be reset. */
#include "../../libs/stages/memcached/cache.c"

#define FRAME 8

const char *const *const settings = FWP_PAIRS("capacity", "150000");

static unsigned datagrams, announced;

void on_sent(struct fwp_msg *msg)
{
    size_t skip = fake.peer.protocol == 17 ? FRAME : 0;
    if (skip) {
        assert(msg->len > FRAME && msg->len <= 1400);
        assert(msg->data[2] * 256u + msg->data[3] == datagrams++);
        announced = msg->data[4] * 256u + msg->data[5];
    }
    blob_add(&fake.replies, msg->data + skip, msg->len - skip);
}

static void begin(uint8_t protocol)
{
    fwp_stage_on_start();
    seed[1] = 0x9e3779b97f4a7c15; /* with 0, too many keys would collide */
    fake_open(4, protocol);
    connections = counts.total_connections = 1; /* for `stats` to agree over UDP */
}

static struct blob finish(void)
{
    fake_close();
    while (oldest)
        cache_remove(oldest);
    assert(!cache_totals.items && !cache_totals.bytes);
    if (buckets != first_buckets)
        free(buckets);
    buckets = memset(first_buckets, 0, sizeof first_buckets);
    bucket_count = sizeof first_buckets / sizeof *first_buckets;
    cache_totals = (struct cache_totals){0};
    counts = (struct counts){0};
    last_cas = generation = flush_at = 0;
    return fake.replies;
}

static struct blob over_tcp(struct blob stream, const uint8_t *cuts)
{
    begin(6);
    fake_stream(stream, cuts, NULL);
    return finish();
}

static struct blob over_udp(const uint8_t *data, size_t len)
{
    begin(17);
    datagrams = announced = 0;
    fake_deliver(FWP_DATAGRAM, FWP_FORWARD, data, len < FWP_MAX_LEN ? len : FWP_MAX_LEN);
    assert(datagrams == announced);
    return finish();
}

/* A datagram that ends in the middle of a value also gets an error for that. */
static bool agree(struct blob tcp, struct blob udp)
{
    static const char error[] = "CLIENT_ERROR bad data chunk\r\n";
    if (udp.len == tcp.len + strlen(error) && !memcmp(udp.data + tcp.len, error, strlen(error)))
        udp.len = tcp.len;
    return blob_equals(tcp, udp);
}

/* A client that counts its value rightly, but puts any text in the key or a flag. */
static void check_that_no_value_is_run(struct blob text, const uint8_t *cuts)
{
    static const char *const lines[] = {
        "set %.*s 0 0 %zu",   "add k %.*s 0 %zu noreply", "append k 0 %.*s %zu",
        "cas %.*s 0 0 %zu 1", "ms %.*s %zu T0 q",         "ms k %3$zu %2$.*1$s",
    };
    /* It has a line's end wherever a wrong length of one digit would look for one. */
    static const char *const values[] = {"\r\n\r\n\r\n\r\n\r\n\r\nflush_all\r\n",
                                         "v\r\n\r\n\r\n\r\n\r\n\r\nflush_all\r\n"};
    int len = 0;
    while (len < 400 && len < text.len && text.data[len] != '\n')
        len++;
    const char *value = values[cuts[2] % 2];
    char request[512];
    size_t end = sprintf(request, lines[cuts[1] % 6], len, len ? text.data : cuts, strlen(value));
    end += sprintf(request + end, "\r\n%s\r\n", value);
    begin(6);
    fake_stream((struct blob){(uint8_t *)request, end}, cuts, NULL);
    assert(!counts.cmd_flush);
    free(finish().data);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t len)
{
    free(over_udp(data, len).data); /* with the cuts for a frame */
    if (len < CUTS)
        return 0;
    struct blob stream = inflate(data + CUTS, len - CUTS), datagram = {0};
    blob_add(&datagram, "id\0\0\0\1\0\0", FRAME);
    blob_add(&datagram, stream.data, stream.len);
    struct blob whole = over_tcp(stream, NULL), cut = over_tcp(stream, data);
    struct blob udp = over_udp(datagram.data, datagram.len);
    assert(blob_equals(whole, cut));
    bool fits = datagram.len <= FWP_MAX_LEN && whole.len < 80 * (1400 - FRAME);
    assert(!fits || agree(whole, udp));
    check_that_no_value_is_run(stream, data);
    free(stream.data), free(datagram.data), free(whole.data), free(cut.data), free(udp.data);
    return 0;
}
