/* Parses the key and the flags of a meta command, for meta.c. */
#include "meta_flags.h"
#include "session.h"

#define BAD_TOKEN "CLIENT_ERROR bad token in command line format"

const char META_LONG_OPAQUE[] = "CLIENT_ERROR opaque token too long";

/* Padded base64, in the standard alphabet. Returns the length, or 0 if the text is not that. */
static size_t decode_base64(struct word text, char *to)
{
    static const char alphabet[] =
        "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    if (text.len % 4)
        return 0;
    for (int padding = 0; padding < 2 && text.data[text.len - 1] == '='; padding++)
        text.len--;
    size_t len = 0;
    uint32_t bits = 0, bit_count = 0;
    for (size_t n = 0; n < text.len; n++) {
        const char *digit = memchr(alphabet, text.data[n], 64);
        if (!digit)
            return 0;
        bits = bits << 6 | (uint32_t)(digit - alphabet);
        bit_count += 6;
        if (bit_count >= 8) {
            bit_count -= 8;
            to[len++] = (char)(bits >> bit_count);
        }
    }
    return len;
}

static const char *parse_number(struct word token, uint64_t *number, const char *error)
{
    return read_number(token, UINT64_MAX, number) ? NULL : error;
}

static const char *parse_expiry(struct word token, uint32_t *expires)
{
    return read_expiry(token, expires) ? NULL : BAD_TOKEN;
}

/* Reads what follows a flag's letter. */
static const char *parse_token(struct meta *meta, char letter, struct word token)
{
    struct meta_flags *flags = &meta->flags;
    switch (letter) {
    case 'C':
        return parse_number(token, &flags->compare_cas, BAD_TOKEN);
    case 'E':
        return parse_number(token, &flags->new_cas, BAD_TOKEN);
    case 'D':
        return parse_number(token, &flags->delta, "CLIENT_ERROR invalid numeric delta value");
    case 'J':
        return parse_number(token, &flags->initial, "CLIENT_ERROR invalid numeric initial value");
    case 'F':
        return read_number(token, UINT32_MAX, &flags->client_flags) ? NULL : BAD_FORMAT;
    case 'T':
        return parse_expiry(token, &flags->expires);
    case 'N':
        return parse_expiry(token, &flags->expires_if_created);
    case 'R':
        return parse_expiry(token, &flags->recache_before);
    case 'M':
        if (token.len != 1)
            return "CLIENT_ERROR incorrect length for M token";
        flags->mode = *token.data;
        return NULL;
    case 'O':
        if (token.len > MAX_OPAQUE)
            return META_LONG_OPAQUE;
        memcpy(meta->opaque, token.data, token.len);
        meta->opaque_len = (uint8_t)token.len;
        return NULL;
    default:
        return NULL; /* it has no token; or it is P or L, which are hints for proxies */
    }
}

const char *meta_parse(struct meta *meta, struct word key, struct word flags)
{
    meta->flags = (struct meta_flags){0};
    size_t count = 0;
    for (struct word flag; (flag = next_word(&flags)).len;) {
        char letter = *flag.data;
        if (!memchr(META_LETTERS, letter, sizeof META_LETTERS - 1))
            return "CLIENT_ERROR invalid flag";
        if (has_flag(meta, letter))
            return "CLIENT_ERROR duplicate flag";
        meta->flags.given |= 1ull << (letter - 'A');
        meta->flags.letters[count++] = letter;
        const char *error = parse_token(meta, letter, after_first_byte(flag));
        if (error)
            return error;
    }
    if (has_flag(meta, 'b')) {
        memcpy(meta->encoded_key, key.data, key.len);
        meta->encoded_key_len = (uint8_t)key.len;
        meta->key_len = (uint8_t)decode_base64(key, meta->key);
        return meta->key_len ? NULL : "CLIENT_ERROR error decoding key";
    }
    memcpy(meta->key, key.data, key.len);
    meta->key_len = (uint8_t)key.len;
    return NULL;
}
