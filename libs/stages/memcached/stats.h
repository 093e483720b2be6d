/* The counters that the `stats` command shows. */
#ifndef STATS_H
#define STATS_H

#include "words.h"

/* What `stats reset` clears, under memcached's names. */
extern struct counts {
    uint64_t get_hits, get_misses, cmd_set, cmd_flush, total_connections;
    uint64_t touch_hits, touch_misses, delete_hits, delete_misses;
    uint64_t incr_hits, incr_misses, decr_hits, decr_misses;
    uint64_t cas_hits, cas_misses, cas_badval;
} counts;

extern uint64_t connections; /* open now */

static inline void count_fetch(bool is_touch, bool is_hit)
{
    if (is_touch && is_hit)
        counts.touch_hits++;
    else if (is_touch)
        counts.touch_misses++;
    else if (is_hit)
        counts.get_hits++;
    else
        counts.get_misses++;
}

static inline void count_counter_miss(bool is_increment)
{
    if (is_increment)
        counts.incr_misses++;
    else
        counts.decr_misses++;
}

/* Answers `stats`, whose argument may be empty. */
void stats_run(struct word topic);

#endif
