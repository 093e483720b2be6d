/* The main loop of the counters that edgectl is compared with. See counter.h.
 *
 *     PROGRAM CYCLES   serves CYCLES clients with no network, and prints the mean ns for each
 *     PROGRAM 0        serves each datagram to port 7000 as a new client's, busy-polling as edged
 *                      does */
#include "counter.h"
#include <err.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static int fd = -1;                /* stays -1 when there is no network */
static struct sockaddr_in address; /* after bind(), the current client's */

void reply(const char *text, size_t len)
{
    if (fd >= 0)
        sendto(fd, text, len, 0, (struct sockaddr *)&address, sizeof address);
    else if (len != 2 || memcmp(text, "1\n", 2))
        errx(1, "the counter was not fresh");
}

static long now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

int main(int argc, char **argv)
{
    long cycles = argc > 1 ? atol(argv[1]) : 0;
    prepare(argv);
    if (cycles) {
        serve("hi", 2);
        long start = now_ns();
        for (long cycle = 0; cycle < cycles; cycle++)
            serve("hi", 2);
        return printf("%ld\n", (now_ns() - start) / cycles) < 0;
    }
    fd = socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    address = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(7000)};
    if (bind(fd, (struct sockaddr *)&address, sizeof address))
        err(1, "bind");
    alarm(600); /* ends a server that its benchmark has left behind */
    for (;;) {
        char message[64];
        socklen_t size = sizeof address;
        ssize_t len = recvfrom(fd, message, sizeof message, 0, (struct sockaddr *)&address, &size);
        if (len >= 0)
            serve(message, (size_t)len);
    }
}
