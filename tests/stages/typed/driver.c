/* Makes the calls that each message asks for, and answers with a line for each result:
 *
 *   in   PROCEDURE COUNT TIMEOUT_MS NUMBER PADDING\nKEY\nTEXT
 *   out  INDEX STATUS MAY_HAVE_RUN NUMBER PADDING TEXT
 *
 * A KEY of `-` is none, and one of `*` is each call's index. A negative STATUS is the result of the
 * call's function. The stage's own hooks write a line if a call ever reaches them. */
#include "counter.pb.h"
#include "tally.pb.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TIMER_NS 50000000

static const struct {
    const char *name;
    __typeof__(tally_Add) *call;
} procedures[] = {
    {"Add", tally_Add},   {"Peek", tally_Peek},
    {"Fail", tally_Fail}, {"Release", tally_Release},
    {"Pad", tally_Pad},   {"Relay", tally_Relay},
    {"Step", tally_Step}, {"Crash", tally_Crash},
    {"Quit", tally_Quit}, {"AnswerTwice", tally_AnswerTwice},
};

static uint32_t client;
static uintptr_t next_index;
static bool exits_on_result;

static void say(void *index, int status, bool may_have_run, uint64_t number, unsigned padding,
                const char *text)
{
    char line[400];
    int len = snprintf(line, sizeof line, "%lu %d %d %lu %u %s\n", (uintptr_t)index, status,
                       may_have_run, number, padding, text);
    fwp_send(client, FWP_REPLY, line, (size_t)len);
    if (exits_on_result)
        fwp_exit();
}

static void on_note(void *index, const struct fwp_call_result *result, const struct Note *note)
{
    say(index, result->status, result->may_have_run, note->number, note->padding.len,
        result->error ?: note->text);
}

static void on_total(void *index, const struct fwp_call_result *result, const struct Total *total)
{
    say(index, result->status, result->may_have_run, total->count, 0, result->error ?: "");
}

static int call(const char *name, const struct fwp_call *options, const struct Note *note,
                void *index)
{
    for (size_t n = 0; n < sizeof procedures / sizeof *procedures; n++)
        if (!strcmp(procedures[n].name, name))
            return procedures[n].call(options, note, on_note, index);
    struct Amount amount = {note->number};
    return (strcmp(name, "Hold") ? counter_Add : tally_Hold)(options, &amount, on_total, index);
}

static void on_message(struct fwp_msg *msg)
{
    static struct Note note;
    char command[1000] = "", name[20], *rest = command;
    unsigned count, timeout_ms;
    memcpy(command, msg->data, msg->len);
    sscanf(strsep(&rest, "\n"), "%19s %u %u %u %hu", name, &count, &timeout_ms, &note.number,
           &note.padding.len);
    const char *key = strsep(&rest, "\n");
    strcpy(note.text, rest);
    client = msg->conn;
    exits_on_result = !strcmp(note.text, "exit");
    if (!strcmp(note.text, "timer"))
        fwp_set_timer(TIMER_NS);
    for (; count--; next_index++) {
        char own_key[24];
        sprintf(own_key, "%lu", next_index);
        struct fwp_call options = {*key == '*' ? own_key : key, timeout_ms * 1000000ull};
        if (*key == '-')
            options.key = NULL;
        int result = call(name, &options, &note, (void *)next_index);
        if (result != FWP_OK)
            say((void *)next_index, result, false, 0, 0, "");
    }
}

static void on_timer(void)
{
    say(NULL, 0, false, 0, 0, "on_timer");
}

static void on_reply(struct fwp_msg *msg)
{
    say(NULL, 0, false, msg->conn, 0, "on_reply");
}

static void on_close(uint32_t conn)
{
    if (conn != client)
        say(NULL, 0, false, conn, 0, "on_close");
}

FWP_STAGE(.on_message = on_message, .on_reply = on_reply, .on_timer = on_timer,
          .on_close = on_close);
