/* The load for bench_closes.py: times new clients while many idle HTTP connections close at once.
 *
 *     closing_crowd SOURCE ADDRESS PORT COUNT IDLE_MS
 *
 * A child process opens COUNT connections and gets one reply on each. After IDLE_MS the child
 * exits, so the kernel closes them as fast as it can. From then until a second after the last
 * close, the parent makes one request at a time, each on a new connection. It prints a JSON list
 * of the microseconds that each request took. */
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

/* Connects, sends a request and reads the reply. Returns the socket, still open. */
static int fetch_page(void)
{
    static const char request[] = "GET /index.html HTTP/1.1\r\nHost: localhost\r\n\r\n";
    struct timeval timeout = {.tv_sec = 30};
    char reply[8192];
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout) ||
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
        len += (size_t)more;
        reply[len] = 0;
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

    pid_t child = fork();
    if (!child) {
        for (int left = atoi(argv[4]); left > 0; left--)
            fetch_page();
        usleep((useconds_t)atoi(argv[5]) * 1000);
        /* The lowest priority, so that the closes do not keep the parent off this core. */
        setpriority(PRIO_PROCESS, 0, 19);
        _exit(write(ready[1], "", 1) != 1);
    }
    close(ready[1]);
    if (read(ready[0], &(char){0}, 1) != 1)
        errx(1, "the crowd did not all connect");

    double end_us = 0; /* 0 until the child has exited */
    for (const char *separator = "["; !end_us || now_us() < end_us; separator = ",") {
        usleep(2000);
        double start_us = now_us();
        close(fetch_page());
        printf("%s%.0f", separator, now_us() - start_us);
        if (!end_us && waitpid(child, NULL, WNOHANG))
            end_us = now_us() + 1e6;
    }
    puts("]");
}
