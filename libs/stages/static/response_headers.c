/* Reads `response_headers`, as build/stages/static.py has checked and written them. */
#include "response_headers.h"
#include "../../http/text.h"
#include <fwp.h>
#include <stdio.h>
#include <stdlib.h>

static size_t count;
static const char **pairs;    /* the setting's headers, and then room for the stage's own */
static struct bytes replaced; /* the names of the setting's headers, joined by spaces */

static const char *setting(size_t number, const char *part)
{
    char name[48];
    snprintf(name, sizeof name, "response.%zu.%s", number, part);
    return fwp_setting(name);
}

void response_headers_init(void)
{
    while (setting(count, "name"))
        count++;
    if (!count)
        return;
    if (!(pairs = calloc(2 * (count + MAX_OWN_HEADERS) + 1, sizeof *pairs)))
        fwp_fail("`memory` is too small for `response_headers`");
    for (size_t n = 0; n < count; n++) {
        pairs[2 * n] = setting(n, "name");
        pairs[2 * n + 1] = setting(n, "value");
    }
    replaced = bytes_of(fwp_setting("response.remove"));
}

const char *const *with_response_headers(const char *const *own)
{
    if (!count)
        return own;
    const char **to = pairs + 2 * count;
    for (; *own; own += 2) {
        /* Without the stage's own Vary, a cache could give a client a coding that it cannot read.
         */
        if (!strcmp(own[0], "Vary") || !list_contains(replaced, bytes_of(own[0]))) {
            *to++ = own[0];
            *to++ = own[1];
        }
    }
    *to = NULL;
    return pairs;
}
