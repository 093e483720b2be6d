/* A counter that forks a child process for each client. */
#include "counter.h"
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

static unsigned seen;

void prepare(char **arguments)
{
}

void serve(const char *message, size_t len)
{
    pid_t child = fork();
    if (!child) {
        char line[16];
        reply(line, (size_t)snprintf(line, sizeof line, "%u\n", ++seen));
        _exit(0);
    }
    /* The child shares this core. If the parent went back to polling, it would delay the child. */
    waitpid(child, NULL, 0);
}
