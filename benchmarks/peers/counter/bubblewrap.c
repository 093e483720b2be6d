/* A container for each client: new namespaces, and a root that holds only this static program. */
#define _GNU_SOURCE
#include "counter.h"
#include <err.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static char *program;
static unsigned seen;

void prepare(char **arguments)
{
    program = arguments[0];
    /* Inside the container this program is /counter, and only prints the count. */
    if (!strcmp(program, "/counter"))
        _exit(dprintf(1, "%u\n", ++seen) < 0);
}

void serve(const char *message, size_t len)
{
    char *command[] = {"bwrap", "--unshare-all", "--ro-bind", program, "/counter", "/counter", 0};
    char line[16];
    int pipe_fds[2];
    pid_t child;
    posix_spawn_file_actions_t actions;
    if (pipe2(pipe_fds, O_CLOEXEC) || posix_spawn_file_actions_init(&actions) ||
        posix_spawn_file_actions_adddup2(&actions, pipe_fds[1], 1) ||
        posix_spawnp(&child, command[0], &actions, NULL, command, environ))
        errx(1, "cannot start bwrap");
    close(pipe_fds[1]);
    ssize_t got = read(pipe_fds[0], line, sizeof line);
    reply(line, got > 0 ? (size_t)got : 0);
    close(pipe_fds[0]);
    posix_spawn_file_actions_destroy(&actions);
    waitpid(child, NULL, 0);
}
