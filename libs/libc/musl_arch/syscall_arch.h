/* Replaces musl's header of this name, so that each system call of musl's becomes a call of
 * rt_system_call, inside the guest. */
long rt_system_call(long number, long a, long b, long c, long d, long e, long f);

/* A 64-bit argument takes one register. */
#define __SYSCALL_LL_E(value) (value)
#define __SYSCALL_LL_O(value) (value)

/* These are functions because musl wraps each in a macro of the same name. */
static inline long __syscall0(long number)
{
    return rt_system_call(number, 0, 0, 0, 0, 0, 0);
}

static inline long __syscall1(long number, long a)
{
    return rt_system_call(number, a, 0, 0, 0, 0, 0);
}

static inline long __syscall2(long number, long a, long b)
{
    return rt_system_call(number, a, b, 0, 0, 0, 0);
}

static inline long __syscall3(long number, long a, long b, long c)
{
    return rt_system_call(number, a, b, c, 0, 0, 0);
}

static inline long __syscall4(long number, long a, long b, long c, long d)
{
    return rt_system_call(number, a, b, c, d, 0, 0);
}

static inline long __syscall5(long number, long a, long b, long c, long d, long e)
{
    return rt_system_call(number, a, b, c, d, e, 0);
}

static inline long __syscall6(long number, long a, long b, long c, long d, long e, long f)
{
    return rt_system_call(number, a, b, c, d, e, f);
}
