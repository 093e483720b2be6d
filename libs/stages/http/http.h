/* The state and the internal calls of the `http` stage, an HTTP server.
 *
 * http.c has the hooks. http1.c reads HTTP/1.1, with head.c to parse its heads, and
 * http1_response.c writes it. The folder h2 does the same for HTTP/2. Both versions share request.c
 * and target.c, which make the later stages' messages; response.c, which checks those stages'
 * answers; access.c; and waiting.c, which applies the timeouts. */
#ifndef HTTP_H
#define HTTP_H

#include "../../http/buffer.h"
#include "../../http/text.h"
#include "../../runtime/request.h"
#include "../timeouts.h"

#define MAX_HEAD (16 << 10) /* bytes of a request's head, a chunk's size line, or all trailers */
#define WEBSOCKET_KEY_LEN 24

/* Which requests' bodies go to the later stages as they come, and not in parts of 48 KiB. */
enum streaming {
    STREAM_NONE,
    STREAM_LONG, /* all but those with an announced length that fits one part */
    STREAM_ALL,
};

extern struct http_settings {
    uint64_t max_body;
    enum streaming streaming;
    bool merges_slashes, keeps_access_log;
} http_settings;

/* A request and its response. */
struct request {
    uint32_t conn;   /* the connection on which the later stages get the request */
    uint32_t client; /* the client's connection, which over HTTP/1.1 is the same */
    /* The next message for the later stages: `head_len` bytes, as runtime/request.h lays them out,
     * and then the part of the body that has not been passed on. */
    struct buffer message;
    size_t head_len;
    bool is_head; /* the method is HEAD */
    bool is_websocket, is_streamed;
    bool awaits_response; /* the later stages have the request, and have not finished answering */

    bool responding; /* the response's head has been sent, and more parts follow */
    bool has_body, has_trailers;
    int64_t response_left; /* bytes still to come of an announced length; or -1 */

    bool is_recorded; /* `record` has been begun, and not yet sent */
    struct abi_response record;
    uint64_t started_ns;
    struct buffer access_text;
};

/* What a connection expects next from its client. */
enum reading {
    HEAD,
    BODY,       /* of a request that is not chunked */
    CHUNK_LINE, /* the line with a chunk's size */
    CHUNK,
    CHUNK_END, /* the CRLF after a chunk's data */
    TRAILERS,
    COMPLETE, /* nothing, until the request has been answered */
    TUNNEL,   /* any bytes, or a WebSocket's frames */
    HTTP2,
    CLOSED, /* nothing ever again */
};

/* What a connection, or a stream of HTTP/2, waits for. */
enum waiting {
    WAIT_HEADER = 1,
    WAIT_BODY,
    WAIT_KEEPALIVE,
    WAIT_SEND,      /* for the client to take more of a response, or to close after the last one */
    WAIT_LINGER,    /* for the client to close, after a timeout */
    WAIT_ABANDONED, /* for more of a response, after the client has half-closed */
};

struct connection {
    bool is_stream; /* false; context_of tells this struct from a struct h2_stream by it */
    uint32_t conn;
    enum reading reading;
    bool is_tls;
    bool may_start_h2; /* nothing has come yet that rules HTTP/2 out */
    bool client_ended;
    bool is_idle;   /* a response has ended, and nothing has come since */
    bool timed_out; /* a timeout has been counted for this connection */
    uint64_t sent;  /* bytes of all responses */
    struct wait wait;
    struct h2_session *h2;

    /* For HTTP/1.1. */
    struct request request;
    struct buffer line; /* a head or a line that is not whole yet */
    size_t trailers_len;
    uint64_t left; /* bytes still to come, of the body or of the current chunk */
    bool is_http_1_0;
    bool keeps_alive;      /* the connection stays open after the response */
    bool wants_continue;   /* the request has `Expect: 100-continue` */
    bool is_chunked;       /* the response's body is sent in chunks */
    int websocket_refusal; /* 0, or the status for a request that cannot become a WebSocket */
    char websocket_key[WEBSOCKET_KEY_LEN];
    struct websocket *websocket;
};

/* One message of a response, checked. */
struct response {
    bool has_head;
    struct response_start start;
    struct bytes headers, trailers; /* names and values, each ending in a zero */
    struct bytes body;
    bool more;
};

/* ---- Both versions ---- */

/* request.c. Writes the head's strings into `message`. `length` is the body's, or -1 if that is
 * unknown. Returns 0, or the HTTP status with which to refuse the request. */
