/* Random bytes: the ChaCha20 key stream (RFC 8439) under the seed that the host gave this instance,
 * with a zero nonce. */
#include "runtime.h"
#include <string.h>

static uint32_t key[ABI_SEED_SIZE / 4];
static uint64_t block_number;

void rt_random_seed(const void *seed)
{
    memcpy(key, seed, sizeof key);
}

static void add_xor_rotate(uint32_t *sum, uint32_t addend, uint32_t *rotated, int bits)
{
    *sum += addend;
    *rotated = __builtin_rotateleft32(*rotated ^ *sum, (uint32_t)bits);
}

static void quarter_round(uint32_t *x, int a, int b, int c, int d)
{
    add_xor_rotate(&x[a], x[b], &x[d], 16);
    add_xor_rotate(&x[c], x[d], &x[b], 12);
    add_xor_rotate(&x[a], x[b], &x[d], 8);
    add_xor_rotate(&x[c], x[d], &x[b], 7);
}

static void next_block(uint32_t out[16])
{
    uint32_t state[16] = {0};
    memcpy(state, "expand 32-byte k", 16);
    memcpy(state + 4, key, sizeof key);
    memcpy(state + 12, &block_number, sizeof block_number);
    block_number++;
    memcpy(out, state, sizeof state);
    for (int round = 0; round < 20; round++) {
        int diagonal = round % 2; /* even rounds mix the columns, odd rounds the diagonals */
        for (int i = 0; i < 4; i++)
            quarter_round(out, i, 4 + (i + diagonal) % 4, 8 + (i + 2 * diagonal) % 4,
                          12 + (i + 3 * diagonal) % 4);
    }
    for (int i = 0; i < 16; i++)
        out[i] += state[i];
}

void rt_random_fill(void *buf, size_t len)
{
    uint32_t block[16];
    for (size_t done = 0; done < len; done += sizeof block) {
        next_block(block);
        memcpy((uint8_t *)buf + done, block, len - done < sizeof block ? len - done : sizeof block);
    }
}

void fwp_random(void *buf, size_t len)
{
    if (!rt_started)
        rt_crash("random bytes were asked for in on_init, so every client would share them; "
                 "ask in on_start");
    rt_random_fill(buf, len);
}
