/* Rules judge the packet that opens a connection. The rest of it follows that verdict. */
#include "../inet.h"
#include <stdlib.h>

/* As edgectl/_internal/build/stages/firewall.py packs it. Ranges hold both their ends. */
struct rule {
    uint8_t accept, directions, ip_version, protocols[2], source_len, destination_len, unused;
    uint16_t source_ports[2], ports[2];
    uint8_t source[16], destination[16];
};

/* A connection's context: a bit for each direction in which it was opened; the same again for one
 * that later rules refused; and above them the edition of the rules that judged it. */
enum {
    OPENED = 3,
    REVOKED = 3 << 2,
    ENDING = 16,
    GENERATION_STEP = 32
};
enum {
    FLAG_FIN = 1,
    FLAG_SYN = 2,
    FLAG_RST = 4,
    FLAG_ACK = 16
};

static struct rule *rules;
static size_t rule_count;
static bool accepts_by_default;
static uintptr_t generation;

static uint8_t hex_digit(char digit)
{
    return (uint8_t)(digit <= '9' ? digit - '0' : digit - 'a' + 10);
}

static void read_settings(void)
{
    const char *text = fwp_setting("rules");
    rule_count = strlen(text) / 2 / sizeof *rules;
    free(rules);
    rules = malloc(rule_count * sizeof *rules + 1);
    if (!rules)
        fwp_fail("the rules do not fit; raise `memory`");
    for (size_t n = 0; n < rule_count * sizeof *rules; n++)
        ((uint8_t *)rules)[n] = (uint8_t)(hex_digit(text[2 * n]) << 4 | hex_digit(text[2 * n + 1]));
    accepts_by_default = !strcmp(fwp_setting("default"), "accept");
    generation += GENERATION_STEP;
}

static bool is_in_prefix(const uint8_t *prefix, uint8_t len, const uint8_t *address)
{
    size_t whole = len / 8;
    return !memcmp(prefix, address, whole) &&
           (len % 8 == 0 || (prefix[whole] ^ address[whole]) >> (8 - len % 8) == 0);
}

struct endpoints {
    const uint8_t *source, *destination;
    uint16_t source_port, port;
};

static struct endpoints endpoints_of(const struct fwp_peer *peer, int direction)
{
    if (direction == FWP_FORWARD)
        return (struct endpoints){peer->address, peer->local_address, peer->port, peer->local_port};
    return (struct endpoints){peer->local_address, peer->address, peer->local_port, peer->port};
}

static bool may_open(const struct fwp_peer *peer, int direction)
{
    struct endpoints endpoints = endpoints_of(peer, direction);
    for (const struct rule *rule = rules; rule < rules + rule_count; rule++)
        if (rule->directions >> direction & 1 &&
            (!rule->ip_version || rule->ip_version == peer->ip_version) &&
            rule->protocols[0] <= peer->protocol && peer->protocol <= rule->protocols[1] &&
            rule->ports[0] <= endpoints.port && endpoints.port <= rule->ports[1] &&
            rule->source_ports[0] <= endpoints.source_port &&
            endpoints.source_port <= rule->source_ports[1] &&
            is_in_prefix(rule->source, rule->source_len, endpoints.source) &&
            is_in_prefix(rule->destination, rule->destination_len, endpoints.destination))
            return rule->accept;
    return accepts_by_default;
}

enum role {
    INVALID,
    ORDINARY,     /* it may open a connection, or be part of one */
    ECHO_REQUEST, /* it opens one, unless one was opened this way */
    TCP_SYN,      /* the same, and a connection that was ending is over */
    CONTINUES,    /* it needs one */
    TCP_END,
    ECHO_REPLY, /* it needs one that was opened the other way */
};

static enum role role_of_tcp(uint8_t flags)
{
    switch (flags & (FLAG_FIN | FLAG_SYN | FLAG_RST | FLAG_ACK)) {
    case FLAG_SYN:
        return TCP_SYN;
    case FLAG_ACK: /* so a connection can outlive an instance */
        return ORDINARY;
    case FLAG_SYN | FLAG_ACK:
        return CONTINUES;
    case FLAG_FIN | FLAG_ACK:
    case FLAG_RST:
    case FLAG_RST | FLAG_ACK:
        return TCP_END;
    }
    return INVALID;
}