int request_begin(struct request *request, struct httparse_head *head, int64_t length);
int request_too_large(void); /* logs that a body is over `max_body`, and returns the status */
size_t request_unsent(const struct request *request); /* bytes of body in `message` */
/* Passes on up to one part of the body, and returns its length. If `has_ended`, and the part is all
 * that is left, it is the last. */
size_t request_forward(struct request *request, bool has_ended);
void request_free(struct request *request);

/* target.c */
bool host_is_valid(struct bytes host);
/* Takes the scheme and host off an absolute target, and returns the host. For any other target, the
 * result's data is NULL. */
struct bytes target_take_host(struct bytes *target);
/* Writes the path, decoded and without dot segments, and then the target as it came, each with a
 * zero. Returns the end, or NULL if they are not valid. */
char *target_put(char *to, struct bytes target);

/* response.c. Reads a later stage's message. If that is not valid, it logs why and returns false.
 */
bool response_read(struct request *request, const struct fwp_msg *msg, struct response *response);
const char *response_date(void);

/* access.c. Each request that is begun gets one record. `head` is NULL if it could not be parsed.
 */
void access_begin(struct request *request, const struct connection *connection, uint8_t version,
                  const struct httparse_head *head);
void access_tunnel(const struct request *request);
void access_end(struct request *request);

/* waiting.c */
void waiting_init(void);
void waiting_update(struct connection *connection); /* after any change of its state */
void waiting_for(struct wait *wait, uint8_t kind);
void waiting_stop(struct wait *wait);
void waiting_on_timer(void);

/* ---- HTTP/1.1 ---- */

/* http1.c */
void http1_on_message(struct connection *connection, struct fwp_msg *msg);
void http1_on_reply(struct connection *connection, struct fwp_msg *msg);
void http1_on_end(struct connection *connection, enum fwp_direction direction);
void connection_close(struct connection *connection);
void connection_abort(struct connection *connection);

/* head.c. Parses a whole head, begins the request, and sets up the reading of its body. Returns 0,
 * or the HTTP status with which to refuse the request. */
int head_parse(struct connection *connection, const uint8_t *text, size_t len);

/* http1_response.c */
/* Sends a response of this stage's own, and closes the connection; or resets it in mid-response.
 * `headers` is whole lines. */
void http1_answer(struct connection *connection, int status, const char *headers, const char *body);
void http1_refuse(struct connection *connection, int status);
void http1_send(struct connection *connection, const struct response *response);

/* plain_port.c. Answers the request if it came on `tls`'s `http_port`, and returns whether it did.
 */
bool plain_port_answer(struct connection *connection);

/* websocket.c. Reads and writes the frames of a WebSocket that a handler has accepted. */
bool websocket_start(struct connection *connection);
size_t websocket_read(struct connection *connection, const uint8_t *data, size_t len);
void websocket_send(struct connection *connection, const struct response *response);
void websocket_send_pong(struct connection *connection); /* if one is owed */
void websocket_close(struct connection *connection, uint16_t code);
void websocket_free(struct websocket *websocket);

/* ---- HTTP/2. The folder h2 is compiled only with WITH_H2, and called only if that is set. ---- */

#ifndef WITH_H2
#define WITH_H2 0
#endif

#define H2_PREFACE_HEAD "PRI * HTTP/2.0\r\n\r\n" /* as much of the preface as looks like a head */

struct h2_stream;

/* h2/session.c */
void h2_init(void);
void h2_start(struct connection *connection);
void h2_receive(struct connection *connection, const uint8_t *data, size_t len);
uint8_t h2_current_wait(const struct connection *connection);
void h2_wind_down(struct h2_session *session); /* ends it once its present streams are over */
void h2_end(struct connection *connection, uint32_t error); /* with a GOAWAY of that code */
void h2_free(struct connection *connection);

/* h2/output.c */
void h2_flush_soon(struct h2_session *session);

/* h2/stream.c. The hooks of a stream's child connection. */
void h2_stream_on_reply(struct h2_stream *stream, const struct fwp_msg *msg);
void h2_stream_on_drain(struct h2_stream *stream);
void h2_stream_on_end(struct h2_stream *stream);
void h2_stream_on_close(struct h2_stream *stream);
/* Returns false if the stream was not to blame, and has been given more time. */
bool h2_stream_on_timeout(struct h2_stream *stream, uint8_t kind, uint64_t duration_ns);

/* The context of a connection is one of these two, and the other is NULL. */
struct context {
    struct connection *connection;
    struct h2_stream *stream;
};

static inline struct context context_of(uint32_t conn)
{
    void *context = fwp_context(conn);
    if (WITH_H2 && context && *(bool *)context)
        return (struct context){.stream = context};
    return (struct context){.connection = context};
}

#endif
