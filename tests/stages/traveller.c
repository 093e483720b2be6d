/* An instance to move between hosts. Any message but these commands is answered with a count.
 *
 *   mark      answers with the time of init, which tells the hosts' snapshots apart
 *   word      answers with the setting `word`
 *   clocks    answers with the monotonic clock and the wall clock
 *   timer MS  says "set", and "rang" that much later
 *   work MS   stays at work for that long, and answers as `clocks` does
 *   dial      connects to the backend `far`, and answers with a count
 *   exit      answers with a count, and ends
 */
#include "command.h"

#define NS_PER_MS 1000000

static uint64_t mark;
static uint32_t waiting;

static void on_init(void)
{
    mark = fwp_wall_ns();
}

static void on_timer(void)
{
    say(waiting, "rang");
}

static void on_message(struct fwp_msg *msg)
{
    if (is(msg, "mark")) {
        say(msg->conn, "%lu", mark);
    } else if (is(msg, "word")) {
        say(msg->conn, "%s", fwp_setting("word"));
    } else if (is(msg, "timer")) {
        waiting = msg->conn;
        fwp_set_timer(number(msg) * NS_PER_MS);
        say(msg->conn, "set");
    } else if (is(msg, "work") || is(msg, "clocks")) {
        for (uint64_t end = fwp_now_ns() + number(msg) * NS_PER_MS; fwp_now_ns() < end;)
            ;
        say(msg->conn, "%lu %lu", fwp_now_ns(), fwp_wall_ns());
    } else {
        if (is(msg, "dial"))
            fwp_connect("far");
        count(msg);
        if (is(msg, "exit"))
            fwp_exit();
    }
}

FWP_STAGE(.on_init = on_init, .on_message = on_message, .on_timer = on_timer);
