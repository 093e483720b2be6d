/* The changes to items that the classic and the meta commands have in common. */
#ifndef UPDATE_H
#define UPDATE_H

#include "words.h"

enum store_mode {
    SET,
    ADD,
    REPLACE,
    APPEND,
    PREPEND,
    CAS
};

/* When a new value is stored, and what becomes of the old one. */
struct condition {
    uint64_t cas; /* what the old item must have. For APPEND and PREPEND, 0 means any. */
    enum store_mode store_mode;
    bool takes_older_cas; /* CAS: a lower value stores the item too, as stale */
    bool creates;         /* APPEND and PREPEND: with no old item, the value is stored as it is */
};

enum outcome {
    DONE,
    NOT_STORED,
    EXISTS,
    NOT_FOUND,
    NOT_NUMERIC,
    NO_MEMORY
};

/* The caller still holds `item` afterwards, whatever the outcome. */
enum outcome update_store(struct item *item, const struct condition *condition);

/* Adds to a counter, which wraps; or subtracts, which stops at 0. A `cas` of 0 means any. */
enum outcome update_count(struct word key, bool is_increment, uint64_t delta, uint64_t cas);

/* Stores a value that the stage made itself, with no flags or expiry. NULL if it does not fit. */
struct item *update_create(struct word key, struct word value);

/* Removes the item, if there is one. */
void update_remove(struct word key);

#endif
