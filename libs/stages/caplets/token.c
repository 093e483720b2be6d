/* Verifies a request and the token in it. */
#include "token.h"
#include <string.h>

enum {
    HEADER_SIZE = 3,
    MAX_GRANTS = ABI_LEDGER_IDS / 2,
    MAX_ITEMS = 32,
    MAX_STEPS = 4096,
    MAX_EARLY_US = 60000000, /* so that no holder can push a counter out of reach */
};

enum part {
    GRANT = 1,
    REQUEST,
    SEALED,
};

enum item {
    NONCE = 1,
    CAPABILITY,
    NAME,
    SEQUENCE,
    EXPIRES = 16, /* constraints, from here on */
    SOURCE,
    IDENTITY,
    PROGRAM,
};

struct chain {
    struct bytes frames, last;
    uint8_t tag[KEY_SIZE];
};

/* Takes the next frame or item. Returns its kind, or 0 if there is no whole one. */
static int take_entry(struct bytes *rest, struct bytes *value)
{
    if (rest->len < HEADER_SIZE)
        return 0;
    int kind = rest->at[0];
    size_t len = rest->at[1] | (size_t)rest->at[2] << 8;
    if (!kind || len > rest->len - HEADER_SIZE)
        return 0;
    *value = (struct bytes){rest->at + HEADER_SIZE, len};
    *rest = (struct bytes){value->at + len, rest->len - HEADER_SIZE - len};
    return kind;
}

