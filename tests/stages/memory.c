/* Tries to use memory in ways that it may not. */
#include "command.h"

static const char constant[] = "\xc3";
static char global[] = "\xc3"; /* ret */

__attribute__((noinline)) static void store(volatile char *at)
{
    *at = *at; /* the store */
}

__attribute__((noinline)) static unsigned recurse(volatile unsigned depth)
{
    return depth ? recurse(depth + 1) + depth : 0;
}

__attribute__((noinline)) static void leap(size_t size)
{
    volatile char frame[size];
    frame[0] = 1;
    (void)frame;
}

static void on_message(struct fwp_msg *msg)
{
    volatile char on_stack[] = "\xc3";
    char *on_heap = strdup(global);
    if (is(msg, "write-code"))
        store((volatile char *)on_message); /* the caller */
    if (is(msg, "write-constant"))
        store((volatile char *)constant);
    if (is(msg, "write"))
        store((volatile char *)number(msg));
    if (is(msg, "read"))
        (void)*(volatile char *)number(msg);
    const volatile char *code = is(msg, "run-global")     ? global
                                : is(msg, "run-constant") ? constant
                                : is(msg, "run-stack")    ? on_stack
                                : is(msg, "run-heap")     ? on_heap
                                : is(msg, "run-message")  ? memcpy(msg->data, global, 1)
                                                          : NULL;
    if (code)
        ((void (*)(void))code)();
    if (is(msg, "recurse"))
        recurse(1);
    if (is(msg, "leap"))
        leap(number(msg));
    free(on_heap);
    count(msg);
}

FWP_STAGE(.on_message = on_message);
