/* Calls the C library's time functions, and what stands in for an operating system. */
#define _GNU_SOURCE
#include "command.h"
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <locale.h>
#include <netdb.h>
#include <pthread.h>
#include <regex.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <threads.h>
#include <time.h>
#include <unistd.h>
#include <wchar.h>

/* Ends the function with the text of the first check that does not hold. */
#define CHECK(condition)                                                                           \
    if (!(condition))                                                                              \
    return #condition
#define FAILS(call, error) CHECK((errno = 0, (long)(call) == -1 && errno == (error)))
#define IS_NULL(call, error) CHECK((errno = 0, !(call) && errno == (error)))

static int calls;

static void count_call(void)
{
    calls++;
}

static void count_signal(int number)
{
    calls += number;
}

static const char *check_system(void)
{
    struct stat status;
    struct addrinfo *found;
    char bytes[16] = {0}, zeros[16] = {0};
    IS_NULL(fopen("/etc/passwd", "r"), ENOENT);
    IS_NULL(opendir("/"), ENOENT);
    FAILS(stat("/", &status), ENOENT);
    FAILS(access("/", F_OK), ENOENT);
    FAILS(remove("a"), ENOENT);
    FAILS(write(9, "a", 1), EBADF);
    FAILS(close(9), EBADF);
    FAILS(socket(AF_INET, SOCK_STREAM, 0), EAFNOSUPPORT);
    FAILS(system("true"), ENOSYS);
    FAILS(mmap(NULL, 1, PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), EACCES);
    CHECK(getaddrinfo("localhost", NULL, NULL, &found) == EAI_FAIL);
    CHECK(!dlopen("libm.so", RTLD_NOW) && dlerror() && !dlerror());
    CHECK(getchar() == EOF && !isatty(1));
    CHECK(sysconf(_SC_PAGESIZE) == 4096 && sysconf(_SC_NPROCESSORS_ONLN) == 1);
    CHECK(!getenv("PATH") && !strcmp(getenv("FROM_INIT"), "yes"));
    CHECK(read(open("/dev/urandom", O_RDONLY), bytes, 16) == 16 && memcmp(bytes, zeros, 16));
    CHECK(signal(SIGINT, count_signal) == SIG_DFL && !raise(SIGINT) && calls == SIGINT);
    for (int i = 0; i < 10; i++) { /* together more than the heap */
        char *pages = mmap(NULL, 20000, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        CHECK(pages != MAP_FAILED && (uintptr_t)pages % 4096 == 0 && !pages[19999]++);
        CHECK(!munmap(pages, 20000));
    }
    return "ok";
}

static const char *check_threads(void)
{
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;
    static pthread_cond_t condition = PTHREAD_COND_INITIALIZER;
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_key_t one, other;
    pthread_t thread;
    mtx_t c11;
    CHECK(!pthread_mutex_lock(&mutex) && !pthread_mutex_trylock(&mutex));
    CHECK(pthread_cond_timedwait(&condition, &mutex, &(struct timespec){0}) == ETIMEDOUT);
    CHECK(!pthread_cond_signal(&condition) && !pthread_mutex_unlock(&mutex));
    CHECK(!pthread_rwlock_wrlock(&lock) && !pthread_rwlock_unlock(&lock));
    CHECK(mtx_init(&c11, mtx_plain) == thrd_success && mtx_lock(&c11) == thrd_success);
    CHECK(!pthread_once(&once, count_call) && !pthread_once(&once, count_call) && calls == 1);
    CHECK(!pthread_key_create(&one, NULL) && !pthread_key_create(&other, NULL));
    CHECK(!pthread_setspecific(one, &calls) && pthread_getspecific(one) == &calls);
    CHECK(!pthread_getspecific(other));
    CHECK(pthread_equal(pthread_self(), pthread_self()));
    CHECK(pthread_create(&thread, NULL, NULL, NULL) == EAGAIN);
    return "ok";
}

static const char *check_text(void)
{
    char *text, word[8];
    size_t len;
    wchar_t wide[8];
    regex_t pattern;
    FILE *stream = open_memstream(&text, &len);
    CHECK(fprintf(stream, "%d ", 12) == 3 && fputc('a', stream) == 'a' && !fclose(stream));
    CHECK((stream = fmemopen(text, len, "r")) && fscanf(stream, "%*d %7s", word) == 1);
    CHECK(!strcmp(word, "a") && !fclose(stream));
    CHECK(!regcomp(&pattern, "^[0-9]+ a$", REG_EXTENDED) && !regexec(&pattern, text, 0, NULL, 0));
    CHECK(setlocale(LC_ALL, "C.UTF-8") && mbstowcs(wide, "é€", 8) == 2 && wide[1] == 0x20ac);
    CHECK(snprintf(word, sizeof word, "%ls", wide) == 5 && !strcmp(word, "é€"));
    return "ok";
}

static const char *check_clocks(void)
{
    struct timespec wall, before, after;
    struct timeval day;
    uint64_t start = fwp_wall_ns();
    CHECK(!clock_gettime(CLOCK_MONOTONIC, &before) && !usleep(2000));
    CHECK(!clock_gettime(CLOCK_MONOTONIC, &after));
    CHECK((after.tv_sec - before.tv_sec) * 1000000000 + after.tv_nsec - before.tv_nsec >= 2000000);
    CHECK(!clock_gettime(CLOCK_REALTIME, &wall) && !gettimeofday(&day, NULL));
    uint64_t wall_ns = (uint64_t)(wall.tv_sec * 1000000000 + wall.tv_nsec);
    uint64_t day_us = (uint64_t)(day.tv_sec * 1000000 + day.tv_usec);
    CHECK(start < wall_ns && wall_ns / 1000 <= day_us && day_us <= fwp_wall_ns() / 1000);
    FAILS(clock_gettime(99, &wall), EINVAL);
    return "ok";
}

static void on_init(void)
{
    setenv("FROM_INIT", "yes", true);
}

static void on_message(struct fwp_msg *msg)
{
    char text[256] = {0}, out[256];
    memcpy(text, msg->data, msg->len < 255 ? msg->len : 255);
    char *rest = strchrnul(text, ' ') + 1;
    struct tm date = {.tm_isdst = -1};
    if (is(msg, "system")) {
        say(msg->conn, "%s", check_system());
    } else if (is(msg, "threads")) {
        say(msg->conn, "%s", check_threads());
    } else if (is(msg, "text")) {
        say(msg->conn, "%s", check_text());
    } else if (is(msg, "clocks")) {
        say(msg->conn, "%s", check_clocks());
    } else if (is(msg, "wait")) {
        pthread_cond_wait(&(pthread_cond_t){0}, &(pthread_mutex_t){0});
    } else if (is(msg, "write")) {
        dprintf(2, "to %s", "a descriptor\n");
    } else if (is(msg, "zone")) {
        say(msg->conn, "%d", setenv("TZ", rest, true));
    } else if (is(msg, "gmtime") || is(msg, "localtime")) {
        time_t seconds = strtoll(rest, &rest, 10);
        strftime(out, sizeof out, rest + 1, (is(msg, "gmtime") ? gmtime : localtime)(&seconds));
        say(msg->conn, "%s", out);
    } else if (is(msg, "mktime")) {
        sscanf(rest, "%d %d %d %d %d %d", &date.tm_year, &date.tm_mon, &date.tm_mday, &date.tm_hour,
               &date.tm_min, &date.tm_sec);
        say(msg->conn, "%lld", (long long)mktime(&date));
    }
}

FWP_STAGE(.on_init = on_init, .on_message = on_message);
