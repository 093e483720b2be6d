/* What the files of the `memcached` stage share: a client's state between messages, and the calls
 * with which commands answer.
 *
 * No value is ever run as a command. When a storage command is refused, its value is skipped. When
 * the value's length is in doubt, nothing says where the next command starts, so the session ends.
 */
#ifndef SESSION_H
#define SESSION_H

#include "update.h"

/* The release whose protocol this follows. Clients parse the number. */
#define VERSION "1.6.0-edgectl"

#define BAD_FORMAT "CLIENT_ERROR bad command line format"
#define BAD_CHUNK "CLIENT_ERROR bad data chunk"
#define NOT_A_NUMBER "CLIENT_ERROR cannot increment or decrement non-numeric value"
#define OUT_OF_MEMORY "SERVER_ERROR out of memory"

#define BINARY_REQUEST 0x80 /* the first byte of a request in the binary protocol */
#define BINARY_HEADER 24

/* The protocol state of a TCP connection, or of one datagram. */
struct session {
    uint32_t conn;
    bool is_udp, is_binary, has_quit;
    bool quiet; /* the command said `noreply` */

    char *line; /* a line that is not whole yet, or whose keys are still being looked up */
    size_t line_len;

    /* The value of a storage command, as it arrives. `to_fill` counts its missing bytes, with the
     * CRLF. If `filling` is NULL, the command was refused and the value is being skipped. */
    struct item *filling;
    uint64_t to_fill;
    struct condition condition;
    struct meta *meta; /* the flags of an `ms`; NULL for other commands */

    /* A retrieval that is under way. */
    struct word keys; /* those not yet looked up */
    bool retrieving;
    bool with_cas; /* `gets` or `gats` */
    bool with_end; /* the answer ends in "END", unlike that of `mg` */
    bool touching; /* `gat` or `gats`, which set `expires` on each item */
    uint32_t expires;
    struct item *sending; /* the item whose value is going out */
    size_t sent;          /* bytes of that value */
};

/* ---- memcached.c ---- */

/* How many more bytes may be emitted. At 0 a stream waits for on_drain, and a datagram's answer is
 * too long. */
size_t output_room(struct session *session);
/* Appends to the answer. */
void emit(const void *data, size_t len);
/* Appends the character `before`, and then the number in decimal. */
void emit_number(char before, uint64_t number);

static inline void emit_line(const char *text)
{
    emit(text, strlen(text));
    emit("\r\n", 2);
}

/* Answers with the error even after `noreply`, and reads no more of this connection or datagram. */
void refuse_and_quit(struct session *session, const char *error);

/* ---- commands.c ---- */

void command_run(struct session *session, struct word line);
void command_finish_storing(struct session *session); /* once the value has come */
bool command_retrieve(struct session *session);       /* emits what fits; true once finished */

/* Has command_retrieve send this item's value next. */
static inline void send_value(struct session *session, struct item *item)
{
    item->references++;
    session->sending = item;
    session->sent = 0;
}

/* The error for a value of this length that no item could be made for. */
static inline const char *allocation_error(uint64_t len)
{
    return len > MAX_VALUE ? "SERVER_ERROR object too large for cache"
                           : OUT_OF_MEMORY " storing object";
}

/* ---- meta.c ---- */

/* Returns false, having done nothing, if `name` is not a meta command. */
bool meta_run(struct session *session, struct word name, struct word arguments);
void meta_finish_set(struct session *session); /* once the value has come */

/* ---- binary.c ---- */

void binary_refuse(struct session *session, const uint8_t header[BINARY_HEADER]);

#endif
