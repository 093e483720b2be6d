/* For bench_devices.py: verifies one credential repeatedly for SECONDS of processor time, and
 * prints the mean nanoseconds for a verification.
 *
 *     tokens SECONDS macaroon
 *     tokens SECONDS ecdsa
 *     tokens SECONDS caplets KEY FILE    (FILE holds a request's datagram) */
#include "token.h"
#include <assert.h>
#include <macaroons.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
    BATCH = 200 /* verifications between two readings of the clock */
};

static uint8_t wire[2048]; /* the serialized request, macaroon or signature */
static size_t wire_len;
static char *secret = "0123456789abcdef0123456789abcdef";

static bool verify_caplets(void)
{
    uint8_t copy[sizeof wire]; /* verify() decrypts in place */
    struct fwp_peer peer = {.ip_version = 4};
    struct verifier verifier = {
        .key = {(uint8_t *)secret, strlen(secret)}, .peer = &peer, .now_us = 1};
    struct bytes datagram = {memcpy(copy, wire, wire_len), wire_len};
    return verify(&verifier, datagram, &(struct request){}) == 0;
}

static struct macaroon_verifier *rules;
static enum macaroon_returncode error;

static void make_macaroon(void)
{
    rules = macaroon_verifier_create();
    struct macaroon *token = macaroon_create((uint8_t *)"door", 4, (uint8_t *)secret,
                                             strlen(secret), (uint8_t *)"12345678", 8, &error);
    /* Five caveats, "rule = 0" to "rule = 4". */
    for (uint8_t caveat[] = "rule = 0"; caveat[7] < '5'; caveat[7]++) {
        token = macaroon_add_first_party_caveat(token, caveat, 8, &error);
        macaroon_verifier_satisfy_exact(rules, caveat, 8, &error);
    }
    macaroon_serialize(token, (char *)wire, sizeof wire, &error);
}

static bool verify_macaroon(void)
{
    struct macaroon *token = macaroon_deserialize((char *)wire, &error);
    int result = macaroon_verify(rules, token, (uint8_t *)secret, strlen(secret), NULL, 0, &error);
    macaroon_destroy(token);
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

static bool verify_ecdsa(void)
{
    return EVP_PKEY_verify(context, wire, wire_len, digest, sizeof digest) == 1;
}

static double cpu_seconds(void)
{
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv)
{
    assert(argc >= 3);
    bool (*check)(void);
    if (argc == 5) {
        check = verify_caplets;
        secret = argv[3];
        wire_len = fread(wire, 1, sizeof wire, fopen(argv[4], "rb"));
    } else if (!strcmp(argv[2], "ecdsa")) {
        check = verify_ecdsa;
        make_signature();
    } else {
        check = verify_macaroon;
        make_macaroon();
    }
    double start = cpu_seconds();
    long done = 0;
    for (; cpu_seconds() - start < atof(argv[1]); done += BATCH) {
        for (int i = 0; i < BATCH; i++) {
            if (!check()) {
                fputs("it was refused\n", stderr);
                return 1;
            }
        }
    }
    printf("%f\n", (cpu_seconds() - start) * 1e9 / done);
}
