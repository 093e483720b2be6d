/* Ethernet, and ARP for the board's one address. Replies go to the sender's hardware address. */
#include "kernel.h"

enum {
    HEADER_SIZE = 14,
    ARP_SIZE = 28,
    ARP_OPERATION = 7,
    ARP_SENDER = 8,
    ARP_TARGET = 18,
    ARP_REQUEST = 1,
    ARP_REPLY = 2
};

static const uint8_t own_mac[6] = MAC, next_hop[4] = NEXT_HOP;
static const uint8_t arp_start[ARP_OPERATION] = {0, 1, 8, 0, 6, 4, 0};
static uint8_t frame[HEADER_SIZE + MTU];
static bool is_finding_hub;

void link_power(bool is_on)
{
    board_ethernet_power(is_on, own_mac);
}

static void send(const uint8_t *mac, uint8_t type, const uint8_t *body, size_t len)
{
    uint8_t head[HEADER_SIZE] = {[12] = 8, type};
    memcpy(head, mac, 6);
    memcpy(head + 6, own_mac, 6);
    board_ethernet_send(head, body, len);
}

void link_send(const uint8_t *mac, const uint8_t *packet, size_t len)
{
    send(mac, 0, packet, len);
}

static void send_arp(uint8_t operation, const uint8_t *mac, const uint8_t *address)
{
    uint8_t arp[ARP_SIZE];
    memcpy(arp, arp_start, ARP_OPERATION);
    arp[ARP_OPERATION] = operation;
    memcpy(arp + ARP_SENDER, own_mac, 6);
    memcpy(arp + ARP_SENDER + 6, own_address, 4);
    memcpy(arp + ARP_TARGET, mac, 6);
    memcpy(arp + ARP_TARGET + 6, address, 4);
    send(mac, 6, arp, sizeof arp);
}

void link_find_hub(void)
{
    is_finding_hub = true;
    send_arp(ARP_REQUEST, (const uint8_t *)"\xff\xff\xff\xff\xff\xff", next_hop);
}

static void handle_arp(const uint8_t *arp)
{
    if (memcmp(arp, arp_start, ARP_OPERATION) || memcmp(arp + ARP_TARGET + 6, own_address, 4))
        return;
    if (arp[ARP_OPERATION] == ARP_REQUEST) {
        send_arp(ARP_REPLY, arp + ARP_SENDER, arp + ARP_SENDER + 6);
    } else if (SLEEPS && is_finding_hub && !memcmp(arp + ARP_SENDER + 6, next_hop, 4)) {
        is_finding_hub = false;
        gateway_poll_hub(arp + ARP_SENDER);
    }
}

bool link_receive(struct received *received)
{
    size_t len = board_ethernet_receive(frame, sizeof frame);
    if (len <= HEADER_SIZE || frame[12] != 8 || frame[6] & 1)
        return len;
    if (frame[13] == 0)
        *received = (struct received){frame + HEADER_SIZE, len - HEADER_SIZE, frame + 6};
    else if (frame[13] == 6 && len >= HEADER_SIZE + ARP_SIZE)
        handle_arp(frame + HEADER_SIZE);
    return true;
}
