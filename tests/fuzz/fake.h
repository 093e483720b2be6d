/* Stands in for the runtime around one stage with one client. Each message is a heap block of its
 * own exact size, so that ASan sees a read past it, which in the real rings it could not. */
#ifndef FAKE_H
#define FAKE_H

#include <assert.h>
#include <fwp.h>
#include <stdlib.h>
#include <string.h>

#define CLIENT 1
#define CUTS 8 /* bytes that begin a stream's input, and say where it is cut */

struct blob {
    uint8_t *data;
    size_t len;
};

void blob_add(struct blob *blob, const void *data, size_t len);
bool blob_equals(struct blob one, struct blob other);

/* Turns 0xff and a count into 256 times as many of the byte before; or, for 0, into 0xff. That
 * lets a short input reach the limits on length. */
struct blob inflate(const uint8_t *data, size_t len);

extern struct fake {
    struct fwp_peer peer;
    void *contexts[3];
    struct blob replies;
    size_t kept;
    bool is_slow; /* the client, so that every reply blocks */
    bool blocked, paused[2], ended[2], closed, timer_set;
} fake;

void fake_open(uint8_t ip_version, uint8_t protocol);
void fake_close(void);

/* Returns how much of it the stage did not keep for later. */
size_t fake_deliver(enum fwp_kind kind, enum fwp_direction direction, const void *data, size_t len);
void fake_drain(void);

/* Sends a whole stream, and calls `between` after each piece. Without `cuts`, the pieces are as
 * large as can be and the client is fast. */
void fake_stream(struct blob stream, const uint8_t *cuts, void (*between)(void));

/* Asserts that a reply's IP header and checksums are right, and returns what follows the header. */
struct blob check_packet(const struct fwp_msg *msg);

/* ---- Each target defines these ---- */

extern const char *const *const settings;
void on_sent(struct fwp_msg *msg);

/* ---- FWP_STAGE defines these ---- */

void fwp_stage_on_init(void), fwp_stage_on_start(void), fwp_stage_on_timer(void);
void fwp_stage_on_message(struct fwp_msg *msg), fwp_stage_on_reply(struct fwp_msg *msg);
void fwp_stage_on_open(uint32_t conn), fwp_stage_on_drain(uint32_t conn);
void fwp_stage_on_end(uint32_t conn, enum fwp_direction direction);
void fwp_stage_on_close(uint32_t conn);

#endif
