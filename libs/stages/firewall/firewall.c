/* The `firewall` stage, a stateful packet filter. The first rule that matches decides whether a
 * packet may open a connection, and the connection's later packets follow that verdict. When the
 * rules change, each connection is checked again at its next packet. */
#include "../inet.h"
#include <stdlib.h>

/* A rule, as the build's firewall.py packs it. Each range includes both of its bounds. */
struct rule {
    uint8_t accept;
    uint8_t directions; /* a bit for each enum fwp_direction */
    uint8_t ip_version; /* or 0 for both */
    struct {
        uint8_t low, high;
    } protocols;
    uint8_t source_len, destination_len; /* of the prefixes below, in bits */
    uint8_t unused;
    struct {
        uint16_t low, high;
    } source_ports, ports;
    uint8_t source[16], destination[16];
};

/* A connection's state is kept in the bits of its context pointer, so it needs no memory. The bits
 * from GENERATION_STEP up hold the generation of the rules that last checked it. */
enum {
    OPENED = 3, /* a bit for each direction in which it was opened */
    REVOKED_SHIFT = 2,
    REVOKED = OPENED << REVOKED_SHIFT, /* where such a bit moves if newer rules refuse it */
    ENDING = 16,                       /* a FIN or a RST has passed */
    GENERATION_STEP = 32,
};

/* TCP's flags. */
enum {
    FLAG_FIN = 1,
    FLAG_SYN = 2,
    FLAG_RST = 4,
    FLAG_ACK = 16
};

static struct rule *rules;
static size_t rule_count;
static bool accepts_by_default;
static uintptr_t generation; /* of the rules; a multiple of GENERATION_STEP */

static uint8_t hex_digit(char digit)
{
    return (uint8_t)(digit <= '9' ? digit - '0' : digit - 'a' + 10);
}

static void read_settings(void)
{
    const char *text = fwp_setting("rules"); /* an array of struct rule, in hexadecimal */
    rule_count = strlen(text) / 2 / sizeof *rules;
    free(rules);
    rules = malloc(rule_count * sizeof *rules + 1); /* never 0 bytes */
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
            rule->protocols.low <= peer->protocol && peer->protocol <= rule->protocols.high &&
            rule->ports.low <= endpoints.port && endpoints.port <= rule->ports.high &&
            rule->source_ports.low <= endpoints.source_port &&
            endpoints.source_port <= rule->source_ports.high &&
            is_in_prefix(rule->source, rule->source_len, endpoints.source) &&
            is_in_prefix(rule->destination, rule->destination_len, endpoints.destination))
            return rule->accept;
    return accepts_by_default;
}

/* What a packet can do to its connection. */
enum role {
    INVALID,
    ORDINARY,     /* may open a connection, or be part of one */
    ECHO_REQUEST, /* needs a connection that was opened in its own direction, and may open it */
    TCP_SYN,      /* may open a connection, which replaces one that was ending */
    CONTINUES,    /* needs an open connection */
    TCP_END,      /* needs an open connection, and marks it as ending */
    ECHO_REPLY,   /* needs a connection that was opened in the other direction */
};

