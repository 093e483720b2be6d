/* The process, its clocks, and execve. */
#include "cases.h"
#include <sched.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/utsname.h>
#include <sys/wait.h>

CASE(identity)
{
    struct utsname names;
    struct rlimit limit;
    cpu_set_t processors;
    SHOW(uname(&names));
    printf("%s %s\n", names.sysname, names.machine);
    SHOW(getuid() == geteuid() && getauxval(AT_UID) == getuid());
    SHOW(getauxval(AT_PAGESZ));
    SHOW(sched_getaffinity(0, sizeof processors, &processors) ?: CPU_COUNT(&processors) > 0);
    SHOW(sysconf(_SC_NPROCESSORS_ONLN) > 0 && sysconf(_SC_PHYS_PAGES) > 0);
    SHOW(waitpid(-1, NULL, WNOHANG));
    SHOW(getrandom(buffer, 300, 0));
    SHOW(setrlimit(RLIMIT_NOFILE, &(struct rlimit){99, 98}));
    SHOW(setrlimit(RLIMIT_NOFILE, &(struct rlimit){98, 99}));
    SHOW(getrlimit(RLIMIT_NOFILE, &limit) ?: (long)limit.rlim_cur);
    SHOW(prctl(PR_SET_NAME, "a name that is too long") + prctl(PR_GET_NAME, buffer));
    SHOW_TEXT(buffer);
    SHOW(syscall(9999));
}

static long read_ns(clockid_t clock)
{
    struct timespec now;
    return clock_gettime(clock, &now) ?: now.tv_sec * 1000000000 + now.tv_nsec;
}

CASE(clocks)
{
    struct timespec direct;
    struct timeval day;
    long backwards = 0;
    for (long i = 0, last = 0; i < 1000; i++) { /* the vDSO and the system call agree */
        syscall(SYS_clock_gettime, CLOCK_MONOTONIC, &direct);
        backwards += direct.tv_sec * 1000000000 + direct.tv_nsec < last;
        last = read_ns(CLOCK_MONOTONIC);
    }
    SHOW(backwards);
    gettimeofday(&day, NULL);
    SHOW(labs(day.tv_sec - time(NULL)) < 9 &&
         labs(read_ns(CLOCK_REALTIME) / 1000000000 - day.tv_sec) < 9);
    SHOW(read_ns(99));
    long used = read_ns(CLOCK_PROCESS_CPUTIME_ID), started = now_ms();
    SHOW(nanosleep(&(struct timespec){0, 100000000}, NULL));
    SHOW(now_ms() - started >= 100);
    SHOW(read_ns(CLOCK_PROCESS_CPUTIME_ID) - used < 90000000);
    SHOW(nanosleep(&(struct timespec){0, 1000000000}, NULL));
    SHOW(clock_nanosleep(CLOCK_REALTIME, TIMER_ABSTIME, &(struct timespec){1, 0}, NULL));
}

static void write_program(const char *path, const char *text, int mode)
{
    int fd = open(path, O_WRONLY | O_CREAT, mode);
    write(fd, text, strlen(text));
    close(fd);
}

static void *sleep_long(void *unused)
{
    sleep(99);
    return unused;
}

static void ignore(int signal)
{
    (void)signal;
}

CASE(execve)
{
    char *arguments[] = {"name", "second", NULL}, *environment[] = {"A=b c", NULL};
    if (*argument) { /* this is the new program, and its argument is the script's path */
        sigset_t set;
        SHOW_TEXT(argument);
        SHOW_TEXT(getenv("A"));
        SHOW_TEXT((char *)getauxval(AT_EXECFN));
        SHOW(fcntl(3, F_GETFD));
        SHOW(fcntl(4, F_GETFD));
        SHOW(signal(SIGUSR1, SIG_DFL) == SIG_IGN);
        SHOW(signal(SIGUSR2, SIG_DFL) == SIG_DFL);
        SHOW(sigpending(&set) ?: sigismember(&set, SIGHUP));
        SHOW(gettid() == getpid());
        SHOW_TEXT(read_text(open("/proc/self/environ", O_RDONLY)));
        return;
    }
    write_program("text", "neither a script nor a program", 0777);
    write_program("data", "#!/bin/sh\n", 0666);
    write_program("orphan", "#!/missing\n", 0777);
    write_program("loop", "#!./loop\n", 0777);
    const char *paths[] = {"missing", ".", "text", "data", "orphan", "loop"};
    for (size_t i = 0; i < COUNT(paths); i++)
        SHOW(execve(paths[i], arguments, environment));

    sprintf(buffer, "#! %s execve \n", realpath("/proc/self/exe", NULL));
    write_program("script", buffer, 0777);
    open(".", O_RDONLY);
    open(".", O_RDONLY | O_CLOEXEC);
    signal(SIGUSR1, SIG_IGN);
    signal(SIGUSR2, ignore);
    sigprocmask(SIG_BLOCK, &(sigset_t){{1 << (SIGHUP - 1)}}, NULL);
    raise(SIGHUP);
    start(sleep_long, 0);
    SHOW(execve("./script", arguments, environment));
}
