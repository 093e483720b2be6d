/* Serves its key's store over HTTP. The query is an entry's name, which GET reads and PUT writes.
 * POST writes its body to the entries `a` and `z` in one commit. PATCH has `note` written only
 * when the instance is about to end. */
#include <fwp.h>
#include <stdint.h>
#include <string.h>

static bool says_goodbye;

static void on_value(void *conn, int result, const void *value, size_t len)
{
    fwp_respond((uintptr_t)conn, result == FWP_OK ? 200 : 404, NULL, value, len);
}

static void on_commit(void *conn, int result)
{
    const char *key = fwp_key().text;
    fwp_respond((uintptr_t)conn, result == FWP_OK ? 200 : 507, NULL, key, strlen(key));
}

static void on_message(struct fwp_msg *msg)
{
    struct fwp_request request = fwp_request(msg);
    void *conn = (void *)(uintptr_t)msg->conn;
    if (!strcmp(request.method, "GET")) {
        fwp_storage_get(request.query, on_value, conn);
        return;
    }
    if (!strcmp(request.method, "PATCH")) {
        says_goodbye = true;
        fwp_respond(msg->conn, 200, NULL, NULL, 0);
        return;
    }
    if (!strcmp(request.method, "POST")) {
        fwp_storage_put("a", request.body, request.body_len);
        fwp_storage_put("z", request.body, request.body_len);
    } else {
        fwp_storage_put(request.query, request.body, request.body_len);
    }
    fwp_storage_sync(on_commit, conn);
}

static void on_idle(void)
{
    if (says_goodbye)
        fwp_storage_put("note", "goodbye", strlen("goodbye"));
}

FWP_STAGE(.on_message = on_message, .on_idle = on_idle);
