/* The heap. Every page that a client writes has to be reset, so the heap grows upward from its
 * start, writes nothing beyond the last block, and touches only a block's neighbours to free it.
 *
 * Each block has a header with its own size and the previous block's (a boundary tag), so a freed
 * block merges with free neighbours. Free blocks are kept in a list for each size class.
 *
 * A board has little flash and copies its whole heap anyway, so it gets only the basic form. */
#include "libc_private.h"
#include <errno.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>

#ifdef ON_BOARD
#define IS_HOST false
typedef uint32_t class_set;
#else
#define IS_HOST true
typedef uint64_t class_set;
#endif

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

struct free_lists {
    class_set nonempty; /* a bit for each list that may have a block */
    struct free_block *by_class[8 * sizeof(class_set)];
};

#define MAX_TRIES 16 /* free blocks examined in one list */
#define MAX_ALLOCATION (IS_HOST ? UINT32_MAX - ABI_PAGE : INT32_MAX)
/* With this many bytes in use, init's free blocks count as scattered. */
#define LARGE_HEAP (256 << 10)
#define ROUND(size) (((size) + 15) & ~(size_t)15)

static uint8_t *top;       /* the end of the last block */
static uint8_t *limit;     /* the end of the heap */
static uint32_t last_size; /* of the block just below top, which is never free */
/* The blocks that init freed, and on a host separately those that the instance has freed. */
static struct free_lists init_lists, instance_lists;
/* Only on a host: */
static uint8_t *bottom;
static uint8_t *init_top;  /* `top` after init's last allocation there */
static uint8_t *untouched; /* the highest that `top` has been; the memory above is still zero */

void rt_heap_init(uint8_t *start, size_t size)
{
    top = (uint8_t *)ROUND((uintptr_t)start);
    limit = top + size;
    if (IS_HOST)
        bottom = init_top = untouched = top;
}

static struct free_lists *current_lists(void)
{
    return IS_HOST && rt_started ? &instance_lists : &init_lists;
}

/* A board has a class for each power of two. A host has one for each size below 256, and then two
 * for each power of two. */
static int size_class(uint32_t size)
{
    int power = 31 - __builtin_clz(size);
    if (!IS_HOST)
        return power;
    return size < 256 ? (int)size / 16 : 2 * power + (int)(size >> (power - 1) & 1);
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
    struct free_lists *lists = current_lists();
    int class = size_class(block->size);
    struct free_block **list = &lists->by_class[class];
    entry->next = *list;
    if (entry->next)
        entry->next->link = &entry->next;
    entry->link = list;
    *list = entry;
    lists->nonempty |= (class_set)1 << class;
}

/* Shrinks a block that is in use, and frees the rest if that is large enough to be a block. */
static void trim(struct block *block, uint32_t size)
{
    uint32_t remainder = block->size - size;
    if (remainder >= sizeof(struct free_block)) {
        block->size = size;
        *next_block(block) = (struct block){.previous_size = size};
        resize(next_block(block), remainder);
        release(next_block(block));
    }
}

/* Takes the first free block of at least `size` bytes, and splits off what is left. Or NULL. */
static struct block *take_free_block(struct free_lists *lists, uint32_t size, uint32_t max_tries)
{
    for (class_set candidates = lists->nonempty & ~(class_set)0 << size_class(size); candidates;
         candidates &= candidates - 1) {
        int class = __builtin_ctzg(candidates);
        struct free_block *entry = lists->by_class[class];
        if (!entry)
            lists->nonempty ^= (class_set)1 << class;
        /* Blocks in the request's own class may be too small, so the search is bounded. */
        for (uint32_t tries = max_tries; entry && tries--; entry = entry->next) {
            struct block *block = &entry->block;
            if (block->size >= size) {
                remove_from_free_list(block);
                trim(block, size);
                return block;
            }
        }
    }
    return NULL;
}

/* Returns false if the heap has no room. */
static bool raise_top(uint32_t size)
{
    if (size > (size_t)(limit - top))
        return false;
    top += size;
    if (IS_HOST && top > untouched)
        untouched = top;
    if (IS_HOST && !rt_started)
        init_top = top;
    return true;
}

static struct block *take_from_top(uint32_t size)
{
    struct block *block = (void *)top;
    if (!raise_top(size))
        return NULL;
    *block = (struct block){.size = size, .previous_size = last_size};
    last_size = size;
    return block;
}

/* Whether an instance should fill the gaps that init left. In a large heap each gap is likely to be
 * on a page of its own, so the instance first takes an eighth of the room at the top. */
static bool should_fill_gaps(uint32_t size)
{
    return init_top - bottom < LARGE_HEAP || top + size > init_top + (limit - init_top) / 8;
}

static struct block *take_block(uint32_t size)
{
    struct block *block = take_free_block(current_lists(), size, MAX_TRIES);
    if (IS_HOST && !block && rt_started && should_fill_gaps(size))
        block = take_free_block(&init_lists, size, MAX_TRIES);
    if (!block)
        block = take_from_top(size);
    /* Before giving up, look at every free block. */
    if (IS_HOST && !block)
        block = take_free_block(&instance_lists, size, UINT32_MAX);
    if (IS_HOST && !block)
        block = take_free_block(&init_lists, size, UINT32_MAX);
    return block;
}

