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
    EDITION = 32
};
enum {
    FIN = 1,
    SYN = 2,
    RST = 4,
    ACK = 16
};

static struct rule *rules;
static size_t rule_count;
static bool accepts_others;
static uintptr_t edition;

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
    accepts_others = !strcmp(fwp_setting("default"), "accept");
    edition += EDITION;
}

static bool is_within(const uint8_t *prefix, uint8_t len, const uint8_t *address)
{
    size_t whole = len / 8;
    return !memcmp(prefix, address, whole) &&
           (len % 8 == 0 || (prefix[whole] ^ address[whole]) >> (8 - len % 8) == 0);
}

struct ends {
    const uint8_t *source, *destination;
    uint16_t source_port, port;
};

static struct ends ends_of(const struct fwp_peer *peer, int direction)
{
    if (direction == FWP_FORWARD)
        return (struct ends){peer->address, peer->local_address, peer->port, peer->local_port};
    return (struct ends){peer->local_address, peer->address, peer->local_port, peer->port};
}

static bool may_open(const struct fwp_peer *peer, int direction)
{
    struct ends ends = ends_of(peer, direction);
    for (const struct rule *it = rules; it < rules + rule_count; it++)
        if (it->directions >> direction & 1 &&
            (!it->ip_version || it->ip_version == peer->ip_version) &&
            it->protocols[0] <= peer->protocol && peer->protocol <= it->protocols[1] &&
            it->ports[0] <= ends.port && ends.port <= it->ports[1] &&
            it->source_ports[0] <= ends.source_port && ends.source_port <= it->source_ports[1] &&
            is_within(it->source, it->source_len, ends.source) &&
            is_within(it->destination, it->destination_len, ends.destination))
            return it->accept;
    return accepts_others;
}

enum role {
    INVALID,
    OPENS,     /* it may open a connection, or be part of one */
    ASKS,      /* it opens one, unless one was opened this way */
    RESTARTS,  /* the same, and a connection that was ending is over */
    CONTINUES, /* it needs one */
    ENDS,
    ANSWERS, /* it needs one that was opened the other way */
};

static enum role role_of_tcp(uint8_t flags)
{
    switch (flags & (FIN | SYN | RST | ACK)) {
    case SYN:
        return RESTARTS;
    case ACK: /* so a connection can outlive an instance */
        return OPENS;
    case SYN | ACK:
        return CONTINUES;
    case FIN | ACK:
    case RST:
    case RST | ACK:
        return ENDS;
    }
    return INVALID;
}

static bool are_addresses(const uint8_t *both, struct ends ends, size_t size)
{
    return !memcmp(both, ends.source, size) && !memcmp(both + size, ends.destination, size);
}

/* An earlier group may be hostile, so a packet has to be of the connection that it came on. For an
 * ICMP error, the gateway sees to that. */
static enum role role_of(const struct fwp_msg *msg, const struct fwp_peer *peer)
{
    struct fwp_msg inner = {.data = msg->data, .len = msg->len};
    int protocol = inet_unwrap(&inner);
    bool v4 = peer->ip_version == 4, is_icmp = protocol == (v4 ? INET_ICMP : INET_ICMP6);
    size_t least = protocol == INET_TCP ? 20 : protocol == INET_UDP || is_icmp ? 8 : 0;
    if (protocol < 0 || msg->data[0] >> 4 != peer->ip_version || inner.len < least)
        return INVALID;
    uint8_t type = is_icmp ? inner.data[0] : 0;
    if (is_icmp && (v4 ? type == 3 || type == 11 || type == 12 : type >= 1 && type <= 4))
        return CONTINUES;
    struct ends ends = ends_of(peer, msg->direction);
    bool is_between =
        v4 ? are_addresses(msg->data + 12, ends, 4) : are_addresses(msg->data + 8, ends, 16);
    if (!is_between || protocol != peer->protocol)
        return INVALID;
    if (is_icmp)
        return type == (v4 ? 8 : 128) ? ASKS : type == (v4 ? 0 : 129) ? ANSWERS : OPENS;
    if (least &&
        (inet_get16(inner.data) != ends.source_port || inet_get16(inner.data + 2) != ends.port))
        return INVALID;
    return protocol == INET_TCP ? role_of_tcp(inner.data[13]) : OPENS;
}

/* Brings a connection's state up to date, with new rules and with this packet. */
__attribute__((noinline)) static bool judge(const struct fwp_msg *msg, enum role role)
{
    const struct fwp_peer *peer = fwp_peer(msg->conn);
    uintptr_t before = (uintptr_t)fwp_context(msg->conn), state = before % EDITION;
    for (int way = 0; way < 2 && before / EDITION != edition / EDITION; way++) {
        uintptr_t opened = 1u << way, either = opened | opened << 2;
        if (state & either)
            state = (state & ~either) | (may_open(peer, way) ? opened : opened << 2);
    }

    uintptr_t own = 1u << msg->direction;
    if (role == RESTARTS && state & ENDING)
        state = 0;
    uintptr_t needed = role == ASKS      ? own
                       : role == ANSWERS ? OPENED ^ own
                       : role == INVALID ? 0
                                         : OPENED;
    bool asks = role == ASKS || role == RESTARTS || (role == OPENS && !(state & REVOKED));
    if (!(state & needed) && asks && may_open(peer, msg->direction))
        state |= own;
    if (role == ENDS && state & OPENED)
        state |= ENDING;
    if (state + edition != before)
        fwp_set_context(msg->conn, (void *)(state + edition));
    return state & needed;
}

/* Out of line, so that its frame is gone before the next stage runs. */
__attribute__((noinline)) static bool admits(const struct fwp_msg *msg)
{
    uintptr_t state = (uintptr_t)fwp_context(msg->conn) - edition;
    enum role role = role_of(msg, fwp_peer(msg->conn));
    bool is_settled = state < EDITION && state & OPENED; /* by these rules */
    return (is_settled && role == OPENS) || judge(msg, role);
}

static void on_packet(struct fwp_msg *msg)
{
    admits(msg) ? (void)fwp_forward(msg) : fwp_drop(msg);
}

FWP_STAGE(.on_init = read_settings, .on_settings = read_settings, .on_message = on_packet,
          .on_reply = on_packet);
