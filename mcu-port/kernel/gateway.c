/* The board's IPv4 layer. It checks which packets are for the chain, and that each packet from the
 * chain belongs to its flow. On a device that sleeps, it also turns the link on and off. */
#include "inet.h"
#include "kernel.h"

/* The offsets of fields in an IPv4 header. */
enum {
    FLAGS = 6,
    PROTOCOL = 9,
    SOURCE = 12,
    DESTINATION = 16,
};

#define FRAGMENT_BITS 0x3fff /* "more fragments", and the offset */
#define FIRST_MULTICAST 224  /* as the first byte of an address */
#define NOT_DROPPED COUNT_KINDS

const uint8_t own_address[4] = ADDRESS;
static const uint16_t ports[] = PORTS; /* ends in 0 */
static uint64_t next_poll_ns;
static uint64_t link_off_ns = NEVER; /* when to turn the link off; NEVER while it is off */

static uint16_t checksum(uint32_t start, const uint8_t *data, size_t len)
{
    return inet_checksum(inet_sum(start, data, len));
}

static uint16_t udp_checksum(const uint8_t *ip, const uint8_t *udp, size_t len)
{
    return checksum(inet_sum(INET_UDP + len, ip + SOURCE, 8), udp, len);
}

static bool listens_on(uint16_t port)
{
    for (size_t i = 0; ports[i]; i++)
        if (ports[i] == port)
            return true;
    return false;
}

/* Checks a packet, and passes it to its client. Returns why it was dropped, or NOT_DROPPED. */
static enum count admit(const uint8_t *ip, size_t len, const uint8_t *mac)
{
    if (len < INET_V4_HEADER || ip[0] >> 4 != 4)
        return len >= INET_V4_HEADER && ip[0] >> 4 == 6 ? UNCLAIMED : MALFORMED;
    size_t start = (ip[0] & 15u) * 4, end = inet_get16(ip + 2);
    if (memcmp(ip + DESTINATION, own_address, 4))
        return UNCLAIMED;
    if (start < INET_V4_HEADER || end > len || start > end || !ip[SOURCE] ||
        ip[SOURCE] >= FIRST_MULTICAST)
        return MALFORMED;
    if (checksum(0, ip, start))
        return CHECKSUM;
    if (inet_get16(ip + FLAGS) & FRAGMENT_BITS)
        return FRAGMENT;
    if (end - start < 8)
        return MALFORMED;

    const uint8_t *transport = ip + start;
    struct flow_key flow_key = {.protocol = ip[PROTOCOL]};
    memcpy(flow_key.address, ip + SOURCE, 4);
    if (flow_key.protocol == INET_UDP &&
        listens_on(flow_key.local_port = inet_get16(transport + 2))) {
        size_t udp_len = inet_get16(transport + 4);
        if (udp_len < 8 || udp_len > end - start)
            return MALFORMED;
        if (inet_get16(transport + 6) && udp_checksum(ip, transport, udp_len))
            return CHECKSUM;
        flow_key.port = inet_get16(transport);
    } else if (flow_key.protocol == INET_ICMP && ANSWERS_PING &&
               transport[0] == ICMP_ECHO_REQUEST) {
        if (checksum(0, transport, end - start))
            return CHECKSUM;
        flow_key.port = inet_get16(transport + 4);
    } else {
        return UNCLAIMED;
    }
    clients_receive(&flow_key, mac, ip, end);
    return NOT_DROPPED;
}

bool gateway_receive(void)
{
    struct received received = {};
    if (!link_receive(&received))
        return false;
    enum count reason = NOT_DROPPED;
    if (received.len > MTU)
        reason = TOO_LARGE;
    else if (received.len)
        reason = admit(received.packet, received.len, received.mac);
    if (reason != NOT_DROPPED)
        add_count(reason, 1);
    return true;
}

static bool belongs_to_flow(const struct flow_key *flow_key, const uint8_t *ip, size_t len)
{
    const uint8_t *transport = ip + INET_V4_HEADER;
    if (len < INET_V4_HEADER + 8 || ip[0] != 0x45 || inet_get16(ip + 2) != len ||
        inet_get16(ip + FLAGS) & FRAGMENT_BITS || ip[PROTOCOL] != flow_key->protocol ||
        memcmp(ip + SOURCE, own_address, 4) || memcmp(ip + DESTINATION, flow_key->address, 4))
        return false;
    if (flow_key->protocol == INET_ICMP)
        return transport[0] == ICMP_ECHO_REPLY && inet_get16(transport + 4) == flow_key->port;
    return inet_get16(transport) == flow_key->local_port &&
           inet_get16(transport + 2) == flow_key->port;
}

void gateway_send(const struct flow *flow, const uint8_t *packet, size_t len)
{
    if (!belongs_to_flow(&flow->flow_key, packet, len))
        return add_count(FORGED, 1);
    if (SLEEPS && link_off_ns == NEVER)
        return add_count(ASLEEP, 1);
    link_off_ns = board_now_ns() + AWAKE_NS;
    link_send(flow->mac, packet, len);
}

void gateway_poll_hub(const uint8_t *mac)
{
    static const uint8_t poll[] = POLL;
    link_send(mac, poll, sizeof poll);
}

uint64_t gateway_maintain(void)
{
    if (!SLEEPS)
        return NEVER;
    uint64_t now = board_now_ns();
    if (now >= next_poll_ns) {
        next_poll_ns = now + EVERY_NS;
        link_off_ns = now + AWAKE_NS;
        link_power(true);
        link_find_hub();
    } else if (now >= link_off_ns) {
        link_off_ns = NEVER;
        link_power(false);
    }
    return earlier(next_poll_ns, link_off_ns);
}
