/* A strict reader of what goes to backends over HTTP/1.1. It shares no code with the stages, and
 * knows the routes of test_fuzz_web.py. */
#define _GNU_SOURCE
#include "harness.h"
#include <ctype.h>
#include <strings.h>

#define MAX_LINKS 1024 /* later ones are not checked */
#define TOKEN "!#$%&'*+-.^_`|~0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"

enum place {
    REQUEST_LINE,
    HEADER,
    BODY,
    CHUNK_LINE,
    CHUNK,
    CHUNK_END,
    LAST_LINE,
    UNCHECKED, /* HTTP/2, whose frames nghttp2 makes; or what follows a request for a WebSocket */
};

static struct link {
    char backend[16];
    char *key; /* as its open gave it */
    unsigned requests;
    enum place place;
    bool awaits_answer;
    char *line;
    size_t line_len;
    uint64_t left;
    struct counts {
        unsigned hosts, lengths, encodings, upgrades, addresses, logins;
    } counts;
} links[MAX_LINKS];
static size_t links_used;

void requests_reset(void)
{
    for (; links_used; links_used--) {
        free(links[links_used - 1].line);
        free(links[links_used - 1].key);
        links[links_used - 1] = (struct link){0};
    }
}

static struct link *link_of(uint32_t conn)
{
    return conn - ABI_BACKEND < links_used ? &links[conn - ABI_BACKEND] : NULL;
}

void requests_note_answer(uint32_t conn)
{
    if (link_of(conn))
        link_of(conn)->awaits_answer = false;
}

/* Decodes the path in place, with single slashes and a final one. A zero byte becomes a space. */
static void normalise(char *target)
{
    char *to = target;
    for (const char *at = target; *at && *at != '?'; at++) {
        char byte = *at;
        if (byte == '%' && isxdigit((uint8_t)at[1]) && isxdigit((uint8_t)at[2])) {
            byte = (char)strtol((char[]){at[1], at[2], 0}, NULL, 16) ?: ' ';
            at += 2;
        }
        if (byte != '/' || to == target || to[-1] != '/')
            *to++ = byte;
    }
    strcpy(to, "/");
}

static void check_request_line(struct link *link, char *line)
{
    char *target = line + strspn(line, TOKEN);
    assert(target > line && *target++ == ' ');
    char *version = target + strcspn(target, " \t");
    assert(!strcmp(version, " HTTP/1.1"));
    *version = 0;
    assert((*target == '/' || !strcmp(target, "*")) && !strchr(target, '#'));
    normalise(target);
    assert(strcmp(link->backend, "api") || !strncmp(target, "/api/", 5));
    assert(strcmp(link->backend, "posts") || !strncasecmp(line, "POST ", 5));
    if (!strcmp(link->backend, "rooms")) {
        size_t len = strlen(link->key);
        assert(len && !strncmp(target, "/k/", 3) && !strncmp(target + 3, link->key, len));
        assert(target[3 + len] == '/' && !strchr(link->key, '/'));
    }
    /* A session that was made for one request serves no other. */
    assert(!link->requests++ || strcmp(link->backend, "app") || *link->key);
    for (char *segment; (segment = strsep(&target, "/\\"));) {
        segment[strcspn(segment, ";")] = 0;
        assert(strcmp(segment, ".") && strcmp(segment, ".."));
    }
}

static void check_header(struct link *link, char *name)
{
    size_t len = strspn(name, TOKEN);
    assert(len && name[len] == ':' && name[len + 1] == ' ');
    const char *value = name + len + 2;
    name[len] = 0;
    link->counts.hosts += !strcasecmp(name, "host");
    if (!strcasecmp(name, "connection"))
        assert(!strcmp(value, "Upgrade"));
    if (!strcasecmp(name, "upgrade"))
        assert(!link->counts.upgrades++ && !strcmp(value, "websocket"));
    if (!strcasecmp(name, "x-key") && !strcmp(link->backend, "headed"))
        assert(!strcmp(value, link->key));
    if (!strcasecmp(name, "cookie"))
        assert(!strcasestr(value, "edgectl-session-"));

    /* A backend may take any other mark in a name for a dash. */
    for (size_t n = 0; n < len; n++)
        name[n] = isalnum((uint8_t)name[n]) ? (char)tolower((uint8_t)name[n]) : '-';
    if (!strcmp(name, "content-length")) {
        assert(!link->counts.lengths++ && *value && !value[strspn(value, "0123456789")]);
        link->left = strtoull(value, NULL, 10);
    }
    if (!strcmp(name, "transfer-encoding"))
        assert(!link->counts.encodings++ && !strcmp(value, "chunked"));
    if (!strcmp(name, "edgectl-session"))
        assert(!link->counts.logins++ && !strcmp(link->backend, "login") && !strchr(value, '!'));
    if (!strcmp(name, "x-forwarded-for"))
        assert(!link->counts.addresses++ && !strstr(value, "forged"));
}

