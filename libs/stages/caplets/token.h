/* The verifier of capability tokens, which caplets.c calls for each datagram. It decrypts in place,
 * and has no state. docs/caplets.md has the format. */
#ifndef TOKEN_H
#define TOKEN_H

#include "abi.h"
#include "caplet.h"
#include "crypto.h"

enum {
    VERSION = 1,
    MAX_DATAGRAM = 1472,
};

/* A datagram's second byte, after VERSION. */
enum type {
    CALL = 1,
    HELLO,       /* an X25519 key exchange, for forward secrecy */
    SECRET_CALL, /* a call whose key also depends on that exchange */
    REPLY,
};

struct bytes {
    uint8_t *at;
    size_t len;
};

struct verifier {
    struct bytes key;      /* the service's root key */
    const uint8_t *shared; /* the secret from this connection's HELLO, or NULL */
    const struct fwp_peer *peer;
    uint64_t now_us;
};

struct request {
    bool is_authentic; /* its seal is right; only then is the rest valid, and a refusal answered */
    uint8_t type;
    uint8_t key[KEY_SIZE]; /* seals the request and its reply */
    struct bytes procedure, body;
    struct abi_ask ask; /* to raise its token's counter to its sequence number */
};

/* Returns 0, or the ABI_TOKEN_ reason for refusing the request. It does not detect replay or
 * revocation: the caller asks the ledger about those. */
int verify(const struct verifier *verifier, struct bytes datagram, struct request *request);

/* program.c. Runs a token's eBPF program on `head` and `body`, which it sees as one struct caplet.
 * Each instruction takes one from the budget `*steps`. */
bool program_allows(struct bytes code, const struct caplet *head, const uint8_t *body, int *steps);

#endif