/* Logs the cause once in init, and once in each instance. */
static void *out_of_memory(size_t len)
{
    static bool is_reported[1 + IS_HOST];
    bool *is_reported_here = &is_reported[IS_HOST && rt_started];
#ifdef ON_BOARD /* where formatting would cost 8 KiB */
    static const char text[] = "out of memory; raise `memory` in chain.yaml";
    (void)len;
    if (!*is_reported_here)
        rt_log(text, sizeof text - 1);
#else
    if (!*is_reported_here)
        fwp_log("out of memory: no room for %zu more bytes in a heap of %zu KiB; "
                "raise `memory` in chain.yaml",
                len, (size_t)(limit - bottom) >> 10);
#endif
    *is_reported_here = true;
    errno = ENOMEM;
    return NULL;
}

static uint32_t block_size(size_t len)
{
    return (uint32_t)(sizeof(struct block) + ROUND(len ? len : 1));
}

void *malloc(size_t len)
{
    struct block *block = len <= MAX_ALLOCATION ? take_block(block_size(len)) : NULL;
    return block ? block + 1 : out_of_memory(len);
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

size_t malloc_usable_size(void *pointer)
{
    return pointer ? ((struct block *)pointer - 1)->size - sizeof(struct block) : 0;
}

/* ---- Alignment ---- */

void *aligned_alloc(size_t alignment, size_t len)
{
    if (alignment & (alignment - 1)) {
        errno = EINVAL;
        return NULL;
    }
    if (alignment <= _Alignof(struct block))
        return malloc(len);
    /* Take enough that the part before the aligned address can be freed as a block. */
    size_t padding = alignment + sizeof(struct free_block);
    if (padding >= MAX_ALLOCATION || len > MAX_ALLOCATION - padding)
        return out_of_memory(len);
    uint8_t *start = malloc(len + padding);
    if (!start)
        return NULL;
    uint8_t *aligned = __builtin_align_up(start + sizeof(struct free_block), alignment);
    struct block *before = (struct block *)start - 1, *block = (struct block *)aligned - 1;
    uint32_t skipped = (uint32_t)(aligned - start), rest = before->size - skipped;
    before->size = skipped;
    *block = (struct block){.previous_size = skipped};
    resize(block, rest);
    release(before);
    trim(block, block_size(len));
    return aligned;
}

int posix_memalign(void **out, size_t alignment, size_t len)
{
    if (alignment < sizeof(void *) || alignment & (alignment - 1))
        return EINVAL;
    void *pointer = aligned_alloc(alignment, len);
    if (!pointer)
        return ENOMEM;
    *out = pointer;
    return 0;
}

void *memalign(size_t alignment, size_t len)
{
    return aligned_alloc(alignment, len);
}

void *valloc(size_t len)
{
    return aligned_alloc(ABI_PAGE, len);
}

/* ---- Zeroing ---- */

/* Leaves alone each whole page that is zero already, since a write would dirty it. */
static void zero_sparingly(uint8_t *at, uint8_t *end)
{
    while (at < end) {
        uint8_t *page_end = __builtin_align_up(at + 1, ABI_PAGE);
        size_t len = (size_t)((page_end < end ? page_end : end) - at);
        if (len < ABI_PAGE || at[0] || memcmp(at, at + 1, len - 1))
            memset(at, 0, len);
        at += len;
    }
}

void *rt_allocate_zeroed(size_t alignment, size_t len)
{
    uint8_t *zero_from = untouched; /* read first, since allocating raises it */
    uint8_t *start = aligned_alloc(alignment, len);
    if (start)
        zero_sparingly(start, start + len < zero_from ? start + len : zero_from);
    return start;
}

/* The product, or if that overflows a length that cannot be allocated. */
static size_t array_len(size_t count, size_t size)
{
    size_t len;
    return __builtin_mul_overflow(count, size, &len) ? SIZE_MAX : len;
}

void *calloc(size_t count, size_t size)
{
    size_t len = array_len(count, size);
    if (IS_HOST)
        return rt_allocate_zeroed(1, len);
    void *pointer = malloc(len);
    return pointer ? memset(pointer, 0, len) : NULL;
}

/* ---- Resizing ---- */

/* Resizes a block that is in use without moving it. Returns false if there is no room above it. */
static bool resize_in_place(struct block *block, uint32_t size)
{
    struct block *above = next_block(block);
    if (size > block->size && (uint8_t *)above == top) {
        if (!raise_top(size - block->size))
            return false;
        resize(block, size);
    } else if (size > block->size) {
        if (!above->free || above->size < size - block->size)
            return false;
        remove_from_free_list(above);
        resize(block, block->size + above->size);
    }
    trim(block, size);
    return true;
}

void *realloc(void *old, size_t len)
{
    size_t old_len = malloc_usable_size(old);
    if (IS_HOST && old && len <= MAX_ALLOCATION &&
        resize_in_place((struct block *)old - 1, block_size(len)))
        return old;
    if (old && len <= old_len)
        return old;
    void *pointer = malloc(len);
    if (pointer && old) {
        memcpy(pointer, old, old_len);
        free(old);
    }
    return pointer;
}

void *reallocarray(void *old, size_t count, size_t size)
{
    return realloc(old, array_len(count, size));
}

/* The names that musl uses inside. */
void *__libc_malloc(size_t) __attribute__((alias("malloc")));
void *__libc_calloc(size_t, size_t) __attribute__((alias("calloc")));
void *__libc_realloc(void *, size_t) __attribute__((alias("realloc")));
void __libc_free(void *) __attribute__((alias("free")));
