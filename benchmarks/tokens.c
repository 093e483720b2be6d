/* Verifies one thing again and again for a time, and prints the nanoseconds that each took.
 * usage: tokens SECONDS macaroon | ecdsa | caplets KEY FILE */
#include "token.h"
#include <assert.h>
#include <macaroons.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static uint8_t wire[2048];
static size_t wire_len;
static char *secret = "0123456789abcdef0123456789abcdef";

static bool caplets(void)
{
    uint8_t copy[sizeof wire]; /* it decrypts in place */
    struct fwp_peer peer = {.ip_version = 4};
    struct verifier verifier = {{(uint8_t *)secret, strlen(secret)}, NULL, &peer, 1};
    struct bytes datagram = {memcpy(copy, wire, wire_len), wire_len};
    return verify(&verifier, datagram, &(struct request){}) == 0;
}

static struct macaroon_verifier *rules;
static enum macaroon_returncode error;

static void make_macaroon(void)
{
    rules = macaroon_verifier_create();
    struct macaroon *it = macaroon_create((uint8_t *)"door", 4, (uint8_t *)secret, strlen(secret),
                                          (uint8_t *)"12345678", 8, &error);
    for (uint8_t caveat[] = "rule = 0"; caveat[7] < '5'; caveat[7]++) {
        it = macaroon_add_first_party_caveat(it, caveat, 8, &error);
        macaroon_verifier_satisfy_exact(rules, caveat, 8, &error);
    }
    macaroon_serialize(it, (char *)wire, sizeof wire, &error);
}

static bool macaroon(void)
{
    struct macaroon *it = macaroon_deserialize((char *)wire, &error);
    int result = macaroon_verify(rules, it, (uint8_t *)secret, strlen(secret), NULL, 0, &error);
    macaroon_destroy(it);
    return result == 0;
}

static EVP_PKEY_CTX *context;
static const uint8_t digest[32] = {1};

static void make_signature(void)
{
    context = EVP_PKEY_CTX_new(EVP_PKEY_Q_keygen(NULL, NULL, "EC", "P-256"), NULL);
    wire_len = sizeof wire;
    EVP_PKEY_sign_init(context);
    EVP_PKEY_sign(context, wire, &wire_len, digest, sizeof digest);
    EVP_PKEY_verify_init(context);
}

static bool ecdsa(void)
{
    return EVP_PKEY_verify(context, wire, wire_len, digest, sizeof digest) == 1;
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int count, char **words)
{
    assert(count >= 3);
    bool (*check)(void) = count == 5 ? caplets : !strcmp(words[2], "ecdsa") ? ecdsa : macaroon;
    if (check == caplets) {
        secret = words[3];
        wire_len = fread(wire, 1, sizeof wire, fopen(words[4], "rb"));
    } else {
        check == ecdsa ? make_signature() : make_macaroon();
    }
    double start = now();
    long done = 0;
    for (; now() - start < atof(words[1]); done += 200)
        for (int i = 0; i < 200; i++)
            if (!check())
                return fputs("it was refused\n", stderr), 1;
    printf("%f\n", (now() - start) * 1e9 / done);
}
