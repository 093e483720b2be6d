#include "mirror.pb.h"
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

const char *Mirror_Echo(const struct All *request, struct All *reply)
{
    *reply = *request;
    return NULL;
}

/* An echo would hide a mistake that is the same both ways. */
const char *Mirror_Print(const struct All *it, struct Line *reply)
{
    snprintf(reply->text, sizeof reply->text,
             "%" PRId32 " %" PRId64 " %" PRIu32 " %" PRIu64 " %" PRId32 " %" PRId64 " %" PRIu32
             " %" PRIu64 " %" PRId32 " %" PRId64 " %d %d %d %d",
             it->i32, it->i64, it->u32, it->u64, it->s32, it->s64, it->f32, it->f64, it->sf32,
             it->sf64, it->flag, it->colour == Colour_BELOW, it->has_maybe, it->counts_count);
    return NULL;
}

const char *Mirror_Spoil(const struct All *request, struct All *reply)
{
    reply->counts_count = request->i32 == 1 ? 9 : 0;
    reply->blob.len = request->i32 == 2 ? 6 : 0;
    memset(reply->text, 'a', request->i32 == 3 ? sizeof reply->text : 0);
    if (request->i32 == 4)
        strcpy(reply->text, "\xff");
    return request->i32 ? NULL : request->text;
}

FWP_STAGE(.on_message = Mirror_dispatch);
