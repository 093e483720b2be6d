/* The `stats` command. There are no slabs here, so all items are said to be of class 1. */
#include "stats.h"
#include "session.h"

struct counts counts;
uint64_t connections;

static void emit_stat(const char *name, uint64_t value)
{
    emit("STAT ", 5);
    emit(name, strlen(name));
    emit_number(' ', value);
    emit("\r\n", 2);
}

static void emit_general(void)
{
    emit_line("STAT version " VERSION);
    emit_stat("pid", 1);
    emit_stat("uptime", cache_now());
    emit_stat("time", fwp_wall_ns() / 1000000000);
    emit_stat("pointer_size", 8 * sizeof(void *));
    emit_stat("curr_connections", connections);
    emit_stat("total_connections", counts.total_connections);
    emit_stat("cmd_get", counts.get_hits + counts.get_misses);
    emit_stat("cmd_set", counts.cmd_set);
    emit_stat("cmd_flush", counts.cmd_flush);
    emit_stat("cmd_touch", counts.touch_hits + counts.touch_misses);
    emit_stat("get_hits", counts.get_hits);
    emit_stat("get_misses", counts.get_misses);
    emit_stat("delete_misses", counts.delete_misses);
    emit_stat("delete_hits", counts.delete_hits);
    emit_stat("incr_misses", counts.incr_misses);
    emit_stat("incr_hits", counts.incr_hits);
    emit_stat("decr_misses", counts.decr_misses);
    emit_stat("decr_hits", counts.decr_hits);
    emit_stat("cas_misses", counts.cas_misses);
    emit_stat("cas_hits", counts.cas_hits);
    emit_stat("cas_badval", counts.cas_badval);
    emit_stat("touch_hits", counts.touch_hits);
    emit_stat("touch_misses", counts.touch_misses);
    emit_stat("limit_maxbytes", cache_totals.limit);
    emit_stat("accepting_conns", 1);
    emit_stat("threads", 1);
    emit_stat("bytes", cache_totals.bytes);
    emit_stat("curr_items", cache_totals.items);
    emit_stat("total_items", cache_totals.stored);
    emit_stat("evictions", cache_totals.evictions);
}

static void emit_settings(void)
{
    emit_stat("maxbytes", cache_totals.limit);
    emit_stat("item_size_max", MAX_VALUE);
    emit_stat("num_threads", 1);
    emit_stat("verbosity", 0);
    emit_line("STAT evictions on");
    emit_line("STAT cas_enabled yes");
    emit_line("STAT flush_enabled yes");
    emit_line("STAT dump_enabled no");
    emit_line("STAT detail_enabled no");
    emit_line("STAT binding_protocol ascii");
    emit_line("STAT auth_enabled_sasl no");
    emit_line("STAT auth_enabled_ascii no");
    emit_line("STAT shutdown_command no");
    emit_line("STAT lru_crawler no");
}

static void emit_items(void)
{
    if (cache_totals.items) {
        emit_stat("items:1:number", cache_totals.items);
        emit_stat("items:1:mem_requested", cache_totals.bytes);
        emit_stat("items:1:evicted", cache_totals.evictions);
    }
}

static void emit_slabs(void)
{
    if (cache_totals.items)
        emit_stat("1:used_chunks", cache_totals.items);
    emit_stat("active_slabs", cache_totals.items > 0);
    emit_stat("total_malloced", cache_totals.bytes);
}

void stats_run(struct word topic)
{
    if (word_equals(topic, "reset")) {
        counts = (struct counts){0};
        cache_totals.stored = cache_totals.evictions = 0;
        return emit_line("RESET");
    }
    if (word_equals(topic, "cachedump"))
        return emit_line("CLIENT_ERROR stats cachedump not allowed");

    if (!topic.len)
        emit_general();
    else if (word_equals(topic, "settings"))
        emit_settings();
    else if (word_equals(topic, "items"))
        emit_items();
    else if (word_equals(topic, "slabs"))
        emit_slabs();
    else if (word_equals(topic, "sizes"))
        emit_line("STAT sizes_status disabled");
    else
        return emit_line("ERROR");
    emit_line("END");
}
