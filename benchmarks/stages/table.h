/* A large table, of which each client writes to a few pages. Both the stage and its peer use this.
 */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define PAGE 4096
#define WRITTEN_PAGES 32

static volatile uint8_t *table;
static size_t table_pages;

static void fill_table(size_t mebibytes)
{
    table = memset(malloc(mebibytes << 20), 1, mebibytes << 20);
    table_pages = (mebibytes << 20) / PAGE;
}

/* Writes to a page in each 32nd of the table: the first page, or with a `seed` any. Returns whether
 * all of those pages were as fill_table left them. */
static int write_pages(uint64_t seed)
{
    size_t part = table_pages / WRITTEN_PAGES;
    int is_fresh = 1;
    for (size_t n = 0; n < WRITTEN_PAGES; n++) {
        seed *= 6364136223846793005;
        is_fresh &= table[(n * part + (seed >> 33) % part) * PAGE + n * 64]++ == 1;
    }
    return is_fresh;
}
