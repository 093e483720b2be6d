/* Exercises the allocator, and counts the pages that it changes. */
#include "command.h"
#include <malloc.h>

#define PAGE 4096
#define SLOTS 200
#define NODES 20000

static struct {
    uint8_t *data;
    size_t len;
} slots[SLOTS];
static void *nodes[NODES];

static bool is_all(const uint8_t *data, int byte, size_t len)
{
    return !len || (data[0] == byte && !memcmp(data, data + 1, len - 1));
}

/* Uses every way of allocating, at random, in a heap that is often full. */
__attribute__((no_builtin)) static const char *churn(unsigned seed)
{
    for (int step = 0; step < 4000; step++) {
        int n = rand_r(&seed) % SLOTS, way = rand_r(&seed) % 5;
        size_t len = (size_t)rand_r(&seed) % ((size_t)2 << rand_r(&seed) % 17), kept = 0;
        size_t alignment = way == 0 ? (size_t)1 << rand_r(&seed) % 15 : 16;
        if (!is_all(slots[n].data, n + 1, slots[n].len))
            return "overwritten";
        uint8_t *data;
        if (way >= 3) {
            if (!(data = realloc(slots[n].data, len)))
                continue;
            kept = len < slots[n].len ? len : slots[n].len;
        } else {
            free(slots[n].data);
            data = way == 0   ? aligned_alloc(alignment, len)
                   : way == 1 ? calloc(len, 1)
                              : malloc(len);
        }
        if (data && ((uintptr_t)data % alignment || malloc_usable_size(data) < len))
            return "misplaced";
        if (!is_all(data, n + 1, kept) || (data && way == 1 && !is_all(data, 0, len)))
            return "wrong content";
        slots[n].data = data;
        slots[n].len = malloc_usable_size(data);
        memset(data, n + 1, slots[n].len);
    }
    return "ok";
}

/* With the setting `gaps`, init leaves a small gap on each of many pages. */
static void on_init(void)
{
    if (fwp_setting("churn"))
        churn(1);
    for (int i = 0; fwp_setting("gaps") && i < NODES; i++)
        nodes[i] = malloc(i % 2 ? PAGE : 100);
    for (int i = 0; i < NODES; i += 2)
        free(nodes[i]);
}

/* The number of pages on which that many small allocations lie. */
static int pages_of_allocations(uint64_t count)
{
    int pages = 0;
    for (uintptr_t previous = 0, page; count--; previous = page) {
        page = (uintptr_t)malloc(100) / PAGE;
        if (!page)
            return -1;
        pages += page != previous;
    }
    return pages;
}

__attribute__((no_builtin)) static void on_message(struct fwp_msg *msg)
{
    if (is(msg, "churn")) {
        say(msg->conn, "%s", churn((unsigned)number(msg)));
    } else if (is(msg, "all")) {
        for (int n = 0; n < SLOTS; n++)
            free(slots[n].data);
        say(msg->conn, "%d", malloc(number(msg)) != NULL);
    } else if (is(msg, "small")) {
        say(msg->conn, "%d", pages_of_allocations(number(msg)));
    } else if (is(msg, "calloc")) {
        uint8_t *data = calloc(number(msg), 1);
        say(msg->conn, "%d", data ? data[number(msg) - 1] : -1);
    } else if (is(msg, "grow")) {
        void *data = malloc(1), *first = data;
        for (size_t len = 2; data && len <= number(msg); len *= 2)
            data = realloc(data, len);
        say(msg->conn, "%d", data == first);
        free(data);
    }
}

FWP_STAGE(.on_init = on_init, .on_message = on_message);