static enum place end_head(const struct link *link)
{
    struct counts counts = link->counts;
    assert(counts.hosts == 1 && counts.lengths + counts.encodings <= 1);
    assert(counts.addresses || !strcmp(link->backend, "fetched"));
    if (counts.upgrades) {
        assert(!counts.encodings && !link->left);
        return UNCHECKED;
    }
    return counts.encodings ? CHUNK_LINE : link->left ? BODY : REQUEST_LINE;
}

/* Returns the place after this line. */
static enum place check_line(struct link *link, char *line)
{
    switch (link->place) {
    case REQUEST_LINE:
        if (!strcmp(line, "PRI * HTTP/2.0"))
            return UNCHECKED;
        assert(!link->awaits_answer);
        link->awaits_answer = true;
        link->counts = (struct counts){0};
        check_request_line(link, line);
        return HEADER;
    case HEADER:
        if (!*line)
            return end_head(link);
        check_header(link, line);
        return HEADER;
    case CHUNK_LINE:
        assert(*line && !line[strspn(line, "0123456789abcdef")]);
        link->left = strtoull(line, NULL, 16);
        return link->left ? CHUNK : LAST_LINE;
    default:
        assert(!*line);
        return link->place == CHUNK_END ? CHUNK_LINE : REQUEST_LINE;
    }
}

/* Returns how many bytes it has read. Coverage here would only slow the fuzzer down. */
__attribute__((no_sanitize("coverage"))) static size_t read_line(struct link *link,
                                                                 const char *data, size_t len)
{
    const char *end = memchr(data, '\n', len);
    len = end ? (size_t)(end - data) + 1 : len;
    link->line = realloc(link->line, link->line_len + len);
    memcpy(link->line + link->line_len, data, len);
    link->line_len += len;
    if (end) {
        size_t text_len = link->line_len - 2;
        assert(link->line_len >= 2 && link->line[text_len] == '\r');
        for (size_t n = 0; n < text_len; n++)
            assert((uint8_t)link->line[n] >= ' ' || link->line[n] == '\t');
        link->line[text_len] = 0;
        link->line_len = 0;
        link->place = check_line(link, link->line);
    }
    return len;
}

/* An open has the backend's name; and then perhaps a zero, a client's number and a key. */
static void read_open(struct link *link, const char *data, size_t len)
{
    size_t name_len = strnlen(data, len), key_at = name_len + 1 + sizeof(uint32_t);
    assert(name_len < sizeof link->backend);
    memcpy(link->backend, data, name_len);
    link->key = key_at < len ? strndup(data + key_at, len - key_at) : strdup("");
    assert(strlen(link->key) <= (strcmp(link->backend, "app") ? ABI_MAX_KEY : ABI_MAX_COOKIE));
}

void requests_check(const struct abi_header *header)
{
    const char *data = (const char *)(header + 1), *end = data + header->len;
    size_t number = header->conn - ABI_BACKEND;
    if (header->event == ABI_EVENT_OPEN && number < MAX_LINKS) {
        read_open(&links[number], data, header->len);
        links_used = number + 1;
    }
    struct link *link = link_of(header->conn);
    while (link && header->event == ABI_EVENT_DATA && data < end) {
        size_t len = (size_t)(end - data);
        if (link->place == UNCHECKED) {
            assert(!link->awaits_answer);
            return;
        }
        if (link->place != BODY && link->place != CHUNK) {
            data += read_line(link, data, len);
            continue;
        }
        len = len < link->left ? len : link->left;
        data += len;
        link->left -= len;
        if (!link->left)
            link->place = link->place == BODY ? REQUEST_LINE : CHUNK_END;
    }
}
