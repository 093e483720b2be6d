/* Calls with wild arguments, which the layer has to answer without failing. The argument is the
 * seed. This never runs on Linux itself, where the calls would reach real files and processes. */
#include "cases.h"

#define STEPS 20000
#define OUTPUT 900 /* a descriptor that no wild argument names */
#define ARENA ((char *)0x10000000)
#define ARENA_SIZE (16 * PAGE)

/* These would end the program or change its own code, stack or signals. */
static const int left_out[] = {
    SYS_exit,     SYS_exit_group,   SYS_clone,        SYS_execve,          SYS_arch_prctl,
    SYS_brk,      SYS_rt_sigaction, SYS_rt_sigreturn, SYS_rt_sigprocmask,  SYS_close_range,
    SYS_kill,     SYS_tkill,        SYS_tgkill,       SYS_rt_sigqueueinfo, SYS_rt_tgsigqueueinfo,
    SYS_alarm,    SYS_setitimer,    SYS_timer_create, SYS_sigaltstack,     SYS_setrlimit,
    SYS_prlimit64};
/* Their sets of signals could block the alarm that ends a wait. */
static const struct {
    int call, index;
} with_masks[] = {{SYS_ppoll, 3},        {SYS_pselect6, 5},      {SYS_epoll_pwait, 4},
                  {SYS_epoll_pwait2, 4}, {SYS_rt_sigsuspend, 0}, {SYS_rt_sigtimedwait, 0}};

static long wild_number(void)
{
    return PICK(-1, -100, 1L << draw(20), INT_MAX, INT_MIN, LONG_MAX, LONG_MIN, -PAGE, 1L << 62,
                draw(70), draw(8) * PAGE);
}

static long wild_argument(void)
{
    static const char *paths[] = {"a",          "b",
                                  "a/b",        ".",
                                  "..",         "/",
                                  "",           "/proc/self/fd/4",
                                  "/proc/self", "/proc/self/maps",
                                  "/dev/zero",  "/proc/self/task",
                                  "/tmp"};
    char *slot = ARENA + draw(64) * 256;
    switch (draw(10)) {
    case 0 ... 3:
        return draw(12);
    case 4:
        return 0;
    case 5:
        return wild_number();
    case 6:
        return (long)ARENA + PICK(draw(16) * PAGE, ARENA_SIZE - draw(20));
    case 7:
        return (long)strcpy(slot, paths[draw(COUNT(paths))]);
    case 8:
        *(struct sockaddr_in *)slot = (struct sockaddr_in){
            PICK(AF_INET, AF_UNIX, AF_INET6), draw(3), {PICK(0, htonl(INADDR_LOOPBACK))}, {0}};
        return (long)slot;
    default:
        for (int i = 0; i < 8; i++)
            ((long *)slot)[i] = PICK(0, draw(12), wild_number(), (long)ARENA + draw(64) * 256);
        return (long)slot;
    }
}

static void interrupt(int signal, siginfo_t *info, void *context)
{
    (void)signal, (void)info, (void)context;
}

static void map_arena(void)
{
    mmap(ARENA, ARENA_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

static void open_some(void)
{
    int ends[2];
    syscall(SYS_close_range, 0, OUTPUT - 1, 0);
    open("a", O_RDWR | O_CREAT, 0666);
    open(".", O_RDONLY);
    pipe(ends);
    socketpair(AF_UNIX, PICK(SOCK_STREAM, SOCK_DGRAM, SOCK_SEQPACKET), 0, ends);
    socket(PICK(AF_INET, AF_INET6, AF_UNIX), SOCK_STREAM, 0);
    socket(PICK(AF_INET, AF_INET6, AF_UNIX, AF_NETLINK), SOCK_DGRAM, 0);
    epoll_create1(0);
    eventfd(0, 0);
    syscall(SYS_timerfd_create, CLOCK_MONOTONIC, 0);
}

CASE(wild_calls)
{
    long successes = 0;
    if (!strstr(read_text(open("/proc/sys/kernel/osrelease", O_RDONLY)), "edgectl"))
        abort();
    dup2(STDOUT_FILENO, OUTPUT);
    map_arena();
    signal(SIGPIPE, SIG_IGN);
    handle(SIGALRM, interrupt, 0);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL);
    for (int step = 0; step < STEPS; step++) {
        if (step % 500 == 0)
            open_some();
        long call = PICK(draw(60), draw(335), 200 + draw(135), 424 + draw(40)), a[6];
        int is_left_out = 0;
        for (size_t i = 0; i < COUNT(left_out); i++)
            is_left_out |= call == left_out[i];
        if (is_left_out)
            continue;
        for (int i = 0; i < 6; i++)
            a[i] = wild_argument();
        for (size_t i = 0; i < COUNT(with_masks); i++)
            if (call == with_masks[i].call)
                a[with_masks[i].index] = 0;
        /* Only the arena is unmapped or changed, and it is then mapped again. */
        int changes_memory = call == SYS_mmap || call == SYS_munmap || call == SYS_mprotect ||
                             call == SYS_mremap || call == SYS_madvise;
        if (changes_memory) {
            a[0] = (long)ARENA + draw(16) * PAGE;
            a[1] = PICK(draw(8 * PAGE), -1, -PAGE);
            a[4] = call == SYS_mremap ? (long)ARENA + draw(16) * PAGE : a[4];
            a[2] = call == SYS_mremap ? PICK(draw(8 * PAGE), -1, LONG_MAX) : a[2];
        }
        successes += syscall(call, a[0], a[1], a[2], a[3], a[4], a[5]) != -1;
        if (changes_memory)
            map_arena();
    }
    signal(SIGALRM, SIG_IGN);
    dup2(OUTPUT, STDOUT_FILENO);
    SHOW(successes > STEPS / 20);
}
