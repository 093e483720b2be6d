/* The `response_headers` setting of the `static` stage. */
#ifndef RESPONSE_HEADERS_H
#define RESPONSE_HEADERS_H

#define MAX_OWN_HEADERS 8 /* that the stage itself gives one response */

void response_headers_init(void);

/* Joins the stage's own headers for a response with the setting's. Both `own` and the result are as
 * FWP_PAIRS, and the result lasts until the next call. */
const char *const *with_response_headers(const char *const *own);

#endif
