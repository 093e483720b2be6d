/* The cryptographic primitives of `caplets`, which crypto.zig takes from Zig's standard library. An
 * output may be one of the inputs. */
#ifndef CRYPTO_H
#define CRYPTO_H

#include <fwp.h>

enum {
    KEY_SIZE = 32,
    NONCE_SIZE = 12,
    SEAL_SIZE = 16,
};

void hmac_sha256(uint8_t *out, const void *key, size_t key_len, const void *data, size_t len);

/* ChaCha20-Poly1305, in place. `clear` is the associated data, and the seal (the authentication
 * tag) follows the text. */
void seal(const uint8_t *key, const uint8_t *nonce, const void *clear, size_t clear_len,
          uint8_t *text, size_t len);
bool unseal(const uint8_t *key, const uint8_t *nonce, const void *clear, size_t clear_len,
            uint8_t *text, size_t len);

/* Returns false for a point of low order, which would give a result that anyone can know. */
bool x25519(uint8_t *out, const uint8_t *secret, const uint8_t *point);

#endif
