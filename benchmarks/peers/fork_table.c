/* The cost of a process for each client, when the server holds a large table: forks a child that
 * writes to a few of its pages and exits, and waits for the child.
 *
 * `fork_table CYCLES MEBIBYTES [varies]` prints the mean nanoseconds for a cycle. */
#include "../stages/table.h"
#include <stdio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static long now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

int main(int argc, char **argv)
{
    if (argc < 3)
        return 1;
    long cycles = atol(argv[1]);
    fill_table(strtoul(argv[2], NULL, 10));
    long start = now_ns();
    for (long cycle = 0; cycle < cycles; cycle++) {
        int status;
        pid_t child = fork();
        if (!child)
            _exit(!write_pages(argc > 3 ? (uint64_t)now_ns() : 0));
        if (child < 0 || waitpid(child, &status, 0) != child || status)
            return 1;
    }
    printf("%ld\n", (now_ns() - start) / cycles);
}
