/* What a board counts, and the names under which console.c prints the counts. A count that a host
 * has too bears the same name there. */
#ifndef COUNTS_H
#define COUNTS_H

#include "abi.h"

/* The kernel's own counts, each as X(CONSTANT, "name"). */
#define KERNEL_COUNTS(X)                                                                           \
    X(MALFORMED, "malformed")                                                                      \
    X(CHECKSUM, "checksum")                                                                        \
    X(TOO_LARGE, "too_large")                                                                      \
    X(UNCLAIMED, "unclaimed")                                                                      \
    X(FRAGMENT, "fragment")                                                                        \
    X(MAX_CLIENTS, "max_clients")                                                                  \
    X(ASLEEP, "asleep")                                                                            \
    X(CHAIN_END, "chain_end")                                                                      \
    X(NO_FLOW, "no_flow")                                                                          \
    X(FORGED, "forged")                                                                            \
    X(INSTANCE_ENDED, "instance_ended")                                                            \
    X(EVICTED, "evicted")                                                                          \
    X(CRASHED, "crashed")

#define COUNT_CONSTANT(constant, name) constant,
#define COUNT_NAME(constant, name) " " name

/* The counts from 1 to LAST_TOKEN_COUNT are the ABI_TOKEN_ reasons. */
enum count {
    FILTERED,
    LAST_TOKEN_COUNT = ABI_TOKEN_UNAVAILABLE,
    KERNEL_COUNTS(COUNT_CONSTANT) COUNT_KINDS,
};

/* The names in the order of enum count, with spaces between them. To save flash, the ABI_TOKEN_
 * reasons are here without their prefix, "token_". */
#define COUNT_NAMES                                                                                \
    "filtered malformed oversize forged denied expired constrained early replayed revoked "        \
    "unavailable" KERNEL_COUNTS(COUNT_NAME)

#endif
