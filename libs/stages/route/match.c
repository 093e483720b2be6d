/* Chooses a request's route. The backend gets the target as it came, and may decode it or merge its
 * slashes. So matching does both: `//%61dmin` fits the route for `/admin`. */
#include "../../http/hosts.h"
#include "route.h"

#define END (-1)

/* Takes the next byte of a target's path, decoded. Returns END at the query or the end. */
static int next_byte(struct bytes *rest)
{
    if (!rest->len || *rest->data == '?')
        return END;
    const char *at = rest->data;
    bool is_escape =
        *at == '%' && rest->len >= 3 && isxdigit((uint8_t)at[1]) && isxdigit((uint8_t)at[2]);
    size_t len = is_escape ? 3 : 1;
    *rest = (struct bytes){at + len, rest->len - len};
    return is_escape ? hex_value(at[1]) << 4 | hex_value(at[2]) : (uint8_t)*at;
}

/* Servers on Windows also end a segment at a backslash, and Java's end its name at a semicolon. */
bool has_dot_segment(struct bytes target)
{
    int dots = 0; /* in the segment so far, or -1 if it has anything else */
    for (;;) {
        int byte = next_byte(&target);
        bool ends_segment = byte == END || byte == '/' || byte == '\\';
        if ((ends_segment || byte == ';') && (dots == 1 || dots == 2))
            return true;
        if (byte == END)
            return false;
        dots = ends_segment ? 0 : byte == '.' && dots >= 0 ? dots + 1 : -1;
    }
}

/* Moves `target` past the prefix, or returns false if it does not start with those whole segments.
 */
static bool skip_prefix(struct bytes *target, struct bytes prefix)
{
    if (!prefix.len)
        return true;
    for (int previous = END, wanted; (wanted = next_byte(&prefix)) != END; previous = wanted) {
        int byte = next_byte(target);
        while (byte == '/' && previous == '/')
            byte = next_byte(target);
        if (byte != wanted)
            return false;
    }
    struct bytes rest = *target;
    int byte = next_byte(&rest);
    return byte == END || byte == '/';
}

struct bytes target_after(const struct route *route, struct bytes target, bool *had_slash)
{
    skip_prefix(&target, route->path);
    *had_slash = next_byte(&target) != END;
    return target;
}

/* A client that escapes a slash means it as text, but matching and many backends take it for the
 * end of a segment. So up to the segment's end, an escaped slash is refused. */
struct refusal target_segment(struct bytes target, unsigned number, char *to, size_t *len)
{
    size_t room = *len;
    unsigned current = 0;
    *len = 0;
    for (int previous = END, byte;; previous = byte) {
        bool is_escape = target.len && *target.data == '%';
        byte = next_byte(&target);
        if (byte == '/' && is_escape)
            return (struct refusal){400, "the path has an escaped slash in or before its key"};
        if (byte == END || (byte == '/' && current == number))
            break;
        if (byte != '/' && previous == '/')
            current++;
        if (current == number && *len < room)
            to[(*len)++] = (char)byte;
    }
    return *len ? (struct refusal){0} : (struct refusal){404, "the path ends before its key"};
}

const struct route *route_for(const struct head *head)
{
    struct bytes name = host_name_in(head->host);
    for (const struct route *route = table.routes; route < table.routes + table.count; route++) {
        struct bytes target = head->target;
        /* Some backends ignore a method's case, so `delete` fits a route for DELETE. */
        if ((!route->hosts.len || has_host(route->hosts, name)) &&
            (!route->methods.len || list_contains(route->methods, head->method)) &&
            skip_prefix(&target, route->path))
            return route;
    }
    return NULL;
}
