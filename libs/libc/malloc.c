/* The heap. It grows upward from its start and writes nothing beyond the last block, because every
 * page that is touched has to be reset. Each block has a header with its own size and the previous
 * block's (a boundary tag), so a freed block merges with free neighbours. Free blocks are kept in a
 * list for each size class, which is a power of two. */
#include "runtime.h"
#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* The header before every allocation. */
struct block {
    _Alignas(16) uint32_t size; /* header included */
    uint32_t previous_size;     /* the size of the block below, or 0 */
    bool free;
};

struct free_block {
    struct block block;
    struct free_block *next;
    struct free_block **link; /* the pointer that points to this block */
};

#define MAX_TRIES 16 /* free blocks examined in one list */
#define ROUND(size) (((size) + 15) & ~(size_t)15)

static uint8_t *top;       /* the end of the last block */
static uint8_t *limit;     /* the end of the heap */
static uint32_t last_size; /* of the block just below top, which is never free */
static struct free_block *free_lists[32];
static uint32_t nonempty_classes; /* a bit for each list that may have a block */

void rt_heap_init(uint8_t *start, size_t size)
{
    top = (uint8_t *)ROUND((uintptr_t)start);
    limit = top + size;
}

static int size_class(uint32_t size)
{
    return 31 - __builtin_clz(size);
}

static struct block *next_block(struct block *block)
{
    return (void *)((uint8_t *)block + block->size);
}

/* Sets a block's size, both in its header and in the boundary tag above it. */
static void resize(struct block *block, uint32_t size)
{
    block->size = size;
    if ((uint8_t *)next_block(block) == top)
        last_size = size;
    else
        next_block(block)->previous_size = size;
}

static void remove_from_free_list(struct block *block)
{
    struct free_block *entry = (void *)block;
    *entry->link = entry->next;
    if (entry->next)
        entry->next->link = entry->link;
    block->free = false;
}

/* Frees a block and merges it with its free neighbours. The result lowers `top` if it is the last
 * block, and otherwise goes in a free list. */
static void release(struct block *block)
{
    block->free = true; /* stays set in a header that a merge swallows, to catch a second free */
    if ((uint8_t *)next_block(block) != top && next_block(block)->free) {
        struct block *above = next_block(block);
        remove_from_free_list(above);
        above->free = true;
        resize(block, block->size + above->size);
    }
    struct block *below = (void *)((uint8_t *)block - block->previous_size);
    if (block->previous_size && below->free) {
        remove_from_free_list(below);
        resize(below, below->size + block->size);
        block = below;
        block->free = true;
    }
    if ((uint8_t *)next_block(block) == top) {
        top = (uint8_t *)block;
        last_size = block->previous_size;
        return;
    }
    struct free_block *entry = (void *)block;
    struct free_block **list = &free_lists[size_class(block->size)];
    entry->next = *list;
    if (entry->next)
        entry->next->link = &entry->next;
    entry->link = list;
    *list = entry;
    nonempty_classes |= 1u << (list - free_lists);
}

/* Takes the first free block of at least `size` bytes, and splits off what is left. Or NULL. */
static struct block *take_free_block(uint32_t size)
{
    for (uint32_t candidates = nonempty_classes & ~0u << size_class(size); candidates;
         candidates &= candidates - 1) {
        int class = __builtin_ctz(candidates);
        if (!free_lists[class])
            nonempty_classes ^= 1u << class;
        /* Blocks in the request's own class may be too small, so the search is bounded. */
        int tries = MAX_TRIES;
        for (struct free_block *entry = free_lists[class]; entry && tries--; entry = entry->next) {
            struct block *block = &entry->block;
            if (block->size < size)
                continue;
            remove_from_free_list(block);
            uint32_t remainder = block->size - size;
            if (remainder >= sizeof(struct free_block)) {
                block->size = size;
                *next_block(block) = (struct block){.previous_size = size};
                resize(next_block(block), remainder);
                release(next_block(block));
            }
            return block;
        }
    }
    return NULL;
}

static void *out_of_memory(size_t len)
{
    static bool is_reported;
#ifdef ON_BOARD /* where formatting would cost 8 KiB */
    static const char text[] = "out of memory; raise `memory` in chain.yaml";
    (void)len;
    if (!is_reported)
        rt_log(text, sizeof text - 1);
#else
    if (!is_reported)
        fwp_log("out of memory: no room for %zu more bytes; raise `memory` in chain.yaml", len);
#endif
    is_reported = true;
    errno = ENOMEM;
    return NULL;
}

void *malloc(size_t len)
{
    if (len > INT32_MAX)
        return out_of_memory(len);
    uint32_t size = (uint32_t)(sizeof(struct block) + ROUND(len ? len : 1));
    struct block *block = take_free_block(size);
    if (!block) {
        if (size > (size_t)(limit - top))
            return out_of_memory(len);
        block = (void *)top;
        *block = (struct block){.size = size, .previous_size = last_size};
        last_size = size;
        top += size;
    }
    return block + 1;
}

void free(void *pointer)
{
    if (!pointer)
        return;
    struct block *block = (struct block *)pointer - 1;
    if (block->free)
        rt_crash("free was called twice on one pointer");
    release(block);
}

void *calloc(size_t count, size_t size)
{
    size_t len;
    void *pointer = malloc(__builtin_mul_overflow(count, size, &len) ? SIZE_MAX : len);
    return pointer ? memset(pointer, 0, len) : NULL;
}

void *realloc(void *old, size_t len)
{
    size_t old_len = old ? ((struct block *)old - 1)->size - sizeof(struct block) : 0;
    if (old && len <= old_len)
        return old;
    void *pointer = malloc(len);
    if (pointer && old) {
        memcpy(pointer, old, old_len);
        free(old);
    }
    return pointer;
}
