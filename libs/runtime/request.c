/* The calls of fwp.h that read a request and make a response. request.h has the layout of those
 * messages. */
#include "request.h"
#include "runtime.h"
#include <string.h>
#include <strings.h>

size_t rt_pack_pairs(char *to, const char *const *pairs)
{
    size_t total = 0;
    /* Stops before a pair whose name (at the even index) or value (at the odd one) is NULL. */
    for (size_t n = 0; pairs && pairs[n & ~(size_t)1] && pairs[n | 1]; n++) {
        size_t len = strlen(pairs[n]) + 1;
        if (to)
            memcpy(to + total, pairs[n], len);
        total += len;
    }
    return total;
}

/* A cursor over a request's strings: its method, path, query and headers. `end` is also the start
 * of the body. */
struct strings {
    const char *at, *end;
};

/* A malformed message, which another group could send, has no strings and no body. */
static struct strings strings_of(const struct fwp_msg *msg)
{
    const char *start = (const char *)msg->data;
    size_t len = msg->len < 2 ? 0 : msg->data[0] | (size_t)msg->data[1] << 8;
    if (!len || 2 + len > msg->len || start[1 + len])
        return (struct strings){start + msg->len, start + msg->len};
    return (struct strings){start + 2, start + 2 + len};
}

static const char *next_string(struct strings *strings)
{
    const char *string = strings->at;
    if (string == strings->end)
        return "";
    strings->at += strlen(string) + 1;
    return string;
}

struct fwp_request fwp_request(const struct fwp_msg *msg)
{
    struct strings strings = strings_of(msg);
    struct fwp_request request = {.body = (const uint8_t *)strings.end};
    request.body_len = (size_t)(msg->data + msg->len - request.body);
    request.method = next_string(&strings);
    request.path = next_string(&strings);
    request.query = next_string(&strings);
    return request;
}

const char *fwp_header(const struct fwp_msg *msg, const char *name)
{
    struct strings strings = strings_of(msg);
    next_string(&strings); /* the method */
    next_string(&strings); /* the path */
    next_string(&strings); /* the query */
    while (strings.at != strings.end) {
        const char *found = next_string(&strings);
        const char *value = next_string(&strings);
        /* Comparing the first letters, in lower case, saves most calls. */
        if ((*found | 32) == (*name | 32) && !strcasecmp(found, name))
            return value;
    }
    return NULL;
}

/* Sends a response's first message. If `body` is NULL, the body follows in later messages, and the
 * message's `more` says so. */
static int respond(uint32_t conn, int status, const char *const *headers, int64_t length,
                   const void *body, size_t len)
{
    size_t headers_len = rt_pack_pairs(NULL, headers);
    struct response_start start = {
        .length = length,
        .status = status > UINT16_MAX || status < 0 ? 0 : (uint16_t)status, /* `http` refuses 0 */
        .is_early = rt_is_mid_request(conn),
        .headers_len = (uint32_t)headers_len,
    };
    if (len > FWP_MAX_LEN || sizeof start + headers_len + len > FWP_MAX_LEN)
        return FWP_TOO_BIG;
    uint8_t data[sizeof start + headers_len + len];
    memcpy(data, &start, sizeof start);
    rt_pack_pairs((char *)data + sizeof start, headers);
    if (len)
        memcpy(data + sizeof start + headers_len, body, len);
    return fwp_forward(
        &(struct fwp_msg){data, sizeof data, conn, .direction = FWP_REPLY, .more = !body});
}

int fwp_respond(uint32_t conn, int status, const char *const *headers, const void *body, size_t len)
{
    return respond(conn, status, headers, (int64_t)len, body ? body : "", len);
}

int fwp_respond_start(uint32_t conn, int status, const char *const *headers, int64_t length)
{
    return respond(conn, status, headers, length, NULL, 0);
}
