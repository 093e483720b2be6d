/* The tables that the build generates from a service's .proto (templates/service.c.j2), and the
 * codec that interprets them. */
#ifndef SERVICE_H
#define SERVICE_H

#include <fwp.h>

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

struct service_procedure {
    const char *name; /* NULL ends a list */
    const char *(*run)(const void *request, void *reply);
    const struct service_field *request, *reply;
    uint16_t request_size, reply_size, max_encoded;
};

/* Runs the call "PROCEDURE\nARGUMENTS". Replies with a byte 0 and the result, or with a byte 1 and
 * an error's text. */
void service_dispatch(const struct service_procedure *procedures, struct fwp_msg *msg);

#endif
