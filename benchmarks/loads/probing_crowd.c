/* The load for bench_reload.py: holds many HTTP connections open, and probes the server.
 *
 *     probing_crowd SOURCE ADDRESS PORT COUNT
 *
 * It opens COUNT connections, gets one reply on each, and prints a line. A line of input then
 * starts two probes, which run until the input ends. Each makes one request at a time, a
 * millisecond apart. One probe takes the open connections in turn, and the other makes a new
 * connection for each request. Every connection comes from its own address, after SOURCE.
 *
 * A probe's pause is the time between two of its replies. A connection that the server has closed
 * while it was idle counts as ended and is made again, as a browser would, so no request fails for
 * that. At the end each connection gets one more request. The report is JSON. */
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#define MAX_CONNECTIONS 15000
#define TIMEOUT_S 120

struct probe {
    bool (*ask)(void);
    pthread_t thread;
    unsigned answered, failed;
    double longest_pause_us;
};

static struct sockaddr_in server = {.sin_family = AF_INET};
static atomic_uint next_source;
static atomic_bool is_done;
static int connections[MAX_CONNECTIONS]; /* -1 for one that has ended */
static unsigned connection_count, ended_count;

static double now_us(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

/* Returns the socket, or -1 if the server does not accept. */
static int connect_anew(void)
{
    struct sockaddr_in source = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(++next_source)};
    struct timeval timeout = {.tv_sec = TIMEOUT_S};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout) ||
        bind(fd, (struct sockaddr *)&source, sizeof source))
        err(1, "cannot make a socket");
    if (!connect(fd, (struct sockaddr *)&server, sizeof server))
        return fd;
    close(fd);
    return -1;
}

static bool fetch_page(int fd)
{
    static const char request[] = "GET /index.html HTTP/1.1\r\nHost: localhost\r\n\r\n";
    char reply[8192];
    if (send(fd, request, strlen(request), MSG_NOSIGNAL) < 0)
        return false;
    size_t len = 0;
    do {
        ssize_t more = read(fd, reply + len, sizeof reply - 1 - len);
        if (more <= 0)
            return false;
        len += (size_t)more;
        reply[len] = 0;
    } while (!strstr(reply, "</html>\n"));
    return !strncmp(reply, "HTTP/1.1 200 ", 13);
}

static bool ask_on_a_new_connection(void)
{
    int fd = connect_anew();
    if (fd < 0)
        return false;
    bool is_answered = fetch_page(fd);
    close(fd);
    return is_answered;
}

static void forget(int *connection)
{
    close(*connection);
    *connection = -1;
    ended_count++;
}

static bool ask_on_the_next_connection(void)
{
    static unsigned turn;
    int *connection = &connections[turn++ % connection_count];
    if (*connection >= 0) {
        bool is_open = recv(*connection, &(char){0}, 1, MSG_DONTWAIT) < 0 && errno == EAGAIN;
        if (!is_open)
            forget(connection);
    }
    if (*connection < 0 && (*connection = connect_anew()) < 0)
        return false;
    if (fetch_page(*connection))
        return true;
    forget(connection);
    return false;
}

static void *run(void *argument)
{
    struct probe *probe = argument;
    double last_reply_us = now_us();
    /* The last request starts after the end, so that no pause is left unfinished. */
    for (bool is_last = false; !is_last; usleep(1000)) {
        is_last = is_done;
        bool is_answered = probe->ask();
        probe->answered += is_answered;
        probe->failed += !is_answered;
        double time_us = now_us();
        if (time_us - last_reply_us > probe->longest_pause_us)
            probe->longest_pause_us = time_us - last_reply_us;
        if (is_answered)
            last_reply_us = time_us;
    }
    return NULL;
}

int main(int argc, char **argv)
{
    struct in_addr source;
    struct rlimit files;
    if (argc != 5 || !inet_pton(AF_INET, argv[1], &source) ||
        !inet_pton(AF_INET, argv[2], &server.sin_addr))
        errx(2, "usage: probing_crowd SOURCE ADDRESS PORT COUNT");
    next_source = ntohl(source.s_addr);
    server.sin_port = htons((uint16_t)atoi(argv[3]));
    connection_count = (unsigned)atoi(argv[4]);
    if (connection_count < 1 || connection_count > MAX_CONNECTIONS)
        errx(2, "the number of connections is out of range");
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    if (setrlimit(RLIMIT_NOFILE, &files))
        err(1, "cannot raise the limit on files");

    for (unsigned n = 0; n < connection_count; n++)
        if ((connections[n] = connect_anew()) < 0 || !fetch_page(connections[n]))
            errx(1, "connection %u got no reply", n);
    puts("connected");
    fflush(stdout);

    if (getchar() != '\n')
        errx(1, "the probes were never started");
    struct probe kept = {.ask = ask_on_the_next_connection}, new = {.ask = ask_on_a_new_connection};
    if (pthread_create(&kept.thread, NULL, run, &kept) ||
        pthread_create(&new.thread, NULL, run, &new))
        errx(1, "cannot start the probes");
    while (getchar() != EOF) {
    }
    is_done = true;
    pthread_join(kept.thread, NULL);
    pthread_join(new.thread, NULL);

    unsigned failed = kept.failed + new.failed;
    for (unsigned n = 0; n < connection_count; n++)
        failed += !ask_on_the_next_connection();
    printf("{\"answered\": %u, \"failed\": %u, \"ended\": %u, ", kept.answered + new.answered,
           failed, ended_count);
    printf("\"kept_pause_us\": %.0f, \"new_pause_us\": %.0f}\n", kept.longest_pause_us,
           new.longest_pause_us);
}
