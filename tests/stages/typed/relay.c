/* Serves mirror.proto by calling another chain's. It is valid as C and as C++. */
#include "mirror.pb.h"

static void on_all(void *reply, const struct fwp_call_result *result, const struct All *all)
{
    *(struct All *)reply = *all;
    fwp_answer(reply, result->error);
}

static void on_line(void *reply, const struct fwp_call_result *result, const struct Line *line)
{
    *(struct Line *)reply = *line;
    fwp_answer(reply, result->error);
}

const char *Mirror_Echo(const struct All *request, struct All *reply)
{
    struct fwp_call options = {*request->text ? request->text : NULL, request->f64};
    return mirror_Echo(&options, request, on_all, reply) ? "not called" : FWP_LATER;
}

const char *Mirror_Print(const struct All *request, struct Line *reply)
{
    return mirror_Print(NULL, request, on_line, reply) ? "not called" : FWP_LATER;
}

const char *Mirror_Spoil(const struct All *request, struct All *reply)
{
    return mirror_Spoil(NULL, request, on_all, reply) ? "not called" : FWP_LATER;
}

FWP_STAGE(.on_message = Mirror_dispatch);
