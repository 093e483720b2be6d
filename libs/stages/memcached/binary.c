/* Refuses each request of memcached's deprecated binary protocol, in that protocol. */
#include "../inet.h"
#include "session.h"

#define BINARY_RESPONSE 0x81
#define NOT_SUPPORTED 0x83
#define QUIT 0x07
#define QUIT_QUIETLY 0x17

/* Where the fields of a header start. */
#define MAGIC 0
#define OPCODE 1
#define STATUS 6
#define BODY_LENGTH 8
#define OPAQUE 12

static const char REASON[] = "The binary protocol is not supported: use the text or meta protocol";

static void respond(const uint8_t *request, uint16_t status, const char *body, uint16_t len)
{
    uint8_t header[BINARY_HEADER] = {[MAGIC] = BINARY_RESPONSE, [OPCODE] = request[OPCODE]};
    inet_put16(header + STATUS, status);
    inet_put16(header + BODY_LENGTH + 2, len);
    memcpy(header + OPAQUE, request + OPAQUE, 4);
    emit(header, sizeof header);
    emit(body, len);
}

void binary_refuse(struct session *session, const uint8_t header[BINARY_HEADER])
{
    if (header[MAGIC] != BINARY_REQUEST || header[OPCODE] == QUIT_QUIETLY) {
        session->has_quit = true;
    } else if (header[OPCODE] == QUIT) {
        respond(header, 0, "", 0);
        session->has_quit = true;
    } else {
        respond(header, NOT_SUPPORTED, REASON, sizeof REASON - 1);
        session->to_fill =
            (uint32_t)inet_get16(header + BODY_LENGTH) << 16 | inet_get16(header + BODY_LENGTH + 2);
    }
}
