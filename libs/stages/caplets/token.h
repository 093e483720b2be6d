/* The verifier. It works in place, and has no state. docs/caplets.md has the format. */
#ifndef TOKEN_H
#define TOKEN_H

#include "abi.h"
#include "caplet.h"
#include "crypto.h"

enum {
    VERSION = 1,
    MAX_DATAGRAM = 1472,
};

enum type {
    CALL = 1,
    HELLO,
    SECRET_CALL,
    REPLY,
};

struct bytes {
    uint8_t *at;
    size_t len;
};

struct verifier {
    struct bytes key;
    const uint8_t *shared; /* what this connection's hello agreed, or NULL */
    const struct fwp_peer *peer;
    uint64_t now_us;
};

struct request {
    bool is_authentic; /* only then is the rest set, and a refusal answered */
    uint8_t type, key[KEY_SIZE];
    struct bytes procedure, body;
    struct abi_ask ask; /* for its token's counter and its sequence number */
};

/* Returns 0 or an ABI_TOKEN_ reason. Replay and revocation are the ledger's to find. */
int verify(const struct verifier *verifier, struct bytes datagram, struct request *request);

/* Runs eBPF on `head`, which `body` follows. It takes from `*steps`. */
bool program_allows(struct bytes code, const struct caplet *head, const uint8_t *body, int *steps);

#endif
