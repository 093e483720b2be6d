/* Reads and writes the frames of a WebSocket (RFC 6455) that a handler has accepted. No extension
 * is offered. A WebSocket that `route` passes to a backend does not come here. */
#include "../../http/utf8.h"
#include "http.h"

#define MAX_HEADER 14   /* bytes: two, eight of length, and four of mask */
#define MAX_CONTROL 125 /* bytes of a control frame's payload */
#define OPCODE 0x0f
#define RESERVED_BITS 0x70
#define MASKED 0x80
#define LENGTH_IN_16_BITS 126
#define LENGTH_IN_64_BITS 127

enum close_code {
    CLOSE_PROTOCOL_ERROR = 1002,
    CLOSE_NOT_UTF8 = 1007,
    CLOSE_TOO_BIG = 1009,
    CLOSE_INTERNAL_ERROR = 1011,
};

struct websocket {
    /* The frame that is being read. */
    uint8_t header[MAX_HEADER], header_len;
    bool is_in_payload;
    uint64_t payload_len, payload_read;
    uint8_t control[MAX_CONTROL];

    /* The message that is being read. `part` is a struct request_start and the unsent data, and is
     * freed between messages. */
    uint8_t opcode; /* 0 between messages */
    uint64_t message_len;
    struct utf8 utf8;
    struct buffer part;

    bool is_sending; /* the handler has sent a part of a message, and more follow */

    /* The answer to the latest ping, while the client is slow to read. */
    bool owes_pong;
    uint8_t pong[MAX_CONTROL], pong_len;
};

/* How many bytes before `end` belong to a character that is not whole yet. */
static size_t utf8_unfinished(const struct utf8 *state, const uint8_t *end)
{
    if (!state->left)
        return 0;
    const uint8_t *first = end - 1;
    while (*first < 0xc0)
        first--;
    return (size_t)(end - first);
}

/* ---- Writing ---- */

static void send_frame(struct connection *connection, uint8_t first_byte, struct bytes payload)
{
    uint8_t frame[MAX_HEADER + payload.len], *to = frame;
    int length_bytes = payload.len < LENGTH_IN_16_BITS ? 0 : payload.len <= UINT16_MAX ? 2 : 8;
    *to++ = first_byte;
    *to++ = !length_bytes       ? (uint8_t)payload.len
            : length_bytes == 2 ? LENGTH_IN_16_BITS
                                : LENGTH_IN_64_BITS;
    while (length_bytes--)
        *to++ = (uint8_t)((uint64_t)payload.len >> 8 * length_bytes);
    char *end = put_bytes((char *)to, payload);
    struct bytes whole = {(char *)frame, (size_t)(end - (char *)frame)};
    rt_release_input(connection->conn);
    http1_send(connection, &(struct response){.body = whole, .more = true});
}

void websocket_send_pong(struct connection *connection)
{
    struct websocket *websocket = connection->websocket;
    if (!websocket->owes_pong)
        return;
    websocket->owes_pong = false;
    struct bytes payload = {(char *)websocket->pong, websocket->pong_len};
    send_frame(connection, WEBSOCKET_FINAL | WEBSOCKET_PONG, payload);
}

static void send_close(struct connection *connection, struct bytes payload)
{
    websocket_send_pong(connection);
    send_frame(connection, WEBSOCKET_FINAL | WEBSOCKET_CLOSE, payload);
    connection_close(connection);
}

void websocket_close(struct connection *connection, uint16_t code)
{
    send_close(connection, (struct bytes){(char[]){(char)(code >> 8), (char)code}, 2});
}

