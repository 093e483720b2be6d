/* The meta commands: mg, ms, md, ma, me and mn. docs/memcached.md lists their flags. */
#include "meta_flags.h"
#include "session.h"
#include "stats.h"
#include <stdlib.h>

static const struct word EMPTY = {"", 0};

/* ---- Answers ---- */

/* Emits the key as the client wrote it, so that a binary key stays in base64. */
static void emit_key(const struct meta *meta)
{
    if (has_flag(meta, 'b'))
        emit(meta->encoded_key, meta->encoded_key_len);
    else
        emit(meta->key, meta->key_len);
}

static void emit_flag(char letter, uint64_t number)
{
    emit(" ", 1);
    emit_number(letter, number);
}

/* Emits the flag if it is one that every answer returns, even a miss: the opaque token or the
 * key. */
static void emit_echoed_flag(const struct meta *meta, char letter)
{
    if (letter == 'O') {
        emit(" O", 2);
        emit(meta->opaque, meta->opaque_len);
    } else if (letter == 'k') {
        emit(" k", 2);
        emit_key(meta);
        if (has_flag(meta, 'b'))
            emit(" b", 2);
    }
}

/* Emits `before`, and then the seconds that the item has left, or -1 if it never expires. */
static void emit_ttl(char before, const struct item *item)
{
    if (item->expires)
        emit_number(before, item->expires - cache_now());
    else
        emit((char[]){before, '-', '1'}, 3);
}

/* Emits an answer that describes no item: its two-letter code, and the echoed flags. */
static void emit_status(const struct meta *meta, const char *code)
{
    emit(code, 2);
    for (const char *letter = meta->flags.letters; *letter; letter++)
        emit_echoed_flag(meta, *letter);
    emit("\r\n", 2);
}

static void emit_hit(const struct item *item, bool with_value)
{
    emit(with_value ? "VA" : "HD", 2);
    if (with_value)
        emit_number(' ', item->len);
}

static const char *code_of(enum outcome outcome)
{
    static const char *const codes[] = {
        [DONE] = "HD", [NOT_STORED] = "NS", [EXISTS] = "EX", [NOT_FOUND] = "NF"};
    return codes[outcome];
}

/* ---- What the commands share ---- */

static void apply_new_cas(const struct meta *meta, struct item *item)
{
    if (has_flag(meta, 'E'))
        item->cas = meta->flags.new_cas;
}

/* Flags act in the client's order: `t T30` returns the old time to live, and `T30 t` the new. */
static void apply_expiry(const struct meta *meta, char letter, struct item *item, bool is_new)
{
    if (letter == 'T')
        item->expires = meta->flags.expires;
    else if (letter == 'N' && is_new)
        item->expires = meta->flags.expires_if_created;
}

static void emit_cas_or_ttl_flag(char letter, const struct item *item)
{
    if (letter == 'c') {
        emit_flag('c', item->cas);
    } else if (letter == 't') {
        emit(" ", 1);
        emit_ttl('t', item);
    }
}

/* ---- mg ---- */

/* Tells exactly one client (W, for "won") to recompute a missing, expiring or stale value. The
 * others learn that a client has won (Z), and all learn whether the value is stale (X). */
static void emit_recache_flags(struct item *item, bool needs_recache)
{
    bool is_won = item->marks & WON, is_stale = item->marks & STALE;
    if (is_won)
        emit(" Z", 2);
    if (is_stale)
        emit(" X", 2);
    if (!is_won && (needs_recache || is_stale)) {
        emit(" W", 2);
        item->marks |= WON;
    }
}

static void get(struct session *session, const struct meta *meta)
{
    struct item *item = has_flag(meta, 'u') ? cache_peek(meta->key, meta->key_len)
                                            : cache_find(meta->key, meta->key_len);
    bool is_new = !item && has_flag(meta, 'N');
    if (is_new && (item = update_create(meta_key(meta), EMPTY)))
        apply_new_cas(meta, item);
    count_fetch(item && has_flag(meta, 'T'), item);
    if (!item) {
        if (!has_flag(meta, 'q'))
            emit_status(meta, "EN");
        return;
    }

    bool client_has_it = has_flag(meta, 'C') && meta->flags.compare_cas == item->cas;
    bool with_value = has_flag(meta, 'v') && !client_has_it;
    bool needs_recache = is_new;
    emit_hit(item, with_value);
    for (const char *letter = meta->flags.letters; *letter; letter++) {
        switch (*letter) {
        case 'R':
            needs_recache |= item->expires && item->expires < meta->flags.recache_before;
            break;
        case 'f':
            emit_flag('f', item->flags);
            break;
        case 'h':
            emit_flag('h', (item->marks & FETCHED) != 0);
            break;
        case 'l':
            emit_flag('l', cache_now() - item->accessed);
            break;
        case 's':
            emit_flag('s', item->len);
            break;
        default:
            apply_expiry(meta, *letter, item, is_new);
            emit_cas_or_ttl_flag(*letter, item);
            emit_echoed_flag(meta, *letter);
        }
    }
    emit_recache_flags(item, needs_recache);
    emit("\r\n", 2);

    if (!has_flag(meta, 'u'))
        cache_mark_fetched(item);
    if (with_value) {
        send_value(session, item);
        session->keys = EMPTY;
        session->with_end = false;
        session->retrieving = true;
    }
}

