/* Finds the server's name in a TLS ClientHello (RFC 8446 section 4.1.2, RFC 6066 section 3). */
#include "proxy.h"
#include <string.h>

enum {
    RECORD_HANDSHAKE = 22,
    HANDSHAKE_CLIENT_HELLO = 1,
    EXTENSION_SERVER_NAME = 0,
    NAME_TYPE_HOST = 0,
};

struct span {
    const uint8_t *data;
    size_t len;
};

/* Takes `len` bytes off the front of `from`. If there are too few, both spans become empty, so
 * every later read of a truncated message gives nothing. */
static struct span take(struct span *from, size_t len)
{
    struct span taken = {from->data, len <= from->len ? len : 0};
    from->data += taken.len;
    from->len = len <= from->len ? from->len - len : 0;
    return taken;
}

/* Takes a big-endian number of `size` bytes. */
static size_t take_number(struct span *from, size_t size)
{
    struct span bytes = take(from, size);
    size_t value = 0;
    for (size_t n = 0; n < bytes.len; n++)
        value = value << 8 | bytes.data[n];
    return value;
}

/* Takes a TLS vector: a length of `length_size` bytes, and then that many bytes. */
static struct span take_vector(struct span *from, size_t length_size)
{
    return take(from, take_number(from, length_size));
}

static struct span find_server_name(struct span hello)
{
    take(&hello, 2 + 32);   /* version and random */
    take_vector(&hello, 1); /* session */
    take_vector(&hello, 2); /* cipher suites */
    take_vector(&hello, 1); /* compression */
    for (struct span extensions = take_vector(&hello, 2); extensions.len;) {
        size_t type = take_number(&extensions, 2);
        struct span body = take_vector(&extensions, 2);
        struct span names = take_vector(&body, 2);
        if (type == EXTENSION_SERVER_NAME && take_number(&names, 1) == NAME_TYPE_HOST)
            return take_vector(&names, 2);
    }
    return (struct span){0};
}

bool hello_server_name(const uint8_t *data, size_t len, char name[MAX_NAME + 1])
{
    uint8_t joined[len + 1]; /* the ClientHello may be split over records */
    struct span stream = {data, len}, handshake = {joined, 0};
    *name = 0;
    while (stream.len) {
        if (take_number(&stream, 1) != RECORD_HANDSHAKE)
            return true;
        take(&stream, 2); /* version */
        struct span record = take_vector(&stream, 2);
        memcpy(joined + handshake.len, record.data, record.len);
        handshake.len += record.len;
        struct span rest = handshake;
        size_t type = take_number(&rest, 1);
        struct span hello = take_vector(&rest, 3);
        if (!hello.len)
            continue; /* not whole yet */
        struct span found = find_server_name(hello);
        if (type == HANDSHAKE_CLIENT_HELLO && found.len && found.len <= MAX_NAME &&
            !memchr(found.data, 0, found.len)) {
            memcpy(name, found.data, found.len);
            name[found.len] = 0;
        }
        return true;
    }
    return false;
}
