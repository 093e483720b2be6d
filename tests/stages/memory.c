/* Tries to use memory in ways that it may not. */
#include "command.h"

#ifdef __aarch64__
#define RETURN "\xc0\x03\x5f\xd6"
#else
#define RETURN "\xc3"
#endif

static _Alignas(4) const char constant[] = RETURN;
static _Alignas(4) char global[] = RETURN;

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
    _Alignas(4) volatile char on_stack[] = RETURN;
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
                                : is(msg, "run-message") ? memcpy(msg->data, global, strlen(RETURN))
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
