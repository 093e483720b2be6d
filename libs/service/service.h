/* The tables that the build generates from a stage's .proto files (templates/service.c.j2), and the
 * code that interprets them. */
#ifndef SERVICE_H
#define SERVICE_H

#include <fwp_calls.h>

enum service_type {
    SERVICE_BOOL,
    SERVICE_INT32, /* which is sent as 64 bits */
    SERVICE_UNSIGNED,
    SERVICE_ZIGZAG,
    SERVICE_FIXED,
    SERVICE_STRING, /* from here on, a value has a length and is never packed */
    SERVICE_BYTES,
    SERVICE_MESSAGE,
};

enum service_shape {
    SERVICE_PLAIN,
    SERVICE_OPTIONAL, /* a bool at count_offset says whether it is present */
    SERVICE_REPEATED, /* a uint16_t at count_offset is the number of items */
};

/* A field of a message. A message's table lists its fields from the highest number down, and ends
 * in an entry with the number 0. */
struct service_field {
    uint32_t number;
    uint8_t type, shape;
    uint16_t offset, count_offset; /* in the message's C struct */
    uint16_t size;                 /* of one value in that struct */
    uint16_t max_size, max_count;
    const struct service_field *fields; /* the table of a SERVICE_MESSAGE */
};

/* A procedure that the stage serves. */
struct service_procedure {
    const char *name; /* NULL ends a list */
    const char *(*run)(const void *request, void *reply);
    const struct service_field *request, *reply;
    uint16_t request_size, reply_size, max_encoded;
};

/* A stage's callback, whose real type only its stub's `deliver` knows. */
typedef void (*service_callback)(void);

/* A procedure that the stage calls. */
struct service_stub {
    const char *backend, *name;
    void (*deliver)(service_callback on_result, void *context, const struct fwp_call_result *result,
                    const void *reply);
    const struct service_field *request, *reply;
    uint16_t reply_size, max_encoded; /* the latter is the request's */
    bool is_idempotent;
};

/* ---- service.c ---- */

/* Runs the call "PROCEDURE\nARGUMENTS". Replies with a byte 0 and the result, or with a byte 1 and
 * an error's text. */
void service_dispatch(const struct service_procedure *procedures, struct fwp_msg *msg);

/* ---- callee.c ---- */

/* Runs the calls in the next bytes of a stream. */
void service_serve(const struct service_procedure *procedures, struct fwp_msg *msg);

/* ---- caller.c. fwp_calls.h describes the arguments and the result. ---- */

int service_call(const struct service_stub *stub, const struct fwp_call *options,
                 const void *request, service_callback on_result, void *context);

#endif
