/* Verifies a request and the token in it.
 *
 * A token is a chain of frames: one or more grants, and then the request. Each frame's tag is an
 * HMAC under the tag before it, starting from the root key, so a holder can add frames but not
 * remove any. The tags are not sent: the last is the key that seals the body. A frame is a list of
 * items, and may only narrow what its parent allows. Frames and items are both encoded as a byte of
 * kind, a 16-bit little-endian length and a value. */
#include "token.h"
#include <string.h>

enum {
    HEADER_SIZE = 3,
    MAX_GRANTS = ABI_LEDGER_IDS / 2,
    MAX_ITEMS = 32,
    MAX_STEPS = 4096,
    /* How far ahead of the clock a sequence number may be, so that no holder can push a token's
     * counter out of reach. */
    MAX_EARLY_US = 60000000,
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
    struct bytes frames;   /* all of them */
    struct bytes last;     /* the items of the request frame */
    uint8_t tag[KEY_SIZE]; /* of that frame */
};

/* The chains of a datagram. */
enum {
    TOKEN,          /* grants the call */
    IDENTITY_PROOF, /* optional: proves the names that IDENTITY constraints ask for */
    CHAINS,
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
    if (kind == SOURCE) /* a prefix's length in bits, and an IPv4 or IPv6 address */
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

/* Takes a chain's frames, up to and including its request, and computes their tags. Adds each
 * grant's id to `ask`, for the ledger to check for revocation. Returns 0 or an ABI_TOKEN_
 * reason. */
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
        size_t compared = is_wildcard ? held.len - 1 : held.len;
        bool has_right_len = is_wildcard ? wanted.len >= compared : wanted.len == compared;
        if (has_right_len && !memcmp(held.at, wanted.at, compared))
            return true;
    }
    return false;
}

/* Whether each frame has only capabilities and names that its parent has, and keeps all of its
 * parent's constraints. */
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

/* Finds the item of this kind. Returns false unless there is exactly one. */
static bool find_single(struct bytes items, int kind, struct bytes *value)
{
    struct bytes item;
    int count = 0;
    for (int found; (found = take_entry(&items, &item));) {
        if (found == kind) {
            *value = item;
            count++;
        }
    }
    return count == 1;
}

static bool is_in_prefix(const struct caplet *from, struct bytes prefix)
{
    size_t whole = prefix.at[0] / 8, part = prefix.at[0] % 8;
    return from->ip_version == (prefix.len == 5 ? 4 : 6) &&
           !memcmp(from->address, prefix.at + 1, whole) &&
           !(part && (from->address[whole] ^ prefix.at[1 + whole]) >> (8 - part));
}

/* Returns 0, or the reason why a frame's constraints refuse the request. `names` is the last frame
 * of the identity proof. If `body` is NULL, programs are not run. */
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

/* Decides whether an authentic request is allowed. Returns 0 or an ABI_TOKEN_ reason. */
static int authorize(const struct verifier *verifier, const struct chain chains[CHAINS],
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
    for (int i = 0; i < CHAINS; i++) {
        if (!only_narrows(chains[i].frames))
            return ABI_TOKEN_DENIED;
        int reason =
            check_constraints(chains[i].last, &facts, body, chains[IDENTITY_PROOF].last, &steps);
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
    struct chain chains[CHAINS] = {};
    int reason = take_chain(verifier->key, &rest, &chains[TOKEN], &request->ask);
    if (reason)
        return reason;
    request->ask.key = request->ask.ids[request->ask.id_count - 1];
    memcpy(request->key, chains[TOKEN].tag, KEY_SIZE);
    if (rest.len && rest.at[0] == GRANT) {
        reason = take_chain(verifier->key, &rest, &chains[IDENTITY_PROOF], &request->ask);
        if (reason)
            return reason;
        hmac_sha256(request->key, request->key, KEY_SIZE, chains[IDENTITY_PROOF].tag, KEY_SIZE);
    }
    if (take_entry(&rest, &sealed) != SEALED || rest.len || sealed.len < SEAL_SIZE ||
        !find_single(chains[TOKEN].last, SEQUENCE, &sequence) ||
        !find_single(chains[TOKEN].last, CAPABILITY, &request->procedure) ||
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