static uint64_t read_u64(const uint8_t *at)
{
    uint64_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

static bool is_valid_item(int kind, struct bytes value)
{
    if (kind == CAPABILITY || kind == NAME || kind == IDENTITY) {
        for (size_t i = 0; i < value.len; i++)
            if (value.at[i] <= ' ' || value.at[i] > '~')
                return false;
        return value.len && value.len < sizeof (struct caplet){}.procedure;
    }
    if (kind == SOURCE)
        return (value.len == 5 || value.len == 17) && value.at[0] <= (value.len - 1) * 8;
    if (kind == PROGRAM)
        return value.len % 8 == 0;
    return kind == NONCE || ((kind == SEQUENCE || kind == EXPIRES) && value.len == 8);
}

static bool is_well_formed(struct bytes items)
{
    struct bytes value;
    for (int kind, count = 0; (kind = take_entry(&items, &value));)
        if (++count > MAX_ITEMS || !is_valid_item(kind, value))
            return false;
    return !items.len;
}

/* Takes grants up to a request, and works out their tags. */
static int take_chain(struct bytes key, struct bytes *rest, struct chain *chain,
                      struct abi_ask *ask)
{
    chain->frames.at = rest->at;
    for (int grants = 0;; grants++) {
        int part = take_entry(rest, &chain->last);
        if (!(part == GRANT || (part == REQUEST && grants)) || !is_well_formed(chain->last))
            return ABI_TOKEN_MALFORMED;
        if (part == GRANT && grants == MAX_GRANTS)
            return ABI_TOKEN_OVERSIZE;
        hmac_sha256(chain->tag, key.at, key.len, chain->last.at - HEADER_SIZE,
                    chain->last.len + HEADER_SIZE);
        key = (struct bytes){chain->tag, KEY_SIZE};
        chain->frames.len = (size_t)(rest->at - chain->frames.at);
        if (part == REQUEST)
            return 0;
        ask->ids[ask->id_count++] = read_u64(chain->tag);
    }
}

/* Whether a frame has this item, or a capability whose `*` covers it. */
static bool has_item(struct bytes items, int kind, struct bytes wanted)
{
    struct bytes held;
    for (int found; (found = take_entry(&items, &held));) {
        if (found != kind)
            continue;
        bool is_wildcard = kind == CAPABILITY && held.at[held.len - 1] == '*';
        if ((is_wildcard ? wanted.len >= held.len - 1 : wanted.len == held.len) &&
            !memcmp(held.at, wanted.at, held.len - is_wildcard))
            return true;
    }
    return false;
}

static bool only_narrows(struct bytes frames)
{
    struct bytes parent = {}, child, value;
    for (take_entry(&frames, &parent); take_entry(&frames, &child); parent = child) {
        int kind;
        for (struct bytes items = child; (kind = take_entry(&items, &value));)
            if ((kind == CAPABILITY || kind == NAME) && !has_item(parent, kind, value))
                return false;
        for (struct bytes items = parent; (kind = take_entry(&items, &value));)
            if (kind >= EXPIRES && !has_item(child, kind, value))
                return false;
    }
    return true;
}

/* Finds the one item of this kind. */
static bool find_single(struct bytes items, int kind, struct bytes *value)
{
    struct bytes item;
    int count = 0;
    for (int found; (found = take_entry(&items, &item));)
        if (found == kind)
            *value = item, count++;
    return count == 1;
}

static bool is_in_prefix(const struct caplet *from, struct bytes prefix)
{
    size_t whole = prefix.at[0] / 8, part = prefix.at[0] % 8;
    return from->ip_version == (prefix.len == 5 ? 4 : 6) &&
           !memcmp(from->address, prefix.at + 1, whole) &&
           !(part && (from->address[whole] ^ prefix.at[1 + whole]) >> (8 - part));
}

static int check_constraints(struct bytes items, const struct caplet *facts, const uint8_t *body,
                             struct bytes names, int *steps)
{
    struct bytes value;
    for (int kind; (kind = take_entry(&items, &value));) {
        if (kind == EXPIRES && facts->time >= read_u64(value.at))
            return ABI_TOKEN_EXPIRED;
        if ((kind == SOURCE && !is_in_prefix(facts, value)) ||
            (kind == IDENTITY && !has_item(names, NAME, value)) ||
            (kind == PROGRAM && body && !program_allows(value, facts, body, steps)))
            return ABI_TOKEN_CONSTRAINED;
    }
    return 0;
}

static int authorize(const struct verifier *verifier, const struct chain chains[2],
                     const struct request *request)
{
    struct caplet facts = {.time = verifier->now_us / 1000000,
                           .ip_version = verifier->peer->ip_version,
                           .body_len = (uint32_t)request->body.len};
    memcpy(facts.address, verifier->peer->address, sizeof facts.address);
    memcpy(facts.procedure, request->procedure.at, request->procedure.len);
    /* A hello runs no procedure, and its body is a public key. */
    const uint8_t *body = request->type == HELLO ? NULL : request->body.at;
    int steps = MAX_STEPS;
    for (int i = 0; i < 2; i++) {
        int reason = !only_narrows(chains[i].frames)
                         ? ABI_TOKEN_DENIED
                         : check_constraints(chains[i].last, &facts, body, chains[1].last, &steps);
        if (reason)
            return reason;
    }
    return request->ask.value > verifier->now_us + MAX_EARLY_US ? ABI_TOKEN_EARLY : 0;
}

int verify(const struct verifier *verifier, struct bytes datagram, struct request *request)
{
    *request = (struct request){};
    if (datagram.len > MAX_DATAGRAM)
        return ABI_TOKEN_OVERSIZE;
    if (datagram.len < 2 || datagram.at[0] != VERSION || !datagram.at[1] || datagram.at[1] >= REPLY)
        return ABI_TOKEN_MALFORMED;
    request->type = datagram.at[1];

    struct bytes rest = {datagram.at + 2, datagram.len - 2}, sealed, sequence;
    struct chain chains[2] = {}; /* the token, and the one that proves an identity */
    int reason = take_chain(verifier->key, &rest, &chains[0], &request->ask);
    if (reason)
        return reason;
    request->ask.key = request->ask.ids[request->ask.id_count - 1];
    memcpy(request->key, chains[0].tag, KEY_SIZE);
    if (rest.len && rest.at[0] == GRANT) {
        if ((reason = take_chain(verifier->key, &rest, &chains[1], &request->ask)))
            return reason;
        hmac_sha256(request->key, request->key, KEY_SIZE, chains[1].tag, KEY_SIZE);
    }
    if (take_entry(&rest, &sealed) != SEALED || rest.len || sealed.len < SEAL_SIZE ||
        !find_single(chains[0].last, SEQUENCE, &sequence) ||
        !find_single(chains[0].last, CAPABILITY, &request->procedure) ||
        request->procedure.at[request->procedure.len - 1] == '*')
        return ABI_TOKEN_MALFORMED;
    request->ask.value = read_u64(sequence.at);

    if (request->type == SECRET_CALL && !verifier->shared)
        return ABI_TOKEN_FORGED;
    if (request->type == SECRET_CALL)
        hmac_sha256(request->key, request->key, KEY_SIZE, verifier->shared, KEY_SIZE);
    request->body = (struct bytes){sealed.at, sealed.len - SEAL_SIZE};
    if (!unseal(request->key, (uint8_t[NONCE_SIZE]){}, datagram.at, datagram.len - sealed.len,
                request->body.at, request->body.len))
        return ABI_TOKEN_FORGED;
    request->is_authentic = true;
    return authorize(verifier, chains, request);
}
