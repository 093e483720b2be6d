/* The input is a datagram. Every seal opens, so that what only a holder can reach is fuzzed too. */
#include "../../libs/stages/caplets/token.h"
#include <assert.h>
#include <stdlib.h>
#include <string.h>

static void touch(const void *data, size_t len, uint8_t *into)
{
    for (size_t i = 0; i < len; i++)
        *into += ((const uint8_t *)data)[i];
}

void hmac_sha256(uint8_t *out, const void *key, size_t key_len, const void *data, size_t len)
{
    uint8_t sum = 0;
    touch(key, key_len, &sum);
    touch(data, len, &sum);
    memset(out, sum, KEY_SIZE);
}

bool unseal(const uint8_t *key, const uint8_t *nonce, const void *clear, size_t clear_len,
            uint8_t *text, size_t len)
{
    uint8_t sum = *key + *nonce;
    assert((const uint8_t *)clear + clear_len == text); /* so every byte is under the seal */
    touch(clear, clear_len + len + SEAL_SIZE, &sum);
    return true;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t len)
{
    uint8_t key[KEY_SIZE] = {}, *copy = memcpy(malloc(len), data, len);
    struct fwp_peer peer = {.address = {127, 0, 0, 1}, .ip_version = len % 2 ? 4 : 6};
    struct verifier verifier = {{key, sizeof key}, key, &peer, 1000000};
    struct request request;
    if (!verify(&verifier, (struct bytes){copy, len}, &request)) {
        assert(request.is_authentic &&
               request.body.at + request.body.len + SEAL_SIZE == copy + len);
        assert(request.ask.id_count && request.ask.id_count <= ABI_LEDGER_IDS);
        assert(!memchr(request.procedure.at, '\n', request.procedure.len));
    }
    /* The same bytes as a program, and as its body. */
    struct caplet head = {.body_len = (uint32_t)len};
    program_allows((struct bytes){copy, len}, &head, copy, &(int){4096});
    free(copy);
    return 0;
}
