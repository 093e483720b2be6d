/* Checks the name that a request to a `per-key` chain has as its key, by the rule in abi.h. The
 * host checks it too, but can tell only the log what is wrong. */
#include "../runtime/abi.h"
#include "client.h"
#include "utf8.h"

/* Unicode's control characters are U+0000 to U+001F, and U+007F to U+009F. */
static bool has_control_character(const uint8_t *text, size_t len)
{
    for (size_t n = 0; n < len; n++)
        if (text[n] < ' ' || text[n] == 0x7f || (n && text[n - 1] == 0xc2 && text[n] < 0xa0))
            return true;
    return false;
}

const char *key_problem(struct bytes name)
{
    _Static_assert(ABI_MAX_KEY == 256, "the text below has the limit");
    const uint8_t *text = (const uint8_t *)name.data;
    struct utf8 state = {0};
    if (!name.len)
        return "the key is empty";
    if (name.len > ABI_MAX_KEY)
        return "the key is longer than 256 bytes";
    if (!utf8_continue(&state, text, name.len) || state.left)
        return "the key is not UTF-8";
    return has_control_character(text, name.len) ? "the key has a control character" : NULL;
}
