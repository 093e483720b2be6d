#ifndef HTTP_H
#define HTTP_H

#include "../../rust/guest.h"
#include "../timeouts.h"
#include <string.h>
#include <strings.h>

#define MAX_HEAD (16 << 10) /* and the most for a chunk's line, or for all trailers */
#define MAX_PART (48 << 10)

struct buffer {
    uint8_t *data;
    size_t len, size;
};

enum reading {
    HEAD,
    BODY,
    CHUNK_LINE,
    CHUNK,
    CHUNK_END,
    TRAILERS,
    COMPLETE, /* and not yet answered */
    CLOSED,
};

/* What a connection waits for from its client. */
enum waiting {
    WAIT_HEADER = 1,
    WAIT_BODY,
    WAIT_KEEPALIVE,
    WAIT_SEND,   /* to take more of a response, or to close after the last one */
    WAIT_LINGER, /* to close, after a timeout */
};

struct connection {
    uint32_t conn;
    enum reading reading;
    struct buffer line;    /* a head or a line that is not whole yet */
    struct buffer request; /* its strings, then as much of its body as has not been passed on */
    size_t strings_len, trailers_len;
    uint64_t left, body_len; /* of the body or the chunk; of all chunks */
    bool is_head, is_http_1_0, keeps_alive, wants_continue;
    bool awaits_response; /* the next stage has a request that it has not finished answering */
    bool client_ended;
    bool is_idle;   /* a response has ended, and nothing has come since */
    bool timed_out; /* and that has been counted */
    struct wait wait;

    bool responding, is_chunked, has_body;
    int64_t response_left; /* or -1 */
    uint64_t sent;         /* bytes of all responses */
};

static inline bool equals_ignoring_case(struct bytes text, const char *word)
{
    return text.len == strlen(word) && !strncasecmp(text.data, word, text.len);
}

/* head.c. Fills in `request` and the framing. Returns 0, or the status to refuse it with. */
int head_parse(struct connection *connection, const uint8_t *text, size_t len);

/* target.c */
extern bool merges_slashes;
bool host_is_valid(struct bytes host);
/* Takes the scheme and host off an absolute target. For any other, the result's data is NULL. */
struct bytes target_take_host(struct bytes *target);
/* Writes the path, decoded and without dot segments, and then the query, each with a zero. Returns
 * the end, or NULL if they are not valid. */
char *target_put(char *to, struct bytes target);

/* response.c */
void response_refuse(struct connection *connection, int status);
bool response_take(struct connection *connection, struct fwp_msg *msg); /* whether it is over */

/* waiting.c. The client's timeouts. */
void waiting_init(void);
void waiting_update(struct connection *connection); /* after any change of its state */
void waiting_stop(struct connection *connection);
void waiting_on_timer(void);

/* http.c. On failure it aborts the connection. */
bool buffer_add(struct connection *connection, struct buffer *buffer, const void *data, size_t len);

#endif
