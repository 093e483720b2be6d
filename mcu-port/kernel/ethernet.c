/* Ethernet, and ARP for the board's one address. Replies go to the sender's hardware address. */
#include "kernel.h"

enum {
    HEAD = 14,
    ARP_SIZE = 28,
    OPERATION = 7,
    SENDER = 8,
    TARGET = 18,
    ASKS = 1,
    TELLS = 2
};

static const uint8_t own_mac[6] = MAC, hub_or_router[4] = NEXT_HOP;
static const uint8_t arp_start[OPERATION] = {0, 1, 8, 0, 6, 4, 0};
static uint8_t frame[HEAD + MTU];
static bool is_finding_hub;

void link_power(bool is_on)
{
    board_ethernet_power(is_on, own_mac);
}

static void send(const uint8_t *mac, uint8_t type, const uint8_t *body, size_t len)
{
    uint8_t head[HEAD] = {[12] = 8, type};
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
    memcpy(arp, arp_start, OPERATION);
    arp[OPERATION] = operation;
    memcpy(arp + SENDER, own_mac, 6);
    memcpy(arp + SENDER + 6, own_address, 4);
    memcpy(arp + TARGET, mac, 6);
    memcpy(arp + TARGET + 6, address, 4);
    send(mac, 6, arp, sizeof arp);
}

void link_find_hub(void)
{
    is_finding_hub = true;
    send_arp(ASKS, (const uint8_t *)"\xff\xff\xff\xff\xff\xff", hub_or_router);
}

static void take_arp(const uint8_t *arp)
{
    if (memcmp(arp, arp_start, OPERATION) || memcmp(arp + TARGET + 6, own_address, 4))
        return;
    if (arp[OPERATION] == ASKS) {
        send_arp(TELLS, arp + SENDER, arp + SENDER + 6);
    } else if (SLEEPS && is_finding_hub && !memcmp(arp + SENDER + 6, hub_or_router, 4)) {
        is_finding_hub = false;
        gateway_poll_hub(arp + SENDER);
    }
}

bool link_receive(struct arrival *arrival)
{
    size_t len = board_ethernet_receive(frame, sizeof frame);
    if (len <= HEAD || frame[12] != 8 || frame[6] & 1)
        return len;
    if (frame[13] == 0)
        *arrival = (struct arrival){frame + HEAD, len - HEAD, frame + 6};
    else if (frame[13] == 6 && len >= HEAD + ARP_SIZE)
        take_arp(frame + HEAD);
    return true;
}
