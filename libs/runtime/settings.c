/* The values of fwp_setting: the chain's settings, and a subscriber's own, which override them.
 * Both are stored as the host sent them (see struct abi_init). */
#include "runtime.h"
#include <string.h>

struct settings {
    char *start, *end;
};

static struct settings chain, subscriber;

/* Copies the chain's settings to `to`, and returns the first byte after the copy. */
uint8_t *rt_settings_store(uint8_t *to, const void *settings, size_t len)
{
    chain = (struct settings){memcpy(to, settings, len), (char *)to + len};
    return to + len;
}

bool rt_settings_replace(const void *settings, size_t len)
{
    if ((size_t)(subscriber.end - subscriber.start) == len &&
        (!len || !memcmp(subscriber.start, settings, len)))
        return false;
    subscriber.start = glue_subscriber_settings;
    subscriber.end = (char *)memcpy(subscriber.start, settings, len) + len;
    return true;
}

/* Returns the running stage's value for `name`, or NULL. Sets *has_root if the stage has any
 * setting with the same root, which is the part of a name before the first dot. */
static const char *find(struct settings settings, const char *name, bool *has_root)
{
    size_t root_len = strcspn(name, ".");
    for (const char *at = settings.start; at < settings.end;) {
        const char *key = at + 1, *value = key + strlen(key) + 1;
        if ((uint8_t)*at == rt_control.stage && !strncmp(key, name, root_len) &&
            (!key[root_len] || key[root_len] == '.')) {
            *has_root = true;
            if (!strcmp(key, name))
                return value;
        }
        at = value + strlen(value) + 1;
    }
    return NULL;
}

const char *fwp_setting(const char *name)
{
    /* A subscriber's setting replaces all of the chain's settings that have the same root. */
    bool is_replaced = false;
    const char *value = find(subscriber, name, &is_replaced);
    return is_replaced ? value : find(chain, name, &is_replaced);
}
