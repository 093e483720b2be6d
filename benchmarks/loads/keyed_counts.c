/* The load for bench_keys.py: increments counters over HTTP, and checks the count in each reply.
 *
 *     keyed_counts SOURCE ADDRESS PORT COUNTS CLIENTS FIRST KEYS each|random AMOUNT GAP_US
 *
 * Each client keeps a connection, from its own address after SOURCE, and has one request in flight.
 * The keys are the KEYS numbers from FIRST on. `each` asks once for each of AMOUNT keys, which are
 * picked at random. `random` asks for random keys for AMOUNT seconds. Requests start at least
 * GAP_US apart.
 *
 * The file COUNTS holds each key's count between runs. A key never has two requests in flight, so
 * its next count is known, and any other reply ends the run with an error. The report is JSON, with
 * the fields of load/src/statistics.rs. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define MAX_CLIENTS 1000
#define MAX_KEYS 2000000
#define TIMEOUT_S 60
#define BUCKETS (64 << 7) /* 128 for each power of two, so a time is kept to within 1% */

struct client {
    int fd;
    unsigned key;
    double sent_at;
    size_t len;
    char reply[1024];
};

static struct client clients[MAX_CLIENTS], *waiting[MAX_CLIENTS];
static unsigned *counts;
/* The keys that may be asked for next, in no order. */
static unsigned free_keys[MAX_KEYS], free_count;
static unsigned long histogram[BUCKETS];

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void record(double seconds)
{
    unsigned long ns = (unsigned long)(seconds * 1e9);
    unsigned shift = 0;
    while (ns >> shift >= 256)
        shift++;
    histogram[(shift << 7) + (ns >> shift)]++;
}

static void report(double seconds, double idle_seconds)
{
    printf("{\"seconds\": %f, \"idle_seconds\": %f, ", seconds, idle_seconds);
    printf("\"lost\": 0, \"problem\": null, \"lag_p99_ns\": 0, \"histogram\": [");
    const char *separator = "";
    for (unsigned long bucket = 0; bucket < BUCKETS; bucket++) {
        if (!histogram[bucket])
            continue;
        unsigned long shift = bucket < 256 ? 0 : (bucket >> 7) - 1;
        printf("%s[%lu, %lu]", separator, (bucket - (shift << 7)) << shift, histogram[bucket]);
        separator = ", ";
    }
    puts("]}");
}

static void map_counts(const char *path)
{
    size_t size = MAX_KEYS * sizeof *counts;
    int fd = open(path, O_RDWR | O_CREAT, 0600);
    if (fd < 0 || ftruncate(fd, (off_t)size))
        err(1, "cannot open %s", path);
    counts = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd, 0);
    if (counts == MAP_FAILED)
        err(1, "cannot map %s", path);
}

static void connect_client(struct client *client, int epoll, const struct sockaddr_in *source,
                           const struct sockaddr_in *server)
{
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = client};
    client->fd = socket(AF_INET, SOCK_STREAM, 0);
    if (client->fd < 0 || bind(client->fd, (const struct sockaddr *)source, sizeof *source) ||
        connect(client->fd, (const struct sockaddr *)server, sizeof *server) ||
        epoll_ctl(epoll, EPOLL_CTL_ADD, client->fd, &event))
        err(1, "cannot connect");
}

static void send_request(struct client *client)
{
    unsigned index = (unsigned)(random() % free_count);
    client->key = free_keys[index];
    free_keys[index] = free_keys[--free_count];

    char request[128];
    int len = snprintf(request, sizeof request,
                       "POST /count/%07u HTTP/1.1\r\nHost: bench\r\nContent-Length: 0\r\n\r\n",
                       client->key);
    client->len = 0;
    client->sent_at = now();
    if (write(client->fd, request, (size_t)len) != len)
        err(1, "cannot send a request");
}

/* Reads more of a reply. Returns whether the reply is whole, and so has been checked. */
static bool receive_reply(struct client *client)
{
    char *reply = client->reply;
    ssize_t more = read(client->fd, reply + client->len, sizeof client->reply - 1 - client->len);
    if (more <= 0)
        errx(1, "key %u: the connection ended before a whole reply", client->key);
    client->len += (size_t)more;
    reply[client->len] = 0;

    const char *body = strstr(reply, "\r\n\r\n");
    if (!body)
        return false;
    body += 4;
    const char *length = strcasestr(reply, "\r\nContent-Length:");
    if (length && strlen(body) < strtoul(strchr(length, ':') + 1, NULL, 10))
        return false;

    char expected[16];
    snprintf(expected, sizeof expected, "%u\n", ++counts[client->key]);
    if (strncmp(reply, "HTTP/1.1 200 ", 13) || strcmp(body, expected))
        errx(1, "key %u: expected the count %sbut got:\n%s", client->key, expected, reply);
    return true;
}

int main(int argc, char **argv)
{
    struct sockaddr_in source = {.sin_family = AF_INET}, server = {.sin_family = AF_INET};
    if (argc != 11 || !inet_pton(AF_INET, argv[1], &source.sin_addr) ||
        !inet_pton(AF_INET, argv[2], &server.sin_addr))
        errx(2, "usage: keyed_counts SOURCE ADDRESS PORT COUNTS CLIENTS FIRST KEYS each|random "
                "AMOUNT GAP_US");
    server.sin_port = htons((uint16_t)atoi(argv[3]));
    int client_count = atoi(argv[5]), first = atoi(argv[6]), keys = atoi(argv[7]);
    bool is_each = !strcmp(argv[8], "each");
    double amount = atof(argv[9]), gap = atof(argv[10]) / 1e6;
    if (client_count < 1 || client_count > MAX_CLIENTS || first < 0 || keys > MAX_KEYS - first ||
        keys < (is_each ? amount : client_count))
        errx(2, "the number of clients or keys is out of range");

    map_counts(argv[4]);
    srandom((unsigned)getpid());
    for (int key = first; key < first + keys; key++)
        free_keys[free_count++] = (unsigned)key;
    int epoll = epoll_create1(0), waiting_count = 0;
    while (waiting_count < client_count) {
        source.sin_addr.s_addr = htonl(ntohl(source.sin_addr.s_addr) + 1);
        connect_client(&clients[waiting_count], epoll, &source, &server);
        waiting[waiting_count] = &clients[waiting_count];
        waiting_count++;
    }

    double start = now(), next_send = start, last_reply = start, idle_seconds = 0;
    for (unsigned long sent = 0;;) {
        double time = now();
        bool has_more = is_each ? sent < amount : time < start + amount;
        if (!has_more && waiting_count == client_count)
            break;
        if (time > last_reply + TIMEOUT_S)
            errx(1, "no reply for %d s", TIMEOUT_S);
        if (has_more && waiting_count && time >= next_send) {
            send_request(waiting[--waiting_count]);
            next_send = time + gap;
            sent++;
            continue;
        }

        /* Polling keeps this core's own wake-up out of the times. */
        struct epoll_event events[8];
        int ready = epoll_wait(epoll, events, 8, 0);
        if (ready <= 0)
            idle_seconds += now() - time;
        for (int i = 0; i < ready; i++) {
            struct client *client = events[i].data.ptr;
            if (!receive_reply(client))
                continue;
            last_reply = now();
            record(last_reply - client->sent_at);
            waiting[waiting_count++] = client;
            if (!is_each)
                free_keys[free_count++] = client->key;
        }
    }
    report(last_reply - start, idle_seconds);
}
