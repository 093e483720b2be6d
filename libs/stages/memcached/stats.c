/* The `stats` command. There are no slabs here, so all items are said to be of class 1. */
#include "stats.h"
#include "session.h"

struct counts counts;
uint64_t connections;

static void say_stat(const char *name, uint64_t value)
{
    say("STAT ", 5);
    say(name, strlen(name));
    say_number(' ', value);
    say("\r\n", 2);
}

static void say_general(void)
{
    say_line("STAT version " VERSION);
    say_stat("pid", 1);
    say_stat("uptime", cache_now());
    say_stat("time", fwp_wall_ns() / 1000000000);
    say_stat("pointer_size", 8 * sizeof(void *));
    say_stat("curr_connections", connections);
    say_stat("total_connections", counts.total_connections);
    say_stat("cmd_get", counts.get_hits + counts.get_misses);
    say_stat("cmd_set", counts.cmd_set);
    say_stat("cmd_flush", counts.cmd_flush);
    say_stat("cmd_touch", counts.touch_hits + counts.touch_misses);
    say_stat("get_hits", counts.get_hits);
    say_stat("get_misses", counts.get_misses);
    say_stat("delete_misses", counts.delete_misses);
    say_stat("delete_hits", counts.delete_hits);
    say_stat("incr_misses", counts.incr_misses);
    say_stat("incr_hits", counts.incr_hits);
    say_stat("decr_misses", counts.decr_misses);
    say_stat("decr_hits", counts.decr_hits);
    say_stat("cas_misses", counts.cas_misses);
    say_stat("cas_hits", counts.cas_hits);
    say_stat("cas_badval", counts.cas_badval);
    say_stat("touch_hits", counts.touch_hits);
    say_stat("touch_misses", counts.touch_misses);
    say_stat("limit_maxbytes", cache_totals.limit);
    say_stat("accepting_conns", 1);
    say_stat("threads", 1);
    say_stat("bytes", cache_totals.bytes);
    say_stat("curr_items", cache_totals.items);
    say_stat("total_items", cache_totals.stored);
    say_stat("evictions", cache_totals.evictions);
}

static void say_settings(void)
{
    say_stat("maxbytes", cache_totals.limit);
    say_stat("item_size_max", MAX_VALUE);
    say_stat("num_threads", 1);
    say_stat("verbosity", 0);
    say_line("STAT evictions on");
    say_line("STAT cas_enabled yes");
    say_line("STAT flush_enabled yes");
    say_line("STAT dump_enabled no");
    say_line("STAT detail_enabled no");
    say_line("STAT binding_protocol ascii");
    say_line("STAT auth_enabled_sasl no");
    say_line("STAT auth_enabled_ascii no");
    say_line("STAT shutdown_command no");
    say_line("STAT lru_crawler no");
}

static void say_items(void)
{
    if (cache_totals.items) {
        say_stat("items:1:number", cache_totals.items);
        say_stat("items:1:mem_requested", cache_totals.bytes);
        say_stat("items:1:evicted", cache_totals.evictions);
    }
}

static void say_slabs(void)
{
    if (cache_totals.items)
        say_stat("1:used_chunks", cache_totals.items);
    say_stat("active_slabs", cache_totals.items > 0);
    say_stat("total_malloced", cache_totals.bytes);
}

void stats_run(struct word topic)
{
    if (is(topic, "reset")) {
        counts = (struct counts){0};
        cache_totals.stored = cache_totals.evictions = 0;
        return say_line("RESET");
    }
    if (is(topic, "cachedump"))
        return say_line("CLIENT_ERROR stats cachedump not allowed");

    if (!topic.len)
        say_general();
    else if (is(topic, "settings"))
        say_settings();
    else if (is(topic, "items"))
        say_items();
    else if (is(topic, "slabs"))
        say_slabs();
    else if (is(topic, "sizes"))
        say_line("STAT sizes_status disabled");
    else
        return say_line("ERROR");
    say_line("END");
}
