/* The Linux server that bench_deadlines.py compares with edgectl. It does the work that each UDP
 * request asks for, and sends the request back.
 *
 *     work_server PORT FIRST COUNT
 *
 * Each of COUNT clients, at addresses from FIRST up, has its own process and connected socket. A
 * request from any other client gets a newly forked process. Without arguments, the program prints
 * how many steps of work it does in a second. */
#include "../stages/work.h"
#include <arpa/inet.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

enum {
    CLIENT_PORT = 7999 /* every client of src/work_load.rs sends from this port */
};

static int listen_on(const char *port)
{
    int fd = socket(AF_INET, SOCK_DGRAM, 0), on = 1;
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(atoi(port))};
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (bind(fd, (struct sockaddr *)&address, sizeof address)) {
        perror("bind");
        exit(1);
    }
    return fd;
}

/* Answers requests for ever. If `forks`, a new child answers each request. Otherwise this process
 * does, and `fd` must be connected to its client. */
static void serve(int fd, bool forks)
{
    alarm(600); /* ends a server that its benchmark has left behind */
    for (;;) {
        char request[64];
        struct sockaddr_in from;
        socklen_t size = sizeof from;
        ssize_t len = recvfrom(fd, request, sizeof request, 0, (struct sockaddr *)&from, &size);
        if (len < 0 || (forks && fork()))
            continue;
        work(request);
        if (forks) {
            sendto(fd, request, (size_t)len, 0, (struct sockaddr *)&from, size);
            _exit(0);
        }
        sendto(fd, request, (size_t)len, 0, NULL, 0);
    }
}

int main(int argc, char **argv)
{
    if (argc < 4) {
        uint32_t steps = 200000000;
        clock_t start = clock();
        work(&steps);
        return printf("%f\n", (double)steps * CLOCKS_PER_SEC / (clock() - start)) < 0;
    }
    for (int n = 0; n < atoi(argv[3]); n++) {
        int fd = listen_on(argv[1]);
        struct sockaddr_in client = {.sin_family = AF_INET, .sin_port = htons(CLIENT_PORT)};
        client.sin_addr.s_addr = htonl(ntohl(inet_addr(argv[2])) + n);
        if (connect(fd, (struct sockaddr *)&client, sizeof client)) {
            perror("connect");
            return 1;
        }
        if (!fork()) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            serve(fd, /* forks */ false);
        }
        close(fd);
    }
    signal(SIGCHLD, SIG_IGN);
    serve(listen_on(argv[1]), /* forks */ true);
}
