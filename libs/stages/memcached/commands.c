/* The classic commands of memcached's text protocol, and the choice among all commands. */
#include "session.h"
#include "stats.h"

#define BAD_EXPIRY "CLIENT_ERROR invalid exptime argument"
#define MAX_ARGUMENTS 7 /* one more than any command takes */

/* The words after a command's name. */
struct arguments {
    struct word words[MAX_ARGUMENTS];
    size_t count;
};

static void split(struct word line, struct arguments *arguments)
{
    size_t count = 0;
    while (count < MAX_ARGUMENTS && line.len && (arguments->words[count] = next_word(&line)).len)
        count++;
    arguments->count = count;
}

static bool ends_in_noreply(const struct arguments *arguments)
{
    return arguments->count && word_equals(arguments->words[arguments->count - 1], "noreply");
}

/* As in memcached, `noreply` hides errors too, since the client will not read them. */
static void answer(struct session *session, const char *text)
{
    if (!session->quiet)
        emit_line(text);
}

/* ---- Retrieval ---- */

static void start_value(struct session *session, struct word key)
{
    struct item *item = cache_find(key.data, key.len);
    count_fetch(session->touching, item);
    if (!item)
        return;
    cache_mark_fetched(item);
    if (session->touching)
        item->expires = session->expires;
    emit("VALUE ", 6);
    emit(key.data, key.len);
    emit_number(' ', item->flags);
    emit_number(' ', item->len);
    if (session->with_cas)
        emit_number(' ', item->cas);
    emit("\r\n", 2);
    send_value(session, item);
}

bool command_retrieve(struct session *session)
{
    for (size_t room; (room = output_room(session));) {
        struct item *item = session->sending;
        struct word key;
        if (item) {
            size_t left = item->len + 2 - session->sent, len = left < room ? left : room;
            emit(item_value(item) + session->sent, len);
            session->sent += len;
            if (len == left) {
                cache_release(item);
                session->sending = NULL;
            }
        } else if (session->keys.len && (key = next_word(&session->keys)).len) {
            start_value(session, key);
        } else {
            if (session->with_end)
                emit("END\r\n", 5);
            session->retrieving = false;
            return true;
        }
    }
    return false;
}

/* Starts `get`, `gets`, `gat` or `gats`. The last two have an exptime before their keys. */
static void start_retrieval(struct session *session, struct word name, struct word keys)
{
    struct word rest = keys, word = next_word(&rest);
    if (!word.len)
        return emit_line("ERROR");
    session->with_cas = name.len == 4;
    session->touching = name.data[1] == 'a';
    if (session->touching && !read_expiry(next_word(&keys), &session->expires))
        return emit_line(BAD_EXPIRY);
    for (; word.len; word = rest.len ? next_word(&rest) : rest)
        if (word.len > MAX_KEY)
            return emit_line(BAD_FORMAT);
    session->keys = keys;
    session->retrieving = session->with_end = true;
}

/* ---- Storage ---- */

static void start_storing(struct session *session, enum store_mode store_mode, struct word line)
{
    struct arguments arguments;
    split(line, &arguments);
    const struct word *words = arguments.words;
    size_t needed = store_mode == CAS ? 5 : 4;
    session->quiet = ends_in_noreply(&arguments);

    /* An empty key, or one with a space, moves the length to another place in the line. */
    size_t without_noreply = session->quiet ? arguments.count - 1 : arguments.count;
    if (without_noreply < needed || arguments.count > needed + 1)
        return refuse_and_quit(session, "ERROR");
    uint64_t len, flags;
    if (!read_number(words[3], INT32_MAX, &len) ||
        (arguments.count > needed && is_digit(*words[needed].data)))
        return refuse_and_quit(session, BAD_FORMAT);
    session->to_fill = len + 2;

    struct word key = words[0];
    uint32_t expires;
    session->condition = (struct condition){.store_mode = store_mode};
    if (key.len > MAX_KEY || !read_number(words[1], UINT32_MAX, &flags) ||
        !read_expiry(words[2], &expires) ||
        (store_mode == CAS && !read_number(words[4], UINT64_MAX, &session->condition.cas)))
        return answer(session, BAD_FORMAT);

    session->filling = len <= MAX_VALUE ? cache_make(key.data, key.len, len) : NULL;
    if (!session->filling) {
        if (store_mode == SET)
            update_remove(key); /* the old value must not outlive a `set` that failed */
        return answer(session, allocation_error(len));
    }
    session->filling->flags = (uint32_t)flags;
    session->filling->expires = expires;
}

void command_finish_storing(struct session *session)
{
    switch (update_store(session->filling, &session->condition)) {
    case DONE:
        return answer(session, "STORED");
    case EXISTS:
        return answer(session, "EXISTS");
    case NOT_FOUND:
        return answer(session, "NOT_FOUND");
    default:
        return answer(session, "NOT_STORED");
    }
}

/* ---- The rest ---- */

static void change_counter(struct session *session, bool is_increment, struct word key,
                           struct word amount)
{
    uint64_t delta;
    if (key.len > MAX_KEY)
        return answer(session, BAD_FORMAT);
    if (!read_number(amount, UINT64_MAX, &delta))
        return answer(session, "CLIENT_ERROR invalid numeric delta argument");
    enum outcome outcome = update_count(key, is_increment, delta, 0);
    if (outcome == NOT_FOUND) {
        count_counter_miss(is_increment);
        answer(session, "NOT_FOUND");
    } else if (outcome != DONE) {
        answer(session, outcome == NOT_NUMERIC ? NOT_A_NUMBER : OUT_OF_MEMORY);
    } else if (!session->quiet) {
        struct item *item = cache_peek(key.data, key.len);
        emit(item_value(item), item->len + 2);
    }
}

