/* IP over a serial line: SLIP, RFC 1055. */
#include "kernel.h"

enum {
    END = 0xc0,
    ESCAPE = 0xdb,
    ESCAPED_END = 0xdc,
    ESCAPED_ESCAPE = 0xdd
};

static uint8_t packet[MTU];
static size_t filled; /* up to one past the end */
static bool is_escaped;

void link_power(bool is_on)
{
    board_serial_power(is_on);
}

void link_find_hub(void)
{
    gateway_poll_hub(NULL);
}

void link_send(const uint8_t *mac, const uint8_t *bytes, size_t len)
{
    (void)mac;
    board_serial_send(END); /* ends any noise */
    for (; len--; bytes++) {
        if (*bytes == END || *bytes == ESCAPE)
            board_serial_send(ESCAPE);
        board_serial_send(*bytes == END ? ESCAPED_END : *bytes == ESCAPE ? ESCAPED_ESCAPE : *bytes);
    }
    board_serial_send(END);
}

/* Takes only so much at a time, so that noise holds up no timer. */
bool link_receive(struct received *received)
{
    static const uint8_t no_mac[6];
    for (int taken = 0, byte; taken < MTU; taken++) {
        if ((byte = board_serial_receive()) < 0)
            return false;
        bool was_escaped = is_escaped;
        if ((is_escaped = byte == ESCAPE))
            continue;
        if (byte == END) {
            *received = (struct received){packet, filled, no_mac};
            filled = 0;
            break;
        }
        if (filled < MTU)
            packet[filled] = !was_escaped ? (uint8_t)byte : byte == ESCAPED_END ? END : ESCAPE;
        filled += filled <= MTU;
    }
    return true;
}