void websocket_send(struct connection *connection, const struct response *response)
{
    struct websocket *websocket = connection->websocket;
    struct bytes frame = response->body;
    uint8_t first_byte = frame.len && response->more ? (uint8_t)*frame.data : 0;
    uint8_t opcode = first_byte & ~WEBSOCKET_FINAL, final = first_byte & WEBSOCKET_FINAL;
    if (opcode == WEBSOCKET_TEXT || opcode == WEBSOCKET_BINARY) {
        struct bytes payload = {frame.data + 1, frame.len - 1};
        send_frame(connection, websocket->is_sending ? final : final | opcode, payload);
        websocket->is_sending = !final;
    } else if (opcode == WEBSOCKET_CLOSE && final && frame.len <= 1 + MAX_CONTROL) {
        send_close(connection, (struct bytes){frame.data + 1, frame.len - 1});
    } else {
        fwp_log("a WebSocket was closed: a stage sent on it without fwp_websocket_send");
        websocket_close(connection, CLOSE_INTERNAL_ERROR);
    }
}

/* ---- Reading ---- */

static bool is_control(const struct websocket *websocket)
{
    return (websocket->header[0] & OPCODE) >= WEBSOCKET_CLOSE;
}

/* The bytes of the header that hold a long length. The header's second byte must have come. */
static size_t extended_length_len(const struct websocket *websocket)
{
    uint8_t length = websocket->header[1] & ~MASKED;
    return length == LENGTH_IN_64_BITS ? 8 : length == LENGTH_IN_16_BITS ? 2 : 0;
}

/* Whether a header's first two bytes are allowed at this point. */
static bool is_allowed(const struct websocket *websocket)
{
    uint8_t first = websocket->header[0], second = websocket->header[1], opcode = first & OPCODE;
    if (first & RESERVED_BITS || !(second & MASKED))
        return false;
    if (is_control(websocket))
        return opcode <= WEBSOCKET_PONG && first & WEBSOCKET_FINAL &&
               (second & ~MASKED) <= MAX_CONTROL;
    return opcode <= WEBSOCKET_BINARY && (opcode == WEBSOCKET_CONTINUATION) == !!websocket->opcode;
}

/* Passes on the unsent data, but for the start of a character, which waits for the next part. */
static void forward_part(struct connection *connection, bool more)
{
    struct websocket *websocket = connection->websocket;
    struct buffer *part = &websocket->part;
    uint8_t type = websocket->opcode == WEBSOCKET_TEXT ? TUNNEL_IS_TEXT : 0;
    struct request_start start = {.flags = type | (more ? TUNNEL_HAS_MORE : 0)};
    memcpy(part->data, &start, sizeof start);
    size_t len = part->len - utf8_unfinished(&websocket->utf8, part->data + part->len);
    if (fwp_forward(&(struct fwp_msg){part->data, len, connection->conn, .more = true}) == FWP_FULL)
        connection_abort(connection);
    buffer_remove(part, sizeof start, len - sizeof start);
}

static void take_close(struct connection *connection, const uint8_t *payload, size_t len)
{
    struct utf8 reason = {0};
    unsigned code = len >= 2 ? (unsigned)payload[0] << 8 | payload[1] : 0;
    if (!len)
        send_close(connection, (struct bytes){0});
    else if (!rt_is_close_code(code))
        websocket_close(connection, CLOSE_PROTOCOL_ERROR);
    else if (!utf8_continue(&reason, payload + 2, len - 2) || reason.left)
        websocket_close(connection, CLOSE_NOT_UTF8);
    else
        websocket_close(connection, (uint16_t)code);
}

/* While the client is slow to read, only its latest ping gets a pong (RFC 6455 section 5.5.3). So
 * pongs cannot pile up, and its messages are still read while a handler keeps the output full. */
static void take_ping(struct connection *connection, const uint8_t *payload, size_t len)
{
    struct websocket *websocket = connection->websocket;
    memcpy(websocket->pong, payload, len);
    websocket->pong_len = (uint8_t)len;
    websocket->owes_pong = true;
    if (!fwp_is_blocked(connection->conn, FWP_REPLY))
        websocket_send_pong(connection);
}

