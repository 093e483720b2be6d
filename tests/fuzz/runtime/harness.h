/* Fuzzes the real runtime and real stages, with generated glue. A target is one of these:
 *
 *   neighbours.c  hostile groups on both sides send any message
 *   peers.c       hostile clients and backends send any bytes, through sockets.c
 *   cuts.c        the same bytes come whole and in pieces, through sockets.c
 *
 * The targets share these:
 *
 *   rings.c       fills the inbox, and checks what comes out of the outbox
 *   requests.c    checks that backends get only well-formed requests that fit their routes and keys
 *   store.c       answers the calls of storage, and checks the gates
 *   platform.c    the yield, the heap, and the reset between inputs
 *   lanes.c       stream.c, with a check of its accounts
 *   probe.c       a stage that checks fwp.h's promises, and does what the input says
 *   relay.c       a stage that serves typed calls by making typed calls
 *   web_handler.c a stage that answers requests, fetches, and echoes a WebSocket
 */
#ifndef HARNESS_H
#define HARNESS_H

#include "runtime.h"
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#define MAX_SETTINGS 4096 /* bytes */
#define MAX_HEAP (4 << 20)

/* ---- The test ---- */

/* The stages' settings, as ABI_EVENT_INIT has them. */
extern const char chain_settings[];
extern const size_t chain_settings_len;
/* Whether the stages keep no memory once their connections have closed. */
extern const bool stages_free_everything;
extern const bool speaks_http_to_backends;

/* ---- The target ---- */

/* The probe's choices are the input's bytes from its end backward, and then 0. */
uint8_t next_choice(void);
void on_sent(const struct abi_header *header); /* gets each message of the outbox */

/* ---- rings.c ---- */

extern bool has_ended, is_exiting; /* the latter from the first fwp_exit on */

void host_start(void); /* a new instance */
/* The body is `given` bytes of `data` and then filler. Returns false if the inbox is full. */
bool host_push(struct abi_header header, const void *data, size_t given);
void host_run(bool empties_outbox); /* one entry */

/* ---- requests.c ---- */

void requests_reset(void);
void requests_check(const struct abi_header *header); /* of a message for a backend */
void requests_note_answer(uint32_t conn);

/* ---- store.c ---- */

#define STORE_NAMES 4 /* the letters from "a" on */

/* A value, whose bytes are all the same. */
struct stored {
    bool is_present;
    uint8_t byte;
    uint32_t len;
};

void store_reset(void);
void store_spoil(void); /* turns the checks off */
bool store_may_crash_guest(void);
void store_on_sent(const struct abi_header *header, uint32_t index);
void store_answer(void); /* perhaps puts the answer to the last call in the inbox */
/* For the probe. */
void store_note_write(unsigned name, struct stored value);
void store_check_value(unsigned name, int result, const uint8_t *value, size_t len);
void store_check_input(void); /* that a handler may run now */

/* ---- platform.c ---- */

/* Puts the guest back as it was before ABI_EVENT_INIT. */
void guest_reset(void);
/* Runs the guest until it yields. Returns false if it crashed on purpose instead. */
bool guest_enter(void);
extern uintptr_t stack_at_entry; /* the address of guest_enter's frame */

extern struct heap {
    size_t used, limit;
} heap;
/* Limits the heap to what is in use, and up to 1 MiB more. */
void heap_leave(uint8_t size);

/* ---- lanes.c ---- */

void check_lanes(struct conn *conn);

#endif
