/* Many idle HTTP connections close together, and newcomers come meanwhile.
 *
 *     closing_crowd SOURCE ADDRESS PORT COUNT IDLE_MS
 *
 * A child process holds the crowd, each of which has had one reply, and after IDLE_MS it exits, so
 * the kernel closes them as fast as it can. From then until a second after the last close,
 * newcomers connect and make one request, one at a time. It prints the microseconds that each
 * waited. */
#include <arpa/inet.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static struct sockaddr_in source = {.sin_family = AF_INET}, server = {.sin_family = AF_INET};

static double now_us(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

/* Returns a connection that has had its reply. */
static int visit(void)
{
    static const char request[] = "GET /index.html HTTP/1.1\r\nHost: localhost\r\n\r\n";
    struct timeval patience = {.tv_sec = 30};
    char reply[8192];
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience) ||
        setsockopt(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, &(int){1}, sizeof(int)) ||
        bind(fd, (struct sockaddr *)&source, sizeof source) ||
        connect(fd, (struct sockaddr *)&server, sizeof server) ||
        write(fd, request, strlen(request)) < 0)
        err(1, "cannot send a request");
    size_t len = 0;
    do {
        ssize_t more = read(fd, reply + len, sizeof reply - 1 - len);
        if (more <= 0)
            err(1, "no whole reply");
        reply[len += (size_t)more] = 0;
    } while (!strstr(reply, "</html>"));
    return fd;
}

int main(int argc, char **argv)
{
    struct rlimit files;
    int ready[2];
    if (argc != 6 || !inet_pton(AF_INET, argv[1], &source.sin_addr) ||
        !inet_pton(AF_INET, argv[2], &server.sin_addr))
        errx(2, "usage: closing_crowd SOURCE ADDRESS PORT COUNT IDLE_MS");
    server.sin_port = htons((uint16_t)atoi(argv[3]));
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    if (setrlimit(RLIMIT_NOFILE, &files) || pipe(ready))
        err(1, "cannot start");

    pid_t crowd = fork();
    if (!crowd) {
        for (int left = atoi(argv[4]); left > 0; left--)
            visit();
        usleep((useconds_t)atoi(argv[5]) * 1000);
        setpriority(PRIO_PROCESS, 0, 19); /* so that a newcomer does not wait for this core */
        _exit(write(ready[1], "", 1) != 1);
    }
    close(ready[1]);
    if (read(ready[0], &(char){0}, 1) != 1)
        errx(1, "the crowd did not all connect");

    double end_us = 0;
    for (const char *separator = "["; !end_us || now_us() < end_us; separator = ",") {
        usleep(2000);
        double start_us = now_us();
        close(visit());
        printf("%s%.0f", separator, now_us() - start_us);
        if (!end_us && waitpid(crowd, NULL, WNOHANG))
            end_us = now_us() + 1e6;
    }
    puts("]");
}
