/* `work_server PORT FIRST COUNT` has a process with a socket of its own for each of COUNT clients,
 * and forks for a request from any other. Without arguments it prints the steps in a second of
 * work. */
#include "../stages/work.h"
#include <arpa/inet.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

static int listen_on(const char *port)
{
    int fd = socket(AF_INET, SOCK_DGRAM, 0), on = 1;
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(atoi(port))};
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (bind(fd, (struct sockaddr *)&address, sizeof address))
        perror("bind"), exit(1);
    return fd;
}

static void serve(int fd, int forks)
{
    for (alarm(600);;) {
        char request[64];
        struct sockaddr_in from;
        socklen_t size = sizeof from;
        ssize_t len = recvfrom(fd, request, sizeof request, 0, (struct sockaddr *)&from, &size);
        if (len < 0 || (forks && fork()))
            continue;
        work(request);
        sendto(fd, request, (size_t)len, 0, forks ? (struct sockaddr *)&from : NULL, forks * size);
        if (forks)
            _exit(0);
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
        struct sockaddr_in client = {.sin_family = AF_INET, .sin_port = htons(7999)};
        client.sin_addr.s_addr = htonl(ntohl(inet_addr(argv[2])) + n);
        if (connect(fd, (struct sockaddr *)&client, sizeof client))
            return perror("connect"), 1;
        if (!fork())
            prctl(PR_SET_PDEATHSIG, SIGKILL), serve(fd, 0);
        close(fd);
    }
    signal(SIGCHLD, SIG_IGN);
    serve(listen_on(argv[1]), 1);
}
