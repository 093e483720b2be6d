/* Goes before each of the guest's files. Their globals get sections of their own, which platform.c
 * restores between inputs, and their heap is platform.c's, which can run out. */
#include <stdlib.h>

#pragma clang section bss = "guest_bss" data = "guest_data"

void *guest_malloc(size_t size), *guest_calloc(size_t count, size_t size);
void *guest_realloc(void *old, size_t size), guest_free(void *memory);

#define malloc guest_malloc
#define calloc guest_calloc
#define realloc guest_realloc
#define free guest_free
