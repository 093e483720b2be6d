/* What callee.c and caller.c need of the codec in service.c. */
#ifndef SERVICE_CODEC_H
#define SERVICE_CODEC_H

#include "service.h"

#define MAX_ERROR_LEN 120 /* bytes of a failure's text */
#define UNSENDABLE_RESULT "it ran, but its result is over its limits, or not UTF-8"

struct span {
    uint8_t *start, *end;
};

static inline size_t span_len(struct span span)
{
    return (size_t)(span.end - span.start);
}

/* Whether the bytes are valid UTF-8 without a zero. */
bool service_is_text(const uint8_t *data, size_t len);

/* Decodes into a zeroed struct. Returns false if the input is malformed, or over its limits. */
bool service_decode(const struct service_field *fields, struct span in, void *message);

/* Encodes at the end of `room`. Returns false if the message is over its limits, or not UTF-8. */
bool service_encode(const struct service_field *fields, const void *message, struct span room,
                    struct span *encoded);

#endif
