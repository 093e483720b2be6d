/* The test stages take commands: a word, then perhaps a number in hexadecimal. */
#include <fwp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static inline bool is(const struct fwp_msg *msg, const char *word)
{
    size_t len = strlen(word);
    return msg->len >= len && !memcmp(msg->data, word, len) &&
           (msg->len == len || msg->data[len] == ' ');
}

static inline uint64_t number(const struct fwp_msg *msg)
{
    char text[64] = {0};
    memcpy(text, msg->data, msg->len < 63 ? msg->len : 63);
    return strchr(text, ' ') ? strtoull(strchr(text, ' '), NULL, 16) : 0;
}

__attribute__((format(printf, 2, 3))) static inline void say(uint32_t conn, const char *format, ...)
{
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    fwp_send(conn, FWP_REPLY, text, (size_t)vsnprintf(text, sizeof text, format, arguments));
    va_end(arguments);
}

/* What a misbehaving stage says if it got away with it, or was asked nothing. */
static inline void count(const struct fwp_msg *msg)
{
    static unsigned seen;
    say(msg->conn, "%u", ++seen);
}
