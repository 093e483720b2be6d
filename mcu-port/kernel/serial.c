/* IP over a serial line: SLIP, RFC 1055. */
#include "kernel.h"

enum {
    END = 0xc0,
    ESCAPE = 0xdb,
    ESCAPED_END = 0xdc,
    ESCAPED_ESCAPE = 0xdd
};

static uint8_t packet[MTU];
static size_t filled; /* bytes of the packet so far; MTU + 1 if it is too long */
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
    board_serial_send(END); /* ends whatever line noise the receiver has gathered */
    for (; len--; bytes++) {
        if (*bytes == END || *bytes == ESCAPE) {
            board_serial_send(ESCAPE);
            board_serial_send(*bytes == END ? ESCAPED_END : ESCAPED_ESCAPE);
        } else {
            board_serial_send(*bytes);
        }
    }
    board_serial_send(END);
}

/* Reads at most MTU bytes in one call, so that line noise cannot hold up the timers. */
bool link_receive(struct received *received)
{
    static const uint8_t no_mac[6];
    for (int taken = 0; taken < MTU; taken++) {
        int byte = board_serial_receive();
        if (byte < 0)
            return false;
        bool was_escaped = is_escaped;
        is_escaped = byte == ESCAPE;
        if (is_escaped)
            continue;
        if (byte == END) {
            *received = (struct received){packet, filled, no_mac};
            filled = 0;
            break;
        }
        if (was_escaped)
            byte = byte == ESCAPED_END ? END : ESCAPE;
        if (filled < MTU)
            packet[filled] = (uint8_t)byte;
        if (filled <= MTU)
            filled++;
    }
    return true;
}
