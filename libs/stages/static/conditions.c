/* Conditional requests and ranges (RFC 9110 sections 13 and 14). */
#include "conditions.h"
#include "../http_date.h"
#include <strings.h>

#define SEPARATORS ", \t" /* of a list, which may have empty members */

/* Whether a list of entity tags, or `*`, matches `tag`. A weak tag counts only if `may_be_weak`. */
static bool list_has_tag(const char *list, const char *tag, bool may_be_weak)
{
    if (!strcmp(list, "*"))
        return true;
    while (*(list += strspn(list, SEPARATORS))) {
        bool is_weak = !strncmp(list, "W/", 2);
        const char *start = list + (is_weak ? 2 : 0);
        const char *closing = *start == '"' ? strchr(start + 1, '"') : NULL;
        if (!closing)
            return false;
        if ((may_be_weak || !is_weak) && !strncmp(start, tag, strlen(tag)))
            return true;
        list = closing + 1;
    }
    return false;
}

/* Reads the date of a condition. Returns false if the condition is to be ignored: if the header is
 * absent or not valid, or the file has no date. */
static bool read_date(const char *text, struct version version, int64_t *date)
{
    return text && version.modified && http_date_read(text, date);
}

/* Returns false if there is no digit. A number that is too large becomes the largest. */
static bool take_number(const char **text, uint64_t *number)
{
    const char *start = *text;
    for (*number = 0; isdigit((uint8_t)**text); ++*text)
        *number = *number < UINT64_MAX / 10 ? *number * 10 + (uint64_t)(**text - '0') : UINT64_MAX;
    return *text != start;
}

/* The status for a `Range` header on a file of `len` bytes. A server may ignore the header, and
 * this does so, with a 200, if it is not valid or if the answer would need several parts. */
static int range_status(const char *text, uint64_t len, struct range *range)
{
    unsigned requested = 0, satisfiable = 0;
    if (strncasecmp(text, "bytes=", 6) || !len)
        return 200;
    for (text += 6; *(text += strspn(text, SEPARATORS)); requested++) {
        uint64_t low, high;
        bool has_low = take_number(&text, &low);
        if (*text++ != '-')
            return 200;
        bool has_high = take_number(&text, &high);
        text += strspn(text, " \t");
        if ((*text && *text != ',') || !(has_low || has_high) || (has_high && high < low))
            return 200;
        uint64_t first = low;
        if (!has_low) /* "-N" means the last N bytes */
            first = high < len ? len - high : 0;
        if (first < len) {
            *range = (struct range){first, has_low && has_high && high < len ? high + 1 : len};
            satisfiable++;
        }
    }
    if (!requested || satisfiable > 1)
        return 200;
    return satisfiable ? 206 : 416;
}

static bool is_same_version(const char *if_range, struct version version)
{
    int64_t date;
    return !strcmp(if_range, version.tag) ||
           (read_date(if_range, version, &date) && date == version.modified);
}

/* The order is that of section 13.2.2: a condition on a tag overrides the one on a date. */
int conditions_status(const struct fwp_msg *request, bool is_head, struct version version,
                      struct range *range)
{
    const char *value, *if_range;
    int64_t date;
    if ((value = fwp_header(request, "If-Match"))) {
        if (!list_has_tag(value, version.tag, false))
            return 412;
    } else if (read_date(fwp_header(request, "If-Unmodified-Since"), version, &date)) {
        if (version.modified > date)
            return 412;
    }
    if ((value = fwp_header(request, "If-None-Match"))) {
        if (list_has_tag(value, version.tag, true))
            return 304;
    } else if (read_date(fwp_header(request, "If-Modified-Since"), version, &date)) {
        if (version.modified <= date)
            return 304;
    }
    if (is_head || !(value = fwp_header(request, "Range")))
        return 200;
    if ((if_range = fwp_header(request, "If-Range")) && !is_same_version(if_range, version))
        return 200;
    return range_status(value, version.len, range);
}
