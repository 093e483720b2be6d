/* A middlebox that acts on the first byte of a UDP payload over IPv4. */
#include <fwp.h>

static uint8_t seen, changes;

static void on_settings(void)
{
    changes++;
}

static void on_packet(struct fwp_msg *msg)
{
    uint8_t *payload = msg->data + 28;
    if (msg->len < 32 || msg->data[0] != 0x45 || msg->data[9] != 17) {
        fwp_forward(msg);
        return;
    }
    const char *mark = fwp_setting("marks.0"), *second = fwp_setting("marks.1");
    msg->data[26] = msg->data[27] = 0; /* no checksum */
    seen++;
    switch (payload[0]) {
    case 's': /* stamps it */
        payload[1] = seen, payload[2] = mark ? *mark : '-',
        payload[3] = second ? *second : '0' + changes;
        break;
    case 'f': /* changes the byte at an offset, and keeps the header's checksum right */
        msg->data[payload[1]] ^= 1;
        msg->data[5] ^= payload[1] < 20;
        break;
    case 'c':
        __builtin_trap();
    }
    fwp_forward(msg);
}

FWP_STAGE(.on_settings = on_settings, .on_message = on_packet, .on_reply = on_packet);
