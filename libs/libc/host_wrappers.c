/* Wrappers around functions of musl's and Zig's. For each name in build/c_library.py's list, the
 * linker sends calls of NAME to __wrap_NAME, and those of __real_NAME to the original. */
#include "libc_private.h"
#include <float.h>
#include <math.h>
#include <stdlib.h>

#define REAL(name) extern __typeof__(name) __real_##name

/* ---- Corrections of wrong results ---- */

REAL(acosh);
REAL(acoshf);
REAL(log2);
REAL(log10);
REAL(powl);
REAL(tgammal);

/* The originals give a number for some negative arguments. */

double __wrap_acosh(double x)
{
    return __real_acosh(x < 0 ? 0 : x);
}

float __wrap_acoshf(float x)
{
    return __real_acoshf(x < 0 ? 0 : x);
}

/* The originals lose half the digits of a subnormal argument, so it is scaled up first. */

double __wrap_log2(double x)
{
    return x > 0 && x < DBL_MIN ? __real_log2(x * 0x1p64) - 64 : __real_log2(x);
}

double __wrap_log10(double x)
{
    return x > 0 && x < DBL_MIN ? __real_log10(x * 1e20) - 20 : __real_log10(x);
}

/* The originals give the wrong sign for some negative arguments. */

static bool is_odd(long double x)
{
    return fabsl(fmodl(x, 2)) == 1;
}

long double __wrap_powl(long double x, long double y)
{
    return x < 0 && is_odd(y) ? -__real_powl(-x, y) : __real_powl(x, y);
}

long double __wrap_tgammal(long double x)
{
    long double result = __real_tgammal(x);
    return x < 0 ? copysignl(result, is_odd(floorl(x)) ? -1 : 1) : result;
}

/* On Arm the original is inexact, so this does not call it. Each subtraction here is exact. */
long double __wrap_remquol(long double x, long double y, int *quotient)
{
    long double divisor = fabsl(y), rest = fmodl(fabsl(x), 8 * divisor);
    int times = 0;
    for (int step = 4; step; step /= 2) {
        if (rest >= step * divisor) {
            rest -= step * divisor;
            times += step;
        }
    }
    if (2 * rest > divisor || (2 * rest == divisor && times % 2)) { /* a tie goes to even */
        rest -= divisor;
        times++;
    }
    *quotient = !signbit(x) == !signbit(y) ? times : -times;
    return signbit(x) ? -rest : rest;
}

/* ---- Seeds, which in init may need a warning ---- */

REAL(srand48);
REAL(srandom);

void __wrap_srand48(long seed)
{
    rt_note_seed((unsigned)seed);
    __real_srand48(seed);
}

void __wrap_srandom(unsigned seed)
{
    rt_note_seed(seed);
    __real_srandom(seed);
}
