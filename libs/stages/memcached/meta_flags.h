/* The key and the flags of a meta command. */
#ifndef META_FLAGS_H
#define META_FLAGS_H

#include "words.h"

#define MAX_OPAQUE 31
#define META_LETTERS "bcfhklqstuvxCDEFIJLMNOPRT"

/* A parsed meta command. It holds copies, not pointers into the line, so an `ms` can keep it until
 * its value has come. */
struct meta {
    /* Each of these is 0 unless a flag sets it. */
    struct meta_flags {
        uint64_t given; /* a bit for each letter, counted from 'A' */
        uint64_t compare_cas, new_cas, delta, initial, client_flags; /* C, E, D, J, F */
        uint32_t expires, expires_if_created, recache_before;        /* T, N, R */
        char mode;                                                   /* M */
        char letters[sizeof META_LETTERS]; /* in the client's order, which the answer keeps */
    } flags;

    uint8_t opaque_len, key_len, encoded_key_len;
    char opaque[MAX_OPAQUE];
    char key[MAX_KEY];
    char encoded_key[MAX_KEY]; /* the key in base64, if the client sent it so */
};

static inline bool has_flag(const struct meta *meta, char letter)
{
    return meta->flags.given >> (letter - 'A') & 1;
}

static inline struct word meta_key(const struct meta *meta)
{
    return (struct word){meta->key, meta->key_len};
}

/* Returns the line of an error, or NULL. The key has from 1 to MAX_KEY bytes. */
const char *meta_parse(struct meta *meta, struct word key, struct word flags);

extern const char META_LONG_OPAQUE[];

#endif
