/* The instance's own key, and what calls to chain:// backends need besides backend.c. */
#include "runtime.h"
#include <stdlib.h>
#include <string.h>

_Static_assert(FWP_MAX_KEY == ABI_MAX_KEY && FWP_KEY_NONE == ABI_KEY_NONE, "");
_Static_assert(FWP_KEY_NAME == ABI_KEY_NAME && FWP_KEY_SESSION == ABI_KEY_SESSION, "");
_Static_assert(FWP_KEY_ACCOUNT == ABI_KEY_ACCOUNT, "");

void (*rt_on_cookie)(uint32_t conn, uint32_t max_age_s, const char *cookie, size_t len);

/* On the heap, so that a chain without keys has no room set aside among its globals. */
static struct {
    uint8_t kind;
    char text[];
} *own_key;

static void receive_own_key(const struct abi_header *header)
{
    free(own_key);
    own_key = calloc(1, sizeof *own_key + header->len + 1);
    if (!own_key)
        rt_crash("the heap has no room for the instance's key; raise `memory` in chain.yaml");
    own_key->kind = header->kind;
    memcpy(own_key->text, header + 1, header->len);
}

struct fwp_key fwp_key(void)
{
    if (!own_key)
        return (struct fwp_key){FWP_KEY_NONE, ""};
    return (struct fwp_key){own_key->kind, own_key->text};
}

uint32_t fwp_connect_key(const char *backend, const char *name)
{
    if (!name)
        return fwp_connect(backend);
    struct rt_key key = {.kind = ABI_KEY_NAME, .data = name, .len = strnlen(name, FWP_MAX_KEY + 1)};
    return rt_connect_key(backend, NULL, key);
}

static void receive_cookie(const struct abi_header *header)
{
    const struct conn *conn = rt_conn(header->conn);
    if (!conn || !rt_on_cookie)
        return;
    const char *body = (const char *)(header + 1);
    uint32_t max_age_s;
    memcpy(&max_age_s, body, sizeof max_age_s);
    rt_control.stage = conn->first;
    rt_on_cookie(conn->id, max_age_s, body + sizeof max_age_s, header->len - sizeof max_age_s);
    rt_control.stage = glue_stages;
}

void rt_key_receive(const struct abi_header *header)
{
    if (header->event == ABI_EVENT_KEY)
        receive_own_key(header);
    else
        receive_cookie(header);
}

uint32_t rt_client_conn(uint32_t id)
{
    if (id < ABI_CHILD)
        return id;
    const struct conn *conn = rt_conn(id);
    if (!conn)
        return 0;
    if (!rt_comes_from_client(conn))
        return conn->client_conn;
    /* An earlier group made this child. Its parent is the connection with the same addresses. */
    for (struct conn *other = NULL; (other = rt_conn_after(other));)
        if (other->id < ABI_CHILD && !memcmp(&other->peer, &conn->peer, sizeof conn->peer))
            return other->id;
    return 0;
}