/* ---- ms ---- */

static bool read_condition(const struct meta *meta, struct condition *condition)
{
    static const char modes[] = {
        [SET] = 'S', [ADD] = 'E', [REPLACE] = 'R', [APPEND] = 'A', [PREPEND] = 'P'};
    const char *mode = memchr(modes, has_flag(meta, 'M') ? meta->flags.mode : 'S', sizeof modes);
    if (!mode)
        return false;
    enum store_mode store_mode = (enum store_mode)(mode - modes);
    bool extends = store_mode == APPEND || store_mode == PREPEND;
    *condition = (struct condition){
        .cas = meta->flags.compare_cas,
        .store_mode =
            has_flag(meta, 'C') && (store_mode == SET || store_mode == REPLACE) ? CAS : store_mode,
        .takes_older_cas = has_flag(meta, 'I'),
        .creates = extends && has_flag(meta, 'N'),
    };
    return true;
}

/* Makes the item that the value goes into. Returns the line of an error, or NULL. */
static const char *prepare_set(struct session *session, struct word key, uint64_t len,
                               struct word flags)
{
    struct meta meta;
    const char *error = key.len > MAX_KEY ? BAD_FORMAT : meta_parse(&meta, key, flags);
    if (error)
        return error;
    if (!read_condition(&meta, &session->condition))
        return "CLIENT_ERROR invalid mode for ms M token";
    struct item *item = len <= MAX_VALUE ? cache_make(meta.key, meta.key_len, len) : NULL;
    if (!item || !(session->meta = malloc(sizeof meta))) {
        cache_release(item);
        update_remove(meta_key(&meta)); /* the old value must not outlive a store that failed */
        return allocation_error(len);
    }
    *session->meta = meta;
    item->flags = (uint32_t)meta.flags.client_flags;
    item->expires = session->condition.creates ? meta.flags.expires_if_created : meta.flags.expires;
    session->filling = item;
    return NULL;
}

static void start_set(struct session *session, struct word arguments)
{
    struct word key = next_word(&arguments);
    uint64_t len;
    if (!read_number(next_word(&arguments), INT32_MAX, &len))
        return refuse_and_quit(session, key.len ? BAD_FORMAT : "ERROR");
    session->to_fill = len + 2;
    const char *error = prepare_set(session, key, len, arguments);
    if (error) {
        emit_line(error);
        /* A key with a space in it moves the true length to where the flags should be. */
        session->has_quit = may_hold_a_length(arguments);
    }
}

void meta_finish_set(struct session *session)
{
    struct meta *meta = session->meta;
    struct item *item = session->filling;
    uint64_t cas = 0;
    enum outcome outcome = update_store(item, &session->condition);
    if (outcome == DONE) {
        /* An append stores another item than the one that was filled. An item that has expired
         * already is not found. */
        struct item *stored = cache_peek(meta->key, meta->key_len);
        item = stored ? stored : item;
        apply_new_cas(meta, item);
        cas = item->cas;
    }
    if (outcome != DONE || !has_flag(meta, 'q')) {
        emit(code_of(outcome), 2);
        for (const char *letter = meta->flags.letters; *letter; letter++) {
            if (*letter == 'c')
                emit_flag('c', cas);
            else if (*letter == 's')
                emit_flag('s', item->len);
            else
                emit_echoed_flag(meta, *letter);
        }
        emit("\r\n", 2);
    }
    free(meta);
    session->meta = NULL;
}

/* ---- md ---- */

/* Puts an item with no value in the place of `old`. NULL if it does not fit. */
static struct item *empty_out(const struct meta *meta, struct item *old)
{
    uint64_t cas = old->cas;
    struct item *item = update_create(meta_key(meta), EMPTY);
    if (item) {
        item->flags = (uint32_t)meta->flags.client_flags;
        item->expires = meta->flags.expires;
        item->cas = cas;
        apply_new_cas(meta, item);
    }
    return item;
}

static void invalidate(const struct meta *meta, struct item *item)
{
    if (has_flag(meta, 'T'))
        item->expires = meta->flags.expires;
    item->marks = (uint8_t)((item->marks | STALE) & ~WON);
    item->cas = cache_next_cas();
    apply_new_cas(meta, item);
}

