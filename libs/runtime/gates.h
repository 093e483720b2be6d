/* The two gates that keep a group's events in step with its storage. host_storage.c opens and
 * closes them, and they are always open in a group without storage.
 *
 * While the input gate is closed, the stages that use storage get no event. While the output gate
 * is closed, no data, open or close leaves the group. Nothing is copied for that: a group with
 * storage has only streams, so what is held waits in its lane (see stream.c), with backpressure.
 * Each rt_holds_ function that returns true also notes the connection, to be pumped later. */
#ifndef GATES_H
#define GATES_H

#include "runtime.h"

#pragma GCC visibility push(hidden)

#ifdef ON_BOARD
#define rt_holds_input(conn, stage) false
#define rt_holds_open(conn, stage) false
#define rt_holds_output(conn) false
#define rt_holds_close(conn) false
#define rt_is_open_held(conn) false
#define rt_is_stage_held(stage) false
#define rt_note_output() ((void)0)
#else

extern struct gates {
    uint16_t held_stages; /* a bit for each stage that is behind the closed input gate */
    bool is_output_held;
    bool has_dependent_output; /* a stage that uses storage has sent something since a write */
    bool has_waiting_input, has_waiting_output; /* some connection has been noted */
    bool owes_settings, owes_notice;            /* those events came while input was held */
    bool owes_exit;                             /* fwp_exit was called while output was held */
} rt_gates;

static inline bool rt_is_stage_held(uint32_t stage)
{
    return __builtin_expect(rt_gates.held_stages >> stage & 1, false);
}

/* Whether the stage's next event of this connection must wait. */
static inline bool rt_holds_input(struct conn *conn, uint32_t stage)
{
    if (!rt_is_stage_held(stage))
        return false;
    conn->waits_for_input_gate = rt_gates.has_waiting_input = true;
    return true;
}

/* rt_holds_input for on_open. The pump continues to open a connection with rt_is_open_held. */
static inline bool rt_holds_open(struct conn *conn, uint32_t stage)
{
    conn->is_open_held = rt_holds_input(conn, stage);
    return conn->is_open_held;
}

static inline bool rt_is_open_held(const struct conn *conn)
{
    return conn->is_open_held;
}

static inline bool rt_holds_output(struct conn *conn)
{
    if (__builtin_expect(!rt_gates.is_output_held, true))
        return false;
    conn->waits_for_output_gate = rt_gates.has_waiting_output = true;
    return true;
}

/* Whether rt_announce_close must wait, since it runs on_close and tells the next group. */
static inline bool rt_holds_close(struct conn *conn)
{
    for (uint32_t stage = conn->first; rt_gates.held_stages && stage < conn->next_to_open; stage++)
        if (rt_holds_input(conn, stage))
            return true;
    return conn->is_open_downstream && !rt_is_backend(conn->id) && rt_holds_output(conn);
}

/* The running stage sends, opens or closes something, which could tell of an uncommitted write. */
static inline void rt_note_output(void)
{
    if (__builtin_expect(rt_gates.is_output_held, false) &&
        glue_storage_stages >> rt_control.stage & 1)
        rt_gates.has_dependent_output = true;
}

/* Opens the output gate, and sends what has waited for it. */
void rt_gates_release_output(void);
/* With the input gate open, lets in one of the things that have waited for it, each in its turn.
 * Returns false if there is none. The caller must pump. */
bool rt_gates_admit_next(void);

#endif

#pragma GCC visibility pop

#endif