static void touch(struct session *session, struct word key, struct word exptime)
{
    uint32_t expires;
    if (key.len > MAX_KEY)
        return answer(session, BAD_FORMAT);
    if (!read_expiry(exptime, &expires))
        return answer(session, BAD_EXPIRY);
    struct item *item = cache_find(key.data, key.len);
    count_fetch(true, item);
    if (item) {
        cache_mark_fetched(item);
        item->expires = expires;
    }
    answer(session, item ? "TOUCHED" : "NOT_FOUND");
}

static void delete(struct session *session, const struct arguments *arguments)
{
    struct word key = arguments->words[0];
    if (arguments->count == 1)
        session->quiet = false; /* a key may be named "noreply" */
    size_t after_key = arguments->count - (session->quiet ? 2 : 1);
    /* Old clients send a delay, which has to be 0. */
    if (after_key > 1 || (after_key == 1 && !word_equals(arguments->words[1], "0")))
        return answer(session, BAD_FORMAT ".  Usage: delete <key> [noreply]");
    if (key.len > MAX_KEY)
        return answer(session, BAD_FORMAT);
    struct item *item = cache_peek(key.data, key.len);
    if (item)
        counts.delete_hits++;
    else
        counts.delete_misses++;
    answer(session, item ? "DELETED" : "NOT_FOUND");
    if (item)
        cache_remove(item);
}

static void flush(struct session *session, const struct arguments *arguments)
{
    uint32_t at = 0;
    counts.cmd_flush++;
    bool has_delay = arguments->count > (session->quiet ? 1 : 0);
    if (has_delay && !read_expiry(arguments->words[0], &at))
        return answer(session, BAD_EXPIRY);
    cache_flush(at ? at : cache_now());
    answer(session, "OK");
}

static void set_verbosity(struct session *session, struct word level)
{
    uint64_t ignored;
    answer(session, read_number(level, UINT32_MAX, &ignored) ? "OK" : BAD_FORMAT);
}

/* Whether the command has an allowed number of arguments. If not, this answers with an error. */
static bool check_argument_count(const struct arguments *arguments, size_t min, size_t max)
{
    bool is_right = arguments->count >= min && arguments->count <= max;
    if (!is_right)
        emit_line("ERROR");
    return is_right;
}

/* memcached's commands for tuning and watching its own insides. None has a value. */
static bool is_administrative(struct word name)
{
    return word_equals(name, "cache_memlimit") || word_equals(name, "slabs") ||
           word_equals(name, "lru") || word_equals(name, "lru_crawler") ||
           word_equals(name, "extstore") || word_equals(name, "watch") ||
           word_equals(name, "shutdown") || word_equals(name, "refresh_certs");
}

/* Whether the line of an unknown command looks as if a value follows: it has a number after a key,
 * with any kind of blank between them, or it starts an HTTP request. */
static bool may_have_a_value(struct word line)
{
    size_t words_before = 0;
    for (size_t at = 0; at < line.len; at++) {
        bool starts_word =
            (uint8_t)line.data[at] > ' ' && (!at || (uint8_t)line.data[at - 1] <= ' ');
        if (!starts_word || words_before++ < 2)
            continue;
        if (is_digit(line.data[at]) || (line.len - at >= 5 && !memcmp(line.data + at, "HTTP/", 5)))
            return true;
    }
    return false;
}

/* Runs a command that has no value and needs no flow control. Returns false for any other
 * `name`. */
static bool run_simple(struct session *session, struct word name, struct word line)
{
    struct arguments arguments = {0};
    split(line, &arguments);
    const struct word *words = arguments.words;
    session->quiet = ends_in_noreply(&arguments);
    if (word_equals(name, "delete")) {
        if (check_argument_count(&arguments, 1, 3))
            delete(session, &arguments);
    } else if (word_equals(name, "incr") || word_equals(name, "decr")) {
        if (check_argument_count(&arguments, 2, 3))
            change_counter(session, *name.data == 'i', words[0], words[1]);
    } else if (word_equals(name, "touch")) {
        if (check_argument_count(&arguments, 2, 3))
            touch(session, words[0], words[1]);
    } else if (word_equals(name, "flush_all")) {
        if (check_argument_count(&arguments, 0, 2))
            flush(session, &arguments);
    } else if (word_equals(name, "verbosity")) {
        if (check_argument_count(&arguments, 1, 2))
            set_verbosity(session, words[0]);
    } else if (word_equals(name, "stats")) {
        stats_run(words[0]);
    } else if (word_equals(name, "version")) {
        emit_line("VERSION " VERSION);
    } else if (word_equals(name, "quit")) {
        session->has_quit = true;
    } else if (is_administrative(name)) {
        answer(session, "ERROR");
    } else {
        return false;
    }
    return true;
}

void command_run(struct session *session, struct word line)
{
    struct word rest = line, name = next_word(&rest);
    if (word_equals(name, "get") || word_equals(name, "gets") || word_equals(name, "gat") ||
        word_equals(name, "gats"))
        return start_retrieval(session, name, rest);
    if (word_equals(name, "set"))
        return start_storing(session, SET, rest);
    if (word_equals(name, "add"))
        return start_storing(session, ADD, rest);
    if (word_equals(name, "replace"))
        return start_storing(session, REPLACE, rest);
    if (word_equals(name, "append"))
        return start_storing(session, APPEND, rest);
    if (word_equals(name, "prepend"))
        return start_storing(session, PREPEND, rest);
    if (word_equals(name, "cas"))
        return start_storing(session, CAS, rest);
    if (meta_run(session, name, rest) || run_simple(session, name, rest))
        return;
    emit_line("ERROR");
    session->has_quit = may_have_a_value(line);
}