static void delete_or_invalidate(const struct meta *meta)
{
    struct item *item = cache_peek(meta->key, meta->key_len);
    if (!item || (has_flag(meta, 'C') && meta->flags.compare_cas != item->cas)) {
        counts.delete_misses++;
        return emit_status(meta, item ? "EX" : "NF");
    }
    if (has_flag(meta, 'x') && !(item = empty_out(meta, item)))
        return emit_line(OUT_OF_MEMORY);
    if (has_flag(meta, 'I')) {
        invalidate(meta, item);
    } else {
        counts.delete_hits++;
        if (!has_flag(meta, 'x'))
            cache_remove(item);
    }
    if (!has_flag(meta, 'q'))
        emit_status(meta, "HD");
}

/* ---- ma ---- */

static enum outcome create_counter(const struct meta *meta)
{
    char text[MAX_DIGITS], *end = text + sizeof text;
    char *start = write_number(end, meta->flags.initial);
    bool fits = update_create(meta_key(meta), (struct word){start, (size_t)(end - start)});
    return fits ? DONE : NO_MEMORY;
}

static void arithmetic(const struct meta *meta)
{
    char mode = has_flag(meta, 'M') ? meta->flags.mode : 'I';
    bool is_increment = mode == 'I' || mode == '+';
    if (!is_increment && mode != 'D' && mode != '-')
        return emit_line("CLIENT_ERROR invalid mode for ma M token");
    uint64_t delta = has_flag(meta, 'D') ? meta->flags.delta : 1;
    enum outcome outcome =
        update_count(meta_key(meta), is_increment, delta, meta->flags.compare_cas);
    bool is_new = outcome == NOT_FOUND && has_flag(meta, 'N');
    if (is_new)
        outcome = create_counter(meta);
    if (outcome == NOT_NUMERIC || outcome == NO_MEMORY)
        return emit_line(outcome == NOT_NUMERIC ? NOT_A_NUMBER : OUT_OF_MEMORY);
    if (outcome == NOT_FOUND)
        count_counter_miss(is_increment);
    if (outcome != DONE)
        return emit_status(meta, code_of(outcome));

    struct item *item = cache_peek(meta->key, meta->key_len);
    bool is_answered = !has_flag(meta, 'q');
    apply_new_cas(meta, item);
    if (is_answered)
        emit_hit(item, has_flag(meta, 'v'));
    for (const char *letter = meta->flags.letters; *letter; letter++) {
        apply_expiry(meta, *letter, item, is_new);
        if (is_answered) {
            emit_cas_or_ttl_flag(*letter, item);
            emit_echoed_flag(meta, *letter);
        }
    }
    if (is_answered)
        emit("\r\n", 2);
    if (is_answered && has_flag(meta, 'v'))
        emit(item_value(item), item->len + 2);
}

/* ---- me ---- */

static void emit_field(const char *name, uint64_t number)
{
    emit(name, strlen(name));
    emit_number('=', number);
}

static void describe(struct word arguments)
{
    struct meta meta;
    struct word key = next_word(&arguments), flag = next_word(&arguments);
    if (!key.len || key.len > MAX_KEY ||
        meta_parse(&meta, key, word_equals(flag, "b") ? flag : EMPTY))
        return emit_line(BAD_FORMAT);
    struct item *item = cache_peek(meta.key, meta.key_len);
    if (!item)
        return emit_line("EN");
    emit("ME ", 3);
    emit_key(&meta);
    emit(" exp", 4);
    emit_ttl('=', item);
    emit_field(" la", cache_now() - item->accessed);
    emit_field(" cas", item->cas);
    const char *fetched = item->marks & FETCHED ? " fetch=yes" : " fetch=no";
    emit(fetched, strlen(fetched));
    emit_field(" cls", 1);
    emit_field(" size", sizeof *item + item->key_len + item->len + 2);
    emit("\r\n", 2);
}

/* ---- Dispatch ---- */

/* mg, md and ma, which take a key and then flags. */
static void run_keyed(struct session *session, struct word name, struct word arguments)
{
    struct meta meta;
    struct word key = next_word(&arguments);
    if (!key.len || key.len > MAX_KEY)
        return emit_line(key.len ? BAD_FORMAT : "ERROR");
    const char *error = meta_parse(&meta, key, arguments);
    /* memcached has one error for nearly every bad flag of md and ma. */
    if (error && error != META_LONG_OPAQUE && !word_equals(name, "mg"))
        error = "CLIENT_ERROR invalid or duplicate flag";
    if (error)
        emit_line(error);
    else if (word_equals(name, "mg"))
        get(session, &meta);
    else if (word_equals(name, "md"))
        delete_or_invalidate(&meta);
    else
        arithmetic(&meta);
}

bool meta_run(struct session *session, struct word name, struct word arguments)
{
    if (word_equals(name, "mg") || word_equals(name, "md") || word_equals(name, "ma"))
        run_keyed(session, name, arguments);
    else if (word_equals(name, "ms"))
        start_set(session, arguments);
    else if (word_equals(name, "me"))
        describe(arguments);
    else if (word_equals(name, "mn"))
        emit_line("MN");
    else
        return false;
    return true;
}
