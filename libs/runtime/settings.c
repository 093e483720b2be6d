/* The chain's settings, and a subscriber's own, which come before them. */
#include "runtime.h"
#include <string.h>

struct settings {
    char *start, *end;
};

static struct settings chain, own;

/* Returns the first byte after them. */
uint8_t *rt_settings_keep(uint8_t *to, const void *settings, size_t len)
{
    chain = (struct settings){memcpy(to, settings, len), (char *)to + len};
    return to + len;
}

bool rt_settings_replace(const void *settings, size_t len)
{
    if ((size_t)(own.end - own.start) == len && (!len || !memcmp(own.start, settings, len)))
        return false;
    own.start = glue_own_settings;
    own.end = (char *)memcpy(own.start, settings, len) + len;
    return true;
}

/* Also notes whether any name has the same first part. */
static const char *find(struct settings in, const char *name, bool *has_kin)
{
    size_t part = strcspn(name, ".");
    for (const char *at = in.start; at < in.end;) {
        const char *key = at + 1, *value = key + strlen(key) + 1;
        if ((uint8_t)*at == rt_control.stage && !strncmp(key, name, part) &&
            (!key[part] || key[part] == '.')) {
            *has_kin = true;
            if (!strcmp(key, name))
                return value;
        }
        at = value + strlen(value) + 1;
    }
    return NULL;
}

const char *fwp_setting(const char *name)
{
    bool is_replaced = false;
    const char *value = find(own, name, &is_replaced);
    return is_replaced ? value : find(chain, name, &is_replaced);
}