static void end_frame(struct connection *connection)
{
    struct websocket *websocket = connection->websocket;
    uint8_t opcode = websocket->header[0] & OPCODE;
    websocket->is_in_payload = false;
    websocket->header_len = 0;
    if (opcode == WEBSOCKET_CLOSE) {
        take_close(connection, websocket->control, websocket->payload_len);
    } else if (opcode == WEBSOCKET_PING) {
        take_ping(connection, websocket->control, websocket->payload_len);
    } else if (opcode != WEBSOCKET_PONG && websocket->header[0] & WEBSOCKET_FINAL) {
        if (websocket->utf8.left)
            websocket_close(connection, CLOSE_NOT_UTF8);
        else
            forward_part(connection, false);
        websocket->opcode = 0;
        websocket->message_len = 0;
        buffer_free(&websocket->part);
    }
}

/* Returns false if the heap is full. */
static bool begin_message(struct websocket *websocket)
{
    websocket->opcode = websocket->header[0] & OPCODE;
    return buffer_add(&websocket->part, &(struct request_start){0}, sizeof(struct request_start));
}

static void begin_payload(struct connection *connection)
{
    struct websocket *websocket = connection->websocket;
    size_t length_len = extended_length_len(websocket);
    websocket->payload_len = length_len ? 0 : websocket->header[1] & ~MASKED;
    for (size_t n = 0; n < length_len; n++)
        websocket->payload_len = websocket->payload_len << 8 | websocket->header[2 + n];
    websocket->payload_read = 0;
    websocket->is_in_payload = true;
    if (!is_control(websocket)) {
        if (websocket->payload_len > http_settings.max_body - websocket->message_len) {
            websocket_close(connection, CLOSE_TOO_BIG);
            return;
        }
        websocket->message_len += websocket->payload_len;
        if (!websocket->opcode && !begin_message(websocket)) {
            connection_abort(connection);
            return;
        }
    }
    if (!websocket->payload_len)
        end_frame(connection);
}

static void read_header_byte(struct connection *connection, uint8_t byte)
{
    struct websocket *websocket = connection->websocket;
    websocket->header[websocket->header_len++] = byte;
    if (websocket->header_len == 2 && !is_allowed(websocket))
        websocket_close(connection, CLOSE_PROTOCOL_ERROR);
    else if (websocket->header_len > 2 &&
             websocket->header_len == 6 + extended_length_len(websocket))
        begin_payload(connection);
}

static void unmask(struct websocket *websocket, uint8_t *data, size_t len)
{
    const uint8_t *mask = websocket->header + websocket->header_len - 4;
    for (size_t n = 0; n < len; n++)
        data[n] ^= mask[(websocket->payload_read + n) % 4];
    websocket->payload_read += len;
}

/* Returns how many bytes it consumed. That is 0 if the current part was full, and was passed on. */
static size_t read_data(struct connection *connection, const uint8_t *data, size_t len)
{
    struct websocket *websocket = connection->websocket;
    struct buffer *part = &websocket->part;
    size_t room = sizeof(struct request_start) + MAX_BODY_PART - part->len;
    len = len < room ? len : room;
    if (!room) {
        forward_part(connection, true);
    } else if (!buffer_add(part, data, len)) {
        connection_abort(connection);
    } else {
        uint8_t *added = part->data + part->len - len;
        unmask(websocket, added, len);
        if (websocket->opcode == WEBSOCKET_TEXT && !utf8_continue(&websocket->utf8, added, len))
            websocket_close(connection, CLOSE_NOT_UTF8);
    }
    return len;
}

size_t websocket_read(struct connection *connection, const uint8_t *data, size_t len)
{
    struct websocket *websocket = connection->websocket;
    if (!websocket->is_in_payload) {
        read_header_byte(connection, *data);
        return 1;
    }
    uint64_t left = websocket->payload_len - websocket->payload_read;
    len = len < left ? len : left;
    if (is_control(websocket))
        unmask(websocket, memcpy(websocket->control + websocket->payload_read, data, len), len);
    else
        len = read_data(connection, data, len);
    if (websocket->payload_read == websocket->payload_len && connection->reading != CLOSED)
        end_frame(connection);
    return len;
}

bool websocket_start(struct connection *connection)
{
    connection->websocket = calloc(1, sizeof *connection->websocket);
    return connection->websocket;
}

void websocket_free(struct websocket *websocket)
{
    if (websocket)
        buffer_free(&websocket->part);
    free(websocket);
}
