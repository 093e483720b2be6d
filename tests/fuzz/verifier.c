/* The verifier with its real primitives, for test_tokens.py to call. */
#include "../../libs/stages/caplets/token.h"

int check(uint8_t *key, size_t key_len, uint8_t *datagram, size_t len, const struct fwp_peer *peer,
          uint64_t now_us, const uint8_t *shared)
{
    struct verifier verifier = {{key, key_len}, shared, peer, now_us};
    return verify(&verifier, (struct bytes){datagram, len}, &(struct request){});
}
