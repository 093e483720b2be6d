/* Between a group and the kernel. Each entry has one message in the inbox. The group traps with a
 * call in r4 and its arguments in r5 and r6, and finds the result in r4 and r5. */
#ifndef CALL_H
#define CALL_H

enum call {
    CALL_YIELD,
    CALL_SEND, /* struct abi_header, and its bytes */
    CALL_TIME,
    CALL_ABORT,
};

#endif
