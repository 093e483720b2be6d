/* A counter for each key, which is kept in that key's storage. */
#include "counter.pb.h"

static void on_stored(void *context, int result, const void *value, size_t len)
{
    struct Total *reply = context;
    const struct Amount *request = fwp_request_of(reply);
    if (result == FWP_FAILED)
        return fwp_answer(reply, "the count cannot be read");
    reply->count = request->by + (len == sizeof reply->count ? *(const uint64_t *)value : 0);
    fwp_storage_put("count", &reply->count, sizeof reply->count);
    fwp_answer(reply, NULL); /* the answer leaves once the new count is on disk */
}

const char *Counter_Add(const struct Amount *request, struct Total *reply)
{
    if (request->by > 1000)
        return "add at most 1000";
    return fwp_storage_get("count", on_stored, reply) == FWP_OK ? FWP_LATER : "out of memory";
}

FWP_STAGE(.on_message = Counter_dispatch);
