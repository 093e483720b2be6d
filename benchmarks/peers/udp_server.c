/* The counter's first reply, from a server that polls as edged does.
 * "plain" answers by itself, with no isolation. "fork" has a child answer each client. */
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    int forks = argc == 2 && !strcmp(argv[1], "fork");
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK, 0);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(7000)};
    if (bind(fd, (struct sockaddr *)&address, sizeof address)) {
        perror("bind");
        return 1;
    }
    alarm(600);
    for (;;) {
        char text[64];
        socklen_t size = sizeof address;
        if (recvfrom(fd, text, sizeof text, 0, (struct sockaddr *)&address, &size) < 0)
            continue;
        pid_t child = forks ? fork() : 0;
        if (child) {
            /* The child shares this core. Polling on would only keep it waiting. */
            waitpid(child, NULL, 0);
            continue;
        }
        int len = snprintf(text, sizeof text, "%u\n", 1);
        sendto(fd, text, (size_t)len, 0, (struct sockaddr *)&address, size);
        if (forks)
            _exit(0);
    }
}
