/* Finds the server's name in a TLS ClientHello (RFC 8446 section 4.1.2, RFC 6066 section 3). */
#include "proxy.h"
#include <string.h>

struct span {
    const uint8_t *data;
    size_t len;
};

/* Taking too much leaves nothing, and gives nothing. */
static struct span take(struct span *from, size_t len)
{
    struct span taken = {from->data, len <= from->len ? len : 0};
    from->data += taken.len;
    from->len = len <= from->len ? from->len - len : 0;
    return taken;
}

static size_t number(struct span *from, size_t size)
{
    struct span bytes = take(from, size);
    size_t value = 0;
    for (size_t n = 0; n < bytes.len; n++)
        value = value << 8 | bytes.data[n];
    return value;
}

static struct span vector(struct span *from, size_t length_size)
{
    return take(from, number(from, length_size));
}

static struct span name_in(struct span hello)
{
    take(&hello, 2 + 32); /* version and random */
    vector(&hello, 1);    /* session */
    vector(&hello, 2);    /* cipher suites */
    vector(&hello, 1);    /* compression */
    for (struct span extensions = vector(&hello, 2); extensions.len;) {
        size_t type = number(&extensions, 2);
        struct span body = vector(&extensions, 2), names = vector(&body, 2);
        if (type == 0 && number(&names, 1) == 0)
            return vector(&names, 2);
    }
    return (struct span){0};
}

bool hello_server_name(const uint8_t *data, size_t len, char name[MAX_NAME + 1])
{
    uint8_t joined[len + 1]; /* it may be split over records */
    struct span stream = {data, len}, handshake = {joined, 0};
    *name = 0;
    while (stream.len) {
        if (number(&stream, 1) != 22)
            return true;
        take(&stream, 2);
        struct span record = vector(&stream, 2);
        memcpy(joined + handshake.len, record.data, record.len);
        handshake.len += record.len;
        struct span rest = handshake;
        size_t type = number(&rest, 1);
        struct span hello = vector(&rest, 3);
        if (!hello.len)
            continue;
        struct span found = name_in(hello);
        if (type == 1 && found.len && found.len <= MAX_NAME && !memchr(found.data, 0, found.len))
            ((char *)memcpy(name, found.data, found.len))[found.len] = 0;
        return true;
    }
    return false;
}
