/* The `ratelimit` stage: drops the messages that exceed a rate of bits or of packets, in each
 * direction. It uses virtual scheduling (GCRA), which is equivalent to a token bucket: each message
 * moves `paid_until_ns` ahead by the time that it costs at the rate, and a message is dropped if
 * that is already a burst ahead of now. */
#include <fwp.h>
#include <stdlib.h>

#define SECOND 1000000000ull
#define DEFAULT_BURST_NS (SECOND / 10)
#define MIN_DEFAULT_BURST 16384 /* bytes, so that TCP's first window gets through */

struct limit {
    uint64_t per_second; /* 0 is no limit */
    uint64_t burst_ns, paid_until_ns;
};

static struct limit bits[2], packets[2]; /* by direction */

static uint64_t number_setting(const char *name)
{
    const char *text = fwp_setting(name);
    return text ? strtoull(text, NULL, 10) : 0;
}

/* The time that a burst of `bytes` takes at `rate` bits a second; or the default, for 0 bytes. */
static uint64_t burst_duration_ns(uint64_t rate, uint64_t bytes)
{
    uint64_t duration_ns = rate ? (bytes ? bytes : MIN_DEFAULT_BURST) * 8 * SECOND / rate : 0;
    if (!bytes && duration_ns < DEFAULT_BURST_NS)
        return DEFAULT_BURST_NS;
    return duration_ns;
}

static void read_settings(void)
{
    for (int direction = FWP_FORWARD; direction <= FWP_REPLY; direction++) {
        uint64_t rate = number_setting(direction == FWP_FORWARD ? "up" : "down");
        uint64_t burst_ns = burst_duration_ns(rate, number_setting("burst"));
        bits[direction] = (struct limit){.per_second = rate, .burst_ns = burst_ns};
        packets[direction] =
            (struct limit){.per_second = number_setting("packets"), .burst_ns = DEFAULT_BURST_NS};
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
