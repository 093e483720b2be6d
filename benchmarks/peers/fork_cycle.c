/* The cost of a process for each client: forks a child that writes to 8 pages and exits, and waits
 * for the child. `fork_cycle CYCLES` prints the mean nanoseconds for a cycle. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static volatile char pages[8][4096];

static void touch(void)
{
    for (int page = 0; page < 8; page++)
        pages[page][0]++;
}

static long now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

int main(int argc, char **argv)
{
    long cycles = argc == 2 ? atol(argv[1]) : 1;
    touch();
    long start = now_ns();
    for (long cycle = 0; cycle < cycles; cycle++) {
        pid_t child = fork();
        if (!child) {
            touch();
            _exit(0);
        }
        if (child < 0 || waitpid(child, NULL, 0) != child)
            return 1;
    }
    printf("%ld\n", (now_ns() - start) / cycles);
}
