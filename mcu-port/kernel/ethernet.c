/* The Ethernet link, with ARP for the board's one address. There is no ARP cache: a reply goes to
 * the MAC address that its flow's last packet came from. */
#include "kernel.h"

/* The Ethernet header. The EtherTypes of IPv4 (0x0800) and ARP (0x0806) have the same high byte. */
enum {
    SOURCE_MAC = 6,
    TYPE_HIGH = 12,
    TYPE_LOW = 13,
    HEADER_SIZE = 14,
    HIGH_BYTE = 0x08,
    LOW_BYTE_IPV4 = 0x00,
    LOW_BYTE_ARP = 0x06,
};

/* An ARP packet. Its sender and its target are each a MAC address and then an IPv4 address. */
enum {
    ARP_OPERATION = 7, /* the offset of that field's low byte */
    ARP_SENDER = 8,
    ARP_TARGET = 18,
    ARP_SIZE = 28,
    ARP_REQUEST = 1,
    ARP_REPLY = 2,
};

static const uint8_t own_mac[6] = MAC, next_hop[4] = NEXT_HOP;
/* What every ARP packet for IPv4 over Ethernet starts with. */
static const uint8_t arp_start[ARP_OPERATION] = {0, 1, 8, 0, 6, 4, 0};
static uint8_t frame[HEADER_SIZE + MTU];
static bool is_finding_hub;

void link_power(bool is_on)
{
    board_ethernet_power(is_on, own_mac);
}

static void send(const uint8_t *mac, uint8_t type, const uint8_t *body, size_t len)
{
    uint8_t head[HEADER_SIZE] = {[TYPE_HIGH] = HIGH_BYTE, [TYPE_LOW] = type};
    memcpy(head, mac, 6);
    memcpy(head + SOURCE_MAC, own_mac, 6);
    board_ethernet_send(head, body, len);
}

void link_send(const uint8_t *mac, const uint8_t *packet, size_t len)
{
    send(mac, LOW_BYTE_IPV4, packet, len);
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
    send(mac, LOW_BYTE_ARP, arp, sizeof arp);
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
    /* Ignore other protocols, and frames that claim to come from a multicast address. */
    if (len <= HEADER_SIZE || frame[TYPE_HIGH] != HIGH_BYTE || frame[SOURCE_MAC] & 1)
        return len > 0;
    if (frame[TYPE_LOW] == LOW_BYTE_IPV4)
        *received = (struct received){frame + HEADER_SIZE, len - HEADER_SIZE, frame + SOURCE_MAC};
    else if (frame[TYPE_LOW] == LOW_BYTE_ARP && len >= HEADER_SIZE + ARP_SIZE)
        handle_arp(frame + HEADER_SIZE);
    return true;
}
