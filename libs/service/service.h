/* The tables that the build makes of a .proto, and the code that follows them. */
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
    SERVICE_OPTIONAL, /* its mark is a bool */
    SERVICE_REPEATED, /* its mark is a uint16_t */
};

/* A message is a list of these from the highest number down, and then one with the number 0. */
struct service_field {
    uint32_t number;
    uint8_t type, shape;
    uint16_t offset, mark; /* in the struct */
    uint16_t size;         /* of one value there */
    uint16_t max_size, max_count;
    const struct service_field *fields; /* of a message */
};

struct service_procedure {
    const char *name; /* NULL ends a list */
    const char *(*run)(const void *request, void *reply);
    const struct service_field *request, *reply;
    uint16_t request_size, reply_size, max_encoded;
};

/* Takes "PROCEDURE\nARGUMENTS". Replies with a 0 and the result, or with a 1 and a text. */
void service_dispatch(const struct service_procedure *procedures, struct fwp_msg *msg);

#endif
