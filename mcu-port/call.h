/* The system calls from a group (group.c) to the board's kernel (kernel/sandbox.c). The group runs
 * `svc` with the call in r4 and its arguments in r5 and r6, and finds the result in r4 and r5. Each
 * entry of a group has exactly one message in the inbox. */
#ifndef CALL_H
#define CALL_H

enum call {
    CALL_YIELD,
    CALL_SEND, /* the addresses of a struct abi_header and of its bytes */
    CALL_TIME, /* returns board_now_ns */
    CALL_ABORT,
};

#endif
