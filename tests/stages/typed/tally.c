/* A callee that answers in every way that a procedure can. */
#include "tally.pb.h"
#include <stdio.h>
#include <string.h>

static uint32_t total;
static struct Total *held[2000];
static size_t held_count;

/* Gives the total, and the instance's key followed by the setting `version`. */
const char *Tally_Peek(const struct Note *request, struct Note *reply)
{
    (void)request;
    reply->number = total;
    snprintf(reply->text, sizeof reply->text, "%s%s", fwp_key().text, fwp_setting("version") ?: "");
    return NULL;
}

const char *Tally_Add(const struct Note *request, struct Note *reply)
{
    total += request->number;
    return Tally_Peek(request, reply);
}

const char *Tally_Fail(const struct Note *request, struct Note *reply)
{
    reply->number = 1;
    return request->text;
}

const char *Tally_Hold(const struct Amount *request, struct Total *reply)
{
    (void)request;
    held[held_count++] = reply;
    return FWP_LATER;
}

/* Answers the held calls with their own numbers, the newest first. */
const char *Tally_Release(const struct Note *request, struct Note *reply)
{
    (void)request;
    reply->number = (uint32_t)held_count;
    while (held_count) {
        struct Total *answer = held[--held_count];
        answer->count = ((const struct Amount *)fwp_request_of(answer))->by;
        fwp_answer(answer, NULL);
    }
    return NULL;
}

static void on_commit(void *context, int result)
{
    (void)context, (void)result;
}

/* Holds 15 calls. At the next, it answers those, which fills the stream. It then writes 2000 bytes
 * and asks for the result, but answers without waiting for that. */
static const char *write_behind_backlog(struct Note *reply)
{
    static struct Note *waiting[15];
    static size_t count;
    if (count < 15) {
        waiting[count++] = reply;
        return FWP_LATER;
    }
    while (count)
        fwp_answer(waiting[--count], NULL);
    fwp_storage_put("large", reply->padding.data, 2000);
    fwp_storage_sync(on_commit, NULL);
    return NULL;
}

/* Gives the length of the request's padding, and `number` bytes of its own. */
const char *Tally_Pad(const struct Note *request, struct Note *reply)
{
    reply->number = request->padding.len;
    reply->padding.len = (uint16_t)request->number;
    return strcmp(request->text, "write") ? NULL : write_behind_backlog(reply);
}

static void on_relayed(void *reply, const struct fwp_call_result *result, const struct Note *got)
{
    struct Note *own = reply;
    own->number = got->number + 1;
    strcpy(own->text, result->error ?: got->text);
    fwp_answer(reply, NULL);
}

/* Has `number` further instances relay the call, and gives how many did. Each has the key that its
 * caller's `text` names, less the first letter; or else its caller's own. */
const char *Tally_Relay(const struct Note *request, struct Note *reply)
{
    if (!request->number) {
        strcpy(reply->text, fwp_key().text);
        return NULL;
    }
    struct Note next = {.number = request->number - 1};
    strcpy(next.text, request->text + !!*request->text);
    struct fwp_call options = {.key = *next.text ? next.text : NULL};
    return next_Relay(&options, &next, on_relayed, reply) == FWP_OK ? FWP_LATER : "not called";
}

static bool is_stepping;

static void on_second_read(void *context, int result, const void *value, size_t len)
{
    (void)result;
    struct Note *reply = context;
    reply->number = 1 + (len ? *(const uint32_t *)value : 0);
    fwp_storage_put("steps", &reply->number, sizeof reply->number);
    is_stepping = false;
    fwp_answer(reply, NULL);
}

static void on_first_read(void *reply, int result, const void *value, size_t len)
{
    (void)result, (void)value, (void)len;
    fwp_storage_get("steps", on_second_read, reply);
}

static void step(struct Note *reply)
{
    char name[12];
    if (is_stepping)
        fwp_fail("an event came between two reads");
    is_stepping = true;
    sprintf(name, "%u", total++); /* a new name, which the host has to be asked for */
    fwp_storage_get(name, on_first_read, reply);
}

static void step_after(void *reply, const struct fwp_call_result *result, const struct Note *got)
{
    (void)result, (void)got;
    step(reply);
}

/* Counts in storage, by two reads in a row. With a `text` it first calls that key, with a timeout
 * of `number` nanoseconds. */
const char *Tally_Step(const struct Note *request, struct Note *reply)
{
    struct fwp_call options = {request->text, request->number};
    if (!*request->text)
        step(reply);
    else if (next_Peek(&options, NULL, step_after, reply) != FWP_OK)
        return "not called";
    return FWP_LATER;
}

const char *Tally_Crash(const struct Note *request, struct Note *reply)
{
    (void)request, (void)reply;
    __builtin_trap();
}

const char *Tally_Quit(const struct Note *request, struct Note *reply)
{
    reply->number = request->number;
    fwp_answer(reply, NULL);
    fwp_exit();
}

const char *Tally_AnswerTwice(const struct Note *request, struct Note *reply)
{
    (void)request;
    fwp_answer(reply, NULL);
    fwp_answer(reply, NULL);
    return FWP_LATER;
}

FWP_STAGE(.on_message = Tally_dispatch);
