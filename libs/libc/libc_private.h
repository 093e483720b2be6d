/* What edgectl's parts of the C library share. The files in this folder are in every link. Those in
 * full/ are in the archive that build/c_library.py adds when a link needs more. */
#ifndef LIBC_PRIVATE_H
#define LIBC_PRIVATE_H

#include "runtime.h"

#pragma GCC visibility push(hidden)

/* Answers a Linux system call inside the guest. Returns the result, or a negated errno. */
long rt_system_call(long number, long a, long b, long c, long d, long e, long f);

/* Adds text to the line that standard output is collecting, and logs each line that it ends. */
void rt_write_output(const void *text, size_t len);

/* In init, these log that the clock was read, or that a generator was seeded from it. */
#ifdef ON_BOARD /* whose init does not run during a build */
#define rt_note_clock_read()
#define rt_note_seed(seed)
#else
void rt_note_clock_read(void);
void rt_note_seed(unsigned seed);
void rt_note_random_bytes(void);
#endif

/* Allocates zeroed memory at a multiple of `alignment`, which is a power of two. */
void *rt_allocate_zeroed(size_t alignment, size_t len);

#pragma GCC visibility pop

#endif
