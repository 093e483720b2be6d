/* IPv4: what is for the chain, what may leave it, and when a sleepy device listens. */
#include "inet.h"
#include "kernel.h"

enum {
    IP = 20,
    FLAGS = 6,
    PROTOCOL = 9,
    SOURCE = 12,
    DESTINATION = 16,
    ECHO = 8,
    FRAGMENTED = 0x3fff
};

const uint8_t own_address[4] = ADDRESS;
static const uint16_t ports[] = PORTS;
static uint64_t poll_ns, doze_ns = NEVER;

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

/* Returns why it is dropped, or COUNTS. */
static enum count admit(const uint8_t *ip, size_t len, const uint8_t *mac)
{
    if (len < IP || ip[0] >> 4 != 4)
        return len >= IP && ip[0] >> 4 == 6 ? UNCLAIMED : MALFORMED;
    size_t start = (ip[0] & 15u) * 4, end = inet_get16(ip + 2);
    if (memcmp(ip + DESTINATION, own_address, 4))
        return UNCLAIMED;
    if (start < IP || end > len || start > end || !ip[SOURCE] || ip[SOURCE] >= 224)
        return MALFORMED;
    if (checksum(0, ip, start))
        return CHECKSUM;
    if (inet_get16(ip + FLAGS) & FRAGMENTED)
        return FRAGMENT;
    if (end - start < 8)
        return MALFORMED;

    const uint8_t *inner = ip + start;
    struct ends ends = {.protocol = ip[PROTOCOL]};
    memcpy(ends.address, ip + SOURCE, 4);
    if (ends.protocol == INET_UDP && listens_on(ends.local_port = inet_get16(inner + 2))) {
        size_t own = inet_get16(inner + 4);
        if (own < 8 || own > end - start)
            return MALFORMED;
        if (inet_get16(inner + 6) && udp_checksum(ip, inner, own))
            return CHECKSUM;
        ends.port = inet_get16(inner);
    } else if (ends.protocol == INET_ICMP && ANSWERS_PING && inner[0] == ECHO) {
        if (checksum(0, inner, end - start))
            return CHECKSUM;
        ends.port = inet_get16(inner + 4);
    } else {
        return UNCLAIMED;
    }
    clients_arrive(&ends, mac, ip, end);
    return COUNTS;
}

bool gateway_receive(void)
{
    struct arrival it = {};
    if (!link_receive(&it))
        return false;
    enum count reason = it.len > MTU ? TOO_LARGE
                        : it.len     ? admit(it.packet, it.len, it.mac)
                                     : COUNTS;
    if (reason != COUNTS)
        count(reason, 1);
    return true;
}

static bool is_on(const struct ends *ends, const uint8_t *ip, size_t len)
{
    const uint8_t *inner = ip + IP;
    if (len < IP + 8 || ip[0] != 0x45 || inet_get16(ip + 2) != len ||
        inet_get16(ip + FLAGS) & FRAGMENTED || ip[PROTOCOL] != ends->protocol ||
        memcmp(ip + SOURCE, own_address, 4) || memcmp(ip + DESTINATION, ends->address, 4))
        return false;
    if (ends->protocol == INET_ICMP)
        return !inner[0] && inet_get16(inner + 4) == ends->port;
    return inet_get16(inner) == ends->local_port && inet_get16(inner + 2) == ends->port;
}

void gateway_send(const struct flow *flow, const uint8_t *packet, size_t len)
{
    if (!is_on(&flow->ends, packet, len))
        return count(FORGED, 1);
    if (SLEEPS && doze_ns == NEVER)
        return count(ASLEEP, 1);
    doze_ns = board_now_ns() + AWAKE_NS;
    link_send(flow->mac, packet, len);
}

void gateway_poll_hub(const uint8_t *mac)
{
    static const uint8_t poll[] = POLL;
    link_send(mac, poll, sizeof poll);
}

uint64_t gateway_attend(void)
{
    if (!SLEEPS)
        return NEVER;
    uint64_t now = board_now_ns();
    if (now >= poll_ns) {
        poll_ns = now + EVERY_NS;
        doze_ns = now + AWAKE_NS;
        link_power(true);
        link_find_hub();
    } else if (now >= doze_ns) {
        doze_ns = NEVER;
        link_power(false);
    }
    return earlier(poll_ns, doze_ns);
}