static bool are_addresses(const uint8_t *both, struct endpoints endpoints, size_t size)
{
    return !memcmp(both, endpoints.source, size) &&
           !memcmp(both + size, endpoints.destination, size);
}

/* An earlier group may be hostile, so a packet has to be of the connection that it came on. For an
 * ICMP error, the gateway sees to that. */
static enum role role_of(const struct fwp_msg *msg, const struct fwp_peer *peer)
{
    struct fwp_msg inner = {.data = msg->data, .len = msg->len};
    int protocol = inet_unwrap(&inner);
    bool v4 = peer->ip_version == 4, is_icmp = protocol == (v4 ? INET_ICMP : INET_ICMP6);
    size_t min_len = protocol == INET_TCP ? 20 : protocol == INET_UDP || is_icmp ? 8 : 0;
    if (protocol < 0 || msg->data[0] >> 4 != peer->ip_version || inner.len < min_len)
        return INVALID;
    uint8_t type = is_icmp ? inner.data[0] : 0;
    if (is_icmp && (v4 ? type == 3 || type == 11 || type == 12 : type >= 1 && type <= 4))
        return CONTINUES;
    struct endpoints endpoints = endpoints_of(peer, msg->direction);
    bool has_right_addresses = v4 ? are_addresses(msg->data + 12, endpoints, 4)
                                  : are_addresses(msg->data + 8, endpoints, 16);
    if (!has_right_addresses || protocol != peer->protocol)
        return INVALID;
    if (is_icmp)
        return type == (v4 ? 8 : 128)   ? ECHO_REQUEST
               : type == (v4 ? 0 : 129) ? ECHO_REPLY
                                        : ORDINARY;
    if (min_len && (inet_get16(inner.data) != endpoints.source_port ||
                    inet_get16(inner.data + 2) != endpoints.port))
        return INVALID;
    return protocol == INET_TCP ? role_of_tcp(inner.data[13]) : ORDINARY;
}

/* Brings a connection's state up to date, with new rules and with this packet. */
__attribute__((noinline)) static bool update_state(const struct fwp_msg *msg, enum role role)
{
    const struct fwp_peer *peer = fwp_peer(msg->conn);
    uintptr_t before = (uintptr_t)fwp_context(msg->conn), state = before % GENERATION_STEP;
    for (int direction = 0;
         direction < 2 && before / GENERATION_STEP != generation / GENERATION_STEP; direction++) {
        uintptr_t opened = 1u << direction, either = opened | opened << 2;
        if (state & either)
            state = (state & ~either) | (may_open(peer, direction) ? opened : opened << 2);
    }

    uintptr_t own_bit = 1u << msg->direction;
    if (role == TCP_SYN && state & ENDING)
        state = 0;
    uintptr_t needed = role == ECHO_REQUEST ? own_bit
                       : role == ECHO_REPLY ? OPENED ^ own_bit
                       : role == INVALID    ? 0
                                            : OPENED;
    bool may_start =
        role == ECHO_REQUEST || role == TCP_SYN || (role == ORDINARY && !(state & REVOKED));
    if (!(state & needed) && may_start && may_open(peer, msg->direction))
        state |= own_bit;
    if (role == TCP_END && state & OPENED)
        state |= ENDING;
    if (state + generation != before)
        fwp_set_context(msg->conn, (void *)(state + generation));
    return state & needed;
}

/* Out of line, so that its frame is gone before the next stage runs. */
__attribute__((noinline)) static bool admits(const struct fwp_msg *msg)
{
    uintptr_t state = (uintptr_t)fwp_context(msg->conn) - generation;
    enum role role = role_of(msg, fwp_peer(msg->conn));
    bool is_established = state < GENERATION_STEP && state & OPENED; /* by these rules */
    return (is_established && role == ORDINARY) || update_state(msg, role);
}

static void on_packet(struct fwp_msg *msg)
{
    admits(msg) ? (void)fwp_forward(msg) : fwp_drop(msg);
}

FWP_STAGE(.on_init = read_settings, .on_settings = read_settings, .on_message = on_packet,
          .on_reply = on_packet);
