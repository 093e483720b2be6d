#include "runtime.h"
#include <string.h>

static const char *start, *end;

/* Returns the first byte after them. */
uint8_t *rt_settings_keep(uint8_t *to, const void *settings, size_t len)
{
    start = memcpy(to, settings, len);
    end = start + len;
    return to + len;
}

const char *fwp_setting(const char *name)
{
    for (const char *at = start; at < end;) {
        const char *key = at + 1, *value = key + strlen(key) + 1;
        if ((uint8_t)*at == rt_control.stage && !strcmp(key, name))
            return value;
        at = value + strlen(value) + 1;
    }
    return NULL;
}
