/* Each message pushes a time ahead by what it costs. With that too far ahead, it is dropped. */
#include <fwp.h>
#include <stdlib.h>

#define SECOND 1000000000ull
#define DEFAULT_BURST_NS (SECOND / 10)
#define MIN_DEFAULT_BURST 16384 /* bytes, so that TCP's first window gets through */

struct limit {
    uint64_t per_second; /* 0 is no limit */
    uint64_t burst_ns, paid_until_ns;
};

static struct limit bits[2], packets[2];

static uint64_t number_setting(const char *name)
{
    const char *text = fwp_setting(name);
    return text ? strtoull(text, NULL, 10) : 0;
}

static void read_settings(void)
{
    for (int direction = 0; direction < 2; direction++) {
        uint64_t rate = number_setting(direction == FWP_FORWARD ? "up" : "down"),
                 burst = number_setting("burst");
        uint64_t burst_ns = rate ? (burst ? burst : MIN_DEFAULT_BURST) * 8 * SECOND / rate : 0;
        bits[direction] = (struct limit){
            rate, burst || burst_ns > DEFAULT_BURST_NS ? burst_ns : DEFAULT_BURST_NS, 0};
        packets[direction] = (struct limit){number_setting("packets"), DEFAULT_BURST_NS, 0};
    }
}

static bool has_room(const struct limit *limit, uint64_t now)
{
    return limit->paid_until_ns <= now || limit->paid_until_ns - now < limit->burst_ns;
}

static void charge(struct limit *limit, uint64_t now, uint64_t amount)
{
    if (limit->per_second)
        limit->paid_until_ns = (limit->paid_until_ns > now ? limit->paid_until_ns : now) +
                               amount * SECOND / limit->per_second;
}

static void on_message(struct fwp_msg *msg)
{
    uint64_t now = fwp_now_ns();
    if (!has_room(&bits[msg->direction], now) || !has_room(&packets[msg->direction], now)) {
        fwp_drop(msg);
        return;
    }
    charge(&bits[msg->direction], now, 8 * msg->len);
    charge(&packets[msg->direction], now, 1);
    fwp_forward(msg);
}

FWP_STAGE(.on_init = read_settings, .on_settings = read_settings, .on_message = on_message,
          .on_reply = on_message);
