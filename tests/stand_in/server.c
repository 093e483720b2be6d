/* A small server for test_unikraft_programs.py. It uses few enough calls to build as a Linux
 * program, and also as a native Unikraft application.
 *
 * It listens for TCP and UDP on port 8000, at the address in BIND or else at any. It answers
 * `GET /COMMAND/ARGUMENT` as `answer` shows. A datagram comes back as it is. */
#include <netinet/in.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>
#ifdef __Unikraft__
#include <uk/random.h>
#define getrandom(buffer, len, flags) (uk_random_fill_buffer(buffer, len) ? -1 : (long)(len))
#else
#include <netdb.h>
#include <sys/random.h>
/* So that the Linux program passes for a Unikraft kernel, where a stand-in boots it. */
__attribute__((used, section(".uk_stand_in"))) static const char mark;
#endif

#define PORT 8000
#define MAX_SOCKETS 40
#define TICK_MS 50

static char buffer[65536], **arguments;
static unsigned char random_at_start[16];
static unsigned requests, ticks;

static void send_all(int fd, const char *data, size_t len)
{
    for (ssize_t sent; len && (sent = write(fd, data, len)) > 0; len -= sent)
        data += sent;
}

#define SAY(fd, ...) send_all(fd, buffer, snprintf(buffer, sizeof buffer, __VA_ARGS__))

/* Copies until `from` ends. */
static void copy(int from, int to)
{
    for (ssize_t len; (len = read(from, buffer, sizeof buffer)) > 0;)
        send_all(to, buffer, len);
}

/* Parses `A.B.C.D`, and `:PORT` if that follows. */
static struct sockaddr_in parse_address(char *text)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(PORT)};
    for (int i = 0; i < 4; i++)
        ((unsigned char *)&address.sin_addr)[i] = strtoul(text + (i > 0), &text, 10);
    if (*text == ':')
        address.sin_port = htons(atoi(text + 1));
    return address;
}

static void say_address(int fd, const struct sockaddr_in *address)
{
    const unsigned char *bytes = (const void *)&address->sin_addr;
    SAY(fd, "%d.%d.%d.%d", bytes[0], bytes[1], bytes[2], bytes[3]);
}

/* Sends "ping" to the address, and passes on whatever comes back. */
static void call(int fd, struct sockaddr_in address)
{
    int backend = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(backend, (void *)&address, sizeof address) == 0) {
        SAY(backend, "ping");
        copy(backend, fd);
    } else {
        SAY(fd, "refused");
    }
    close(backend);
}

static void answer(int fd, const char *command, char *argument)
{
    if (!strcmp(command, "count")) {
        SAY(fd, "%u", requests);
    } else if (!strcmp(command, "ticks")) {
        SAY(fd, "%u", ticks);
    } else if (!strcmp(command, "random")) {
        for (size_t i = 0; i < sizeof random_at_start; i++)
            SAY(fd, "%02x", random_at_start[i]);
    } else if (!strcmp(command, "time")) {
        struct timespec now;
        clock_gettime(CLOCK_REALTIME, &now);
        SAY(fd, "%ld.%09ld", (long)now.tv_sec, now.tv_nsec);
    } else if (!strcmp(command, "peer")) {
        struct sockaddr_in peer;
        getpeername(fd, (void *)&peer, &(socklen_t){sizeof peer});
        say_address(fd, &peer);
    } else if (!strcmp(command, "env")) {
        SAY(fd, "%s", getenv(argument) ? getenv(argument) : "unset");
    } else if (!strcmp(command, "arguments")) {
        for (char **word = arguments + 1; *word; word++)
            SAY(fd, "%s\n", *word);
    } else if (!strcmp(command, "echo")) {
        copy(fd, fd);
    } else if (!strcmp(command, "call")) {
        call(fd, parse_address(argument));
    } else if (!strcmp(command, "log")) {
        printf("logged %s\n", argument);
        fflush(stdout);
    } else if (!strcmp(command, "spin")) {
        for (volatile int forever = 1; forever;) {
        }
    } else if (!strcmp(command, "crash")) {
        __builtin_trap();
#ifndef __Unikraft__
    } else if (!strcmp(command, "exit")) {
        exit(3);
    } else if (!strcmp(command, "resolve")) {
        struct addrinfo *found;
        if (getaddrinfo(argument, NULL, &(struct addrinfo){.ai_family = AF_INET}, &found) == 0)
            say_address(fd, (void *)found->ai_addr);
    } else if (!strcmp(command, "file")) {
        FILE *file = fopen(argument, "r");
        if (file)
            copy(fileno(file), fd);
#endif
    }
}

/* Reads a request up to its empty line, and answers it. */
static void serve(int fd)
{
    char request[1024] = "", *command = request + strlen("GET /");
    for (size_t len = 0; !strstr(request, "\r\n\r\n"); len++)
        if (len + 1 == sizeof request || read(fd, request + len, 1) != 1)
            return;
    command[strcspn(command, " ")] = 0;
    char *argument = command + strcspn(command, "/");
    if (*argument)
        *argument++ = 0;
    requests++;
    SAY(fd, "HTTP/1.0 200 OK\r\n\r\n");
    answer(fd, command, argument);
}

static struct pollfd bound(int type)
{
    struct sockaddr_in address = parse_address(getenv("BIND") ? getenv("BIND") : "0.0.0.0");
    int fd = socket(AF_INET, type, 0);
    if (bind(fd, (void *)&address, sizeof address) != 0)
        exit(1);
    return (struct pollfd){.fd = fd, .events = POLLIN};
}

int main(int count, char **words)
{
    arguments = words;
    if (getrandom(random_at_start, sizeof random_at_start, 0) < 0)
        return 1;
    if (count > 1 && !strcmp(words[1], "give-up")) {
        printf("no database\n");
        return 3;
    }
    struct pollfd sockets[MAX_SOCKETS] = {bound(SOCK_STREAM), bound(SOCK_DGRAM)};
    listen(sockets[0].fd, MAX_SOCKETS);
    for (int used = 2;;) {
        ticks += poll(sockets, used, TICK_MS) == 0;
        if (sockets[1].revents) {
            struct sockaddr_in from;
            socklen_t size = sizeof from;
            ssize_t len = recvfrom(sockets[1].fd, buffer, sizeof buffer, 0, (void *)&from, &size);
            sendto(sockets[1].fd, buffer, len, 0, (void *)&from, size);
        }
        for (int i = used - 1; i >= 2; i--)
            if (sockets[i].revents) {
                serve(sockets[i].fd);
                close(sockets[i].fd);
                sockets[i] = sockets[--used];
            }
        if (sockets[0].revents && used < MAX_SOCKETS)
            sockets[used++] = (struct pollfd){accept(sockets[0].fd, NULL, NULL), POLLIN, 0};
    }
}