static enum role role_of_tcp(uint8_t flags)
{
    switch (flags & (FLAG_FIN | FLAG_SYN | FLAG_RST | FLAG_ACK)) {
    case FLAG_SYN:
        return TCP_SYN;
    case FLAG_ACK: /* may reopen it, so that a connection can outlive an instance */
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

static bool is_icmp_error(uint8_t type, bool v4)
{
    if (v4)
        return type == ICMP_UNREACHABLE || type == ICMP_TIME_EXCEEDED ||
               type == ICMP_PARAMETER_PROBLEM;
    return type >= ICMP6_UNREACHABLE && type <= ICMP6_PARAMETER_PROBLEM;
}

static enum role role_of_icmp(uint8_t type, bool v4)
{
    if (type == (v4 ? ICMP_ECHO_REQUEST : ICMP6_ECHO_REQUEST))
        return ECHO_REQUEST;
    if (type == (v4 ? ICMP_ECHO_REPLY : ICMP6_ECHO_REPLY))
        return ECHO_REPLY;
    return ORDINARY;
}

/* An earlier group may be hostile, so a packet's addresses and ports have to match the connection
 * that it came on. For an ICMP error, the gateway checks that. */
static enum role role_of(const struct fwp_msg *msg, const struct fwp_peer *peer)
{
    struct fwp_msg inner = {.data = msg->data, .len = msg->len};
    int protocol = inet_unwrap(&inner);
    bool v4 = peer->ip_version == 4, is_icmp = protocol == (v4 ? INET_ICMP : INET_ICMP6);
    size_t min_len = 0; /* stays 0 for a protocol whose header is not read */
    if (protocol == INET_TCP)
        min_len = INET_TCP_HEADER;
    else if (protocol == INET_UDP || is_icmp)
        min_len = INET_UDP_HEADER;
    if (protocol < 0 || msg->data[0] >> 4 != peer->ip_version || inner.len < min_len)
        return INVALID;
    uint8_t type = is_icmp ? inner.data[0] : 0;
    if (is_icmp && is_icmp_error(type, v4))
        return CONTINUES;
    struct endpoints endpoints = endpoints_of(peer, msg->direction);
    bool has_right_addresses = v4 ? are_addresses(msg->data + 12, endpoints, 4)
                                  : are_addresses(msg->data + 8, endpoints, 16);
    if (!has_right_addresses || protocol != peer->protocol)
        return INVALID;
    if (is_icmp)
        return role_of_icmp(type, v4);
    if (min_len && (inet_get16(inner.data) != endpoints.source_port ||
                    inet_get16(inner.data + 2) != endpoints.port))
        return INVALID;
    return protocol == INET_TCP ? role_of_tcp(inner.data[13]) : ORDINARY;
}

/* The OPENED bits of which a connection must have one, for a packet to pass. */
static uintptr_t required_bits(enum role role, uintptr_t own_bit)
{
    if (role == ECHO_REQUEST)
        return own_bit;
    if (role == ECHO_REPLY)
        return OPENED ^ own_bit;
    return role == INVALID ? 0 : OPENED;
}

/* Brings a connection's state up to date, with any new rules and then with this packet. Returns
 * whether the packet may pass. */
__attribute__((noinline)) static bool update_state(const struct fwp_msg *msg, enum role role)
{
    const struct fwp_peer *peer = fwp_peer(msg->conn);
    uintptr_t before = (uintptr_t)fwp_context(msg->conn);
    uintptr_t state = before % GENERATION_STEP;
    for (int direction = 0;
         direction < 2 && before / GENERATION_STEP != generation / GENERATION_STEP; direction++) {
        uintptr_t opened = 1u << direction, revoked = opened << REVOKED_SHIFT;
        if (state & (opened | revoked))
            state = (state & ~(opened | revoked)) | (may_open(peer, direction) ? opened : revoked);
    }

    uintptr_t own_bit = 1u << msg->direction;
    if (role == TCP_SYN && state & ENDING)
        state = 0;
    uintptr_t needed = required_bits(role, own_bit);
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

/* Whether the packet may pass. It is out of line, so that its stack frame is gone before the next
 * stage runs. */
__attribute__((noinline)) static bool admits(const struct fwp_msg *msg)
{
    uintptr_t state = (uintptr_t)fwp_context(msg->conn) - generation;
    enum role role = role_of(msg, fwp_peer(msg->conn));
    bool is_established = state < GENERATION_STEP && state & OPENED; /* under the current rules */
    return (is_established && role == ORDINARY) || update_state(msg, role);
}

static void on_packet(struct fwp_msg *msg)
{
    if (admits(msg))
        fwp_forward(msg);
    else
        fwp_drop(msg);
}

FWP_STAGE(.on_init = read_settings, .on_settings = read_settings, .on_message = on_packet,
          .on_reply = on_packet);
