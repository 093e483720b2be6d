/* The state and the internal calls of the `http` stage, an HTTP/1.1 server. http.c reads requests
 * from the stream, with head.c and target.c to parse their heads; response.c writes responses; and
 * waiting.c applies the timeouts. */
#ifndef HTTP_H
#define HTTP_H

#include "../../rust/guest.h"
#include "../timeouts.h"
#include <string.h>
#include <strings.h>

#define MAX_HEAD (16 << 10) /* bytes of a request's head, a chunk's size line, or all trailers */
#define MAX_PART (48 << 10) /* bytes of body in one message to the next stage */

struct buffer {
    uint8_t *data;
    size_t len, size; /* used, and allocated */
};

/* The part of a request that a connection expects next. */
enum reading {
    HEAD,
    BODY,       /* of a request that is not chunked */
    CHUNK_LINE, /* the line with a chunk's size */
    CHUNK,
    CHUNK_END, /* the CRLF after a chunk's data */
    TRAILERS,
    COMPLETE, /* nothing, until the request has been answered */
    CLOSED,   /* nothing ever again */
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
    struct buffer line; /* a head or a line that is not whole yet */
    /* The next message for the later stages: the request's strings (its method, path, query and
     * headers), as runtime/request.h lays them out, and then the part of the body that has not been
     * passed on. */
    struct buffer request;
    size_t strings_len, trailers_len;
    uint64_t left;     /* bytes still to come, of the body or of the current chunk */
    uint64_t body_len; /* the sum of the chunks' sizes so far */
    bool is_head;      /* the method is HEAD */
    bool is_http_1_0;
    bool keeps_alive;     /* the connection stays open after the response */
    bool wants_continue;  /* the request has `Expect: 100-continue` */
    bool awaits_response; /* the next stage has a request that it has not finished answering */
    bool client_ended;
    bool is_idle;   /* a response has ended, and nothing has come since */
    bool timed_out; /* a timeout has been counted for this connection */
    struct wait wait;

    /* The response. */
    bool responding; /* its head has been sent, and more parts follow */
    bool is_chunked, has_body;
    int64_t response_left; /* bytes still to come of an announced length; or -1 */
    uint64_t sent;         /* bytes of all responses */
};

static inline bool equals_ignoring_case(struct bytes text, const char *word)
{
    return text.len == strlen(word) && !strncasecmp(text.data, word, text.len);
}

/* head.c. Parses a whole head: puts its strings in `request`, and sets up the reading of its body.
 * Returns 0, or the HTTP status with which to refuse the request. */
int head_parse(struct connection *connection, const uint8_t *text, size_t len);

/* target.c */
extern bool merges_slashes;
bool host_is_valid(struct bytes host);
/* Takes the scheme and host off an absolute target, and returns the host. For any other target, the
 * result's data is NULL. */
struct bytes target_take_host(struct bytes *target);
/* Writes the path, decoded and without dot segments, and then the query, each with a zero. Returns
 * the end, or NULL if they are not valid. */
char *target_put(char *to, struct bytes target);

/* response.c */
/* Answers with an error status, and closes the connection; or resets it in mid-response. */
void response_refuse(struct connection *connection, int status);
/* Sends the next stage's response, or a part of it. Returns whether the response is over: `msg` was
 * its last part, or it was invalid and the connection has been closed. */
bool response_take(struct connection *connection, struct fwp_msg *msg);

/* waiting.c. The client's timeouts. */
void waiting_init(void);
void waiting_update(struct connection *connection); /* after any change of its state */
void waiting_stop(struct connection *connection);
void waiting_on_timer(void);

/* http.c. Appends to a buffer. Without memory, it resets the connection and returns false. */
bool buffer_add(struct connection *connection, struct buffer *buffer, const void *data, size_t len);

#endif
