/* Keeps the writes of tests/stored_writes.py in the key's storage, with an entry for each part. */
#include <fwp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void on_commit(void *conn, int result)
{
    const char *error = result == FWP_FULL ? "FWP_FULL" : "FWP_FAILED";
    if (result == FWP_OK)
        fwp_respond((uintptr_t)conn, 200, NULL, "", 0);
    else
        fwp_respond((uintptr_t)conn, 507, NULL, error, strlen(error));
}

static void store(uint32_t conn, long number, long parts, size_t size)
{
    static char value[FWP_MAX_VALUE];
    for (long part = 0; part < parts; part++) {
        char name[48];
        size_t name_len = snprintf(name, sizeof name, "%ld/%ld", number, part);
        for (size_t i = 0; i < size; i++)
            value[i] = name[i % name_len];
        if (fwp_storage_put(name, value, size) != FWP_OK)
            fwp_fail("cannot put %s", name);
    }
    /* A write of two parts replies at once, and relies on the runtime to hold the reply back. */
    if (parts == 2)
        fwp_respond(conn, 200, NULL, "", 0);
    else
        fwp_storage_sync(on_commit, (void *)(uintptr_t)conn);
}

static uint32_t adler32(const uint8_t *data, size_t len)
{
    uint32_t low = 1, high = 0;
    for (size_t i = 0; i < len; i++) {
        low = (low + data[i]) % 65521;
        high = (high + low) % 65521;
    }
    return high << 16 | low;
}

static void on_page(void *conn, int result, const struct fwp_page *page)
{
    static char text[FWP_MAX_LEN];
    if (result != FWP_OK)
        fwp_fail("cannot list the store");
    size_t len = 0;
    for (const struct fwp_entry *it = page->entries; it < page->entries + page->count; it++)
        len += sprintf(text + len, "%s %zu %u\n", it->name, it->len, adler32(it->value, it->len));
    fwp_respond_part((uintptr_t)conn, text, len, page->more);
    if (page->more) {
        const char *last = page->entries[page->count - 1].name;
        fwp_storage_list(&(struct fwp_list){.after = last, .on_page = on_page, .context = conn});
    }
}

static void on_message(struct fwp_msg *msg)
{
    struct fwp_request request = fwp_request(msg);
    if (!strcmp(request.method, "GET")) {
        fwp_respond_start(msg->conn, 200, NULL, -1);
        void *conn = (void *)(uintptr_t)msg->conn;
        fwp_storage_list(&(struct fwp_list){.on_page = on_page, .context = conn});
        return;
    }
    char *rest = strpbrk(request.path, "0123456789");
    long number = strtol(rest, &rest, 10);
    long parts = strtol(rest + 1, &rest, 10);
    store(msg->conn, number, parts, strtol(rest + 1, NULL, 10));
}

FWP_STAGE(.on_message = on_message);
