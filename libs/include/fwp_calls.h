/* Typed calls between chains. The header that the build generates from a stage's .proto files
 * includes this one, and adds a function for each procedure:
 *
 *   service: counter.proto        The stage defines
 *       const char *Counter_Add(const struct Amount *request, struct Total *reply);
 *
 *   calls: {counter: counter.proto}        The stage may call
 *       int counter_Add(const struct fwp_call *options, const struct Amount *request,
 *                       void (*on_result)(void *context, const struct fwp_call_result *result,
 *                                         const struct Total *reply),
 *                       void *context);
 *
 * That copies the request, and returns FWP_OK. on_result then runs exactly once, in a later event,
 * unless the instance ends first. Its pointers live until it returns, and `reply` is zeros unless
 * the call succeeded. `options`, `request` and on_result may be NULL.
 *
 * With any other result nothing is sent, and on_result never runs: FWP_INVALID, with a log line,
 * for a request over its limits or a key of the wrong length; and FWP_FULL, with no on_drain, if
 * the instance has no room for another call. A call from on_init is a crash.
 */
#ifndef FWP_CALLS_H
#define FWP_CALLS_H

#include "fwp.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Calling ---- */

struct fwp_call {
    const char *key;     /* as for fwp_connect_key: a name, or NULL for the instance's own key */
    uint64_t timeout_ns; /* 0 for 10 s */
};

enum fwp_call_status {
    FWP_CALL_OK,
    FWP_CALL_FAILED,      /* the procedure ran, and `error` is its own text */
    FWP_CALL_UNAVAILABLE, /* the callee is not deployed, was refused, is busy or has crashed */
    FWP_CALL_TIMED_OUT,
    FWP_CALL_BAD_REPLY,    /* the answer is malformed, or over the limits of the caller's .proto */
    FWP_CALL_BAD_REQUEST,  /* the request does not fit the callee's .proto */
    FWP_CALL_NO_PROCEDURE, /* the callee's .proto has no such procedure */
};

struct fwp_call_result {
    enum fwp_call_status status;
    bool may_have_run; /* if false, the procedure has not run, and it never will for this call */
    const char *error; /* UTF-8; NULL only for FWP_CALL_OK */
};

/* ---- Answering later ----
 * A procedure that returns FWP_LATER keeps its `request` and `reply`, and must pass `reply` to
 * fwp_answer once, even if its caller has gone. That needs a stream: over datagrams, a stage that
 * uses any of these does not link. */

extern const char fwp_later_[];
#define FWP_LATER fwp_later_

/* Send `reply` if `error` is NULL, and otherwise fail with that text. This frees the reply and the
 * request. */
void fwp_answer(void *reply, const char *error);

/* The request of a procedure that has yet to answer, so that `reply` is enough as a context. */
const void *fwp_request_of(const void *reply);

#ifdef __cplusplus
}
#endif

#endif
