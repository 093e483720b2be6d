#ifndef SESSION_H
#define SESSION_H

#include "cache.h"

struct word {
    const char *data;
    size_t len;
};

/* What a storage command asks for, in the order of their names in commands.c. */
enum storing {
    SET,
    ADD,
    REPLACE,
    APPEND,
    PREPEND,
    CAS
};

/* A TCP connection, or one datagram. */
struct session {
    uint32_t conn;
    bool is_udp, quiet, has_quit;

    char *line; /* one that is not whole yet, or whose keys are still being looked up */
    size_t line_len;

    /* A value that is coming. Without an item it is being skipped. */
    struct item *filling;
    uint64_t to_fill, cas;
    enum storing storing;

    /* A retrieval that is under way. */
    struct word keys;
    bool retrieving, with_cas, touching;
    uint32_t expires;
    struct item *sending;
    size_t sent;
};

/* memcached.c. say_room is how much more may be said before the session has to wait. */
void say(const void *data, size_t len);
size_t say_room(struct session *session);
extern uint64_t connections, total_connections;

/* commands.c */
void command_run(struct session *session, struct word line);
void command_store(struct session *session);    /* once the value has come */
bool command_retrieve(struct session *session); /* whether it has finished */

#endif
