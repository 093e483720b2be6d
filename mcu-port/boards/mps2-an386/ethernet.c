/* The driver for the board's LAN9118 Ethernet controller, whose FIFOs move little-endian words. */
#include "board.h"

#define NIC(offset) REGISTER(0x40200000 + (offset))

/* The offsets of the controller's registers. */
enum {
    RX_DATA = 0x00,
    TX_DATA = 0x20,
    RX_STATUS = 0x40,
    IRQ_CFG = 0x54,
    INT_STS = 0x58,
    INT_EN = 0x5c,
    TX_CFG = 0x70,
    RX_FIFO_INF = 0x7c,
    TX_FIFO_INF = 0x80,
    MAC_CSR_CMD = 0xa4,
    MAC_CSR_DATA = 0xa8,
};

/* The MAC's own registers, which are reached through MAC_CSR_CMD. */
enum {
    MAC_CR = 1,
    MAC_ADDRH,
    MAC_ADDRL
};
enum {
    HAS_FRAME = 1 << 3,
    FRAME_ERROR = 1 << 15,
    FIRST_AND_LAST = 3 << 12,
    MAC_TX_AND_RX = 3 << 2,
    CRC_SIZE = 4,
    HEADER_SIZE = 14, /* Ethernet's */
};

#define MAC_CSR_BUSY (1u << 31)

static void write_mac_register(uint32_t index, uint32_t value)
{
    NIC(MAC_CSR_DATA) = value;
    NIC(MAC_CSR_CMD) = MAC_CSR_BUSY | index;
    while (NIC(MAC_CSR_CMD) & MAC_CSR_BUSY)
        ;
}

void board_ethernet_power(bool is_on, const uint8_t *mac)
{
    write_mac_register(MAC_ADDRL, mac[0] | mac[1] << 8 | mac[2] << 16 | (uint32_t)mac[3] << 24);
    write_mac_register(MAC_ADDRH, mac[4] | mac[5] << 8);
    NIC(IRQ_CFG) = 0x111; /* on, active high, push-pull */
    NIC(INT_EN) = HAS_FRAME;
    NIC(TX_CFG) = 6; /* the transmitter is on, even though its status FIFO is never read */
    write_mac_register(MAC_CR, is_on ? MAC_TX_AND_RX : 0);
}

size_t board_ethernet_receive(uint8_t *to, size_t room)
{
    NIC(INT_STS) = HAS_FRAME;
    uint32_t frames = NIC(RX_FIFO_INF) >> 16 & 0xff;
    if (!frames)
        return 0;
    uint32_t status = NIC(RX_STATUS);
    uint32_t len = status >> 16 & 0x3fff;
    uint32_t word = 0;
    for (size_t i = 0; i < len; i++, word >>= 8) {
        if (i % 4 == 0)
            word = NIC(RX_DATA);
        if (i < room)
            to[i] = (uint8_t)word;
    }
    /* A damaged frame is reported as one that was cut short, which the kernel drops. */
    return status & FRAME_ERROR || len <= CRC_SIZE ? room + 1 : len - CRC_SIZE;
}

void board_ethernet_send(const uint8_t head[14], const uint8_t *body, size_t len)
{
    uint32_t total = HEADER_SIZE + len, word = 0;
    /* Drop the frame unless the FIFO has room for it, two command words and padding. */
    if ((NIC(TX_FIFO_INF) & 0xffff) < total + 12)
        return;
    NIC(TX_DATA) = FIRST_AND_LAST | total;
    NIC(TX_DATA) = total;
    for (size_t i = 0; i < total; i++) {
        word |= (uint32_t)(i < HEADER_SIZE ? head[i] : body[i - HEADER_SIZE]) << i % 4 * 8;
        if (i % 4 == 3 || i + 1 == total) {
            NIC(TX_DATA) = word;
            word = 0;
        }
    }
}
