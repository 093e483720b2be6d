/* The stack protector's handler, for prebuilt objects. Their checks read a canary through the
 * thread pointer, which a platform sets only if the image has a thread-local variable. So the
 * handler has one. */
#include "runtime.h"

static _Thread_local volatile bool has_failed;

_Noreturn void __stack_chk_fail(void)
{
    has_failed = true;
    rt_crash("a buffer on the stack overflowed");
}
