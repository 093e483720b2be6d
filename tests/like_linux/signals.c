/* Signals, and the timers that send them. */
#include "cases.h"
#include <sys/signalfd.h>
#include <ucontext.h>

static volatile int count, last_code, last_value;
static int ends[2];
static sigjmp_buf escape;

static void note(int signal, siginfo_t *info, void *context)
{
    (void)signal, (void)context;
    count++, last_code = info->si_code, last_value = info->si_value.sival_int;
}

static long blocked(void)
{
    long set;
    syscall(SYS_rt_sigprocmask, SIG_BLOCK, NULL, &set, sizeof set);
    return set;
}

static void report(int signal, siginfo_t *info, void *context)
{
    (void)context;
    printf("signal %d, code %d, blocked %#lx\n", signal, info->si_code, blocked());
}

static sigset_t *only(int signal)
{
    static sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, signal);
    return &set;
}

static void alarm_every(long ms)
{
    setitimer(ITIMER_REAL, &(struct itimerval){{0, ms * 1000}, {0, ms * 1000}}, NULL);
}

CASE(signal_masks)
{
    int signals[] = {SIGRTMIN + 1, SIGUSR2, SIGUSR1};
    sigset_t set;
    for (size_t i = 0; i < COUNT(signals); i++) {
        handle(signals[i], report, 0);
        sigprocmask(SIG_BLOCK, only(signals[i]), NULL);
        SHOW(kill(getpid(), signals[i]) + kill(getpid(), signals[i]));
    }
    SHOW(sigpending(&set) ?: *(long *)&set);
    sigemptyset(&set);
    SHOW(sigprocmask(SIG_SETMASK, &set, NULL));
    handle(SIGUSR1, report, SA_NODEFER | SA_RESETHAND);
    raise(SIGUSR1);
    SHOW(signal(SIGUSR1, SIG_IGN) == SIG_DFL);
    SHOW(raise(SIGUSR1) + raise(SIGCHLD) + kill(getpid(), 0));
    SHOW(signal(SIGKILL, SIG_IGN));
    SHOW(kill(getpid(), 65));
    SHOW(sigprocmask(SIG_BLOCK, only(SIGKILL), NULL) ?: blocked());
    handle(SIGPIPE, report, 0);
    pipe(ends);
    close(ends[0]);
    SHOW(write(ends[1], "x", 1));
}

static void write_at_third(int signal, siginfo_t *info, void *context)
{
    note(signal, info, context);
    if (count == 3)
        write(ends[1], "x", 1);
}

CASE(interrupted_calls)
{
    struct timespec left;
    pipe(ends);
    handle(SIGALRM, write_at_third, SA_RESTART);
    alarm_every(3);
    SHOW(read(ends[0], buffer, 1));
    SHOW(poll(NULL, 0, -1));
    SHOW(epoll_wait(epoll_create1(0), (void *)buffer, 1, -1));
    SHOW(nanosleep(&(struct timespec){99, 0}, &left));
    SHOW(left.tv_sec / 10);
    SHOW(pause());
    handle(SIGALRM, note, 0);
    SHOW(read(ends[0], buffer, 1));
    SHOW(write(ends[1], calloc(1, 1 << 20), 1 << 20));
    for (int seen = count; count < seen + 2;) /* a loop with no call is interrupted too */
        ;
    alarm_every(0);
    SHOW(alarm(50));
    SHOW(alarm(0) > 40);
}

CASE(waiting_for_signals)
{
    sigset_t none;
    siginfo_t info;
    sigemptyset(&none);
    handle(SIGUSR1, report, 0);
    sigprocmask(SIG_BLOCK, only(SIGUSR1), NULL);
    raise(SIGUSR1);
    /* A call that need not wait leaves the signal pending. */
    SHOW(ppoll(&(struct pollfd){eventfd(1, 0), POLLIN, 0}, 1, NULL, &none));
    SHOW(ppoll(NULL, 0, &(struct timespec){1, 0}, &none));
    SHOW(blocked());
    raise(SIGUSR1);
    SHOW(sigsuspend(&none));
    SHOW(sigtimedwait(only(SIGUSR1), &info, &(struct timespec){0, 1000000}));
    sigqueue(getpid(), SIGUSR1, (union sigval){42});
    SHOW(sigwaitinfo(only(SIGUSR1), &info));
    SHOW(info.si_value.sival_int);

    struct signalfd_siginfo records[3] = {0};
    sigprocmask(SIG_BLOCK, only(SIGRTMIN), NULL);
    int fd = signalfd(-1, only(SIGRTMIN), SFD_NONBLOCK);
    SHOW(ready(fd));
    SHOW(read(fd, records, sizeof records));
    sigqueue(getpid(), SIGRTMIN, (union sigval){1});
    sigqueue(getpid(), SIGRTMIN, (union sigval){2});
    SHOW(ready(fd));
    SHOW(read(fd, records, sizeof records));
    SHOW(records[0].ssi_pid == (uint32_t)getpid());
    SHOW(records[1].ssi_int);
}

static void *wait_for_signal(void *signal)
{
    return (void *)(long)sigwaitinfo(only((long)signal), NULL);
}

static void *unblock_and_spin(void *signal)
{
    pthread_sigmask(SIG_UNBLOCK, only((long)signal), NULL);
    while (!count)
        ;
    return NULL;
}

CASE(signals_and_threads)
{
    handle(SIGUSR1, note, 0);
    sigprocmask(SIG_BLOCK, only(SIGUSR1), NULL);
    pthread_t thread = start(wait_for_signal, SIGUSR1);
    sleep_ms(3);
    kill(getpid(), SIGUSR1);
    SHOW(join(thread));
    for (int to_thread = 0; to_thread < 2; to_thread++, count = 0) {
        thread = start(unblock_and_spin, SIGUSR1);
        sleep_ms(3);
        SHOW(to_thread ? pthread_kill(thread, SIGUSR1) : kill(getpid(), SIGUSR1));
        join(thread);
        SHOW(last_code);
    }
}

static void notify(union sigval value)
{
    eventfd_write(value.sival_int, 1);
}

CASE(posix_timers)
{
    timer_t timer;
    struct itimerspec once = {{0, 0}, {0, 2000000}};
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1};
    event.sigev_value.sival_int = 42;
    handle(SIGUSR1, note, 0);
    SHOW(timer_create(CLOCK_MONOTONIC, &event, &timer) + timer_settime(timer, 0, &once, NULL));
    while (!count)
        sleep_ms(1);
    SHOW(last_code);
    SHOW(last_value);
    SHOW(timer_delete(timer));
    event.sigev_notify = SIGEV_THREAD, event.sigev_notify_function = notify;
    event.sigev_value.sival_int = eventfd(0, 0);
    SHOW(timer_create(CLOCK_REALTIME, &event, &timer) + timer_settime(timer, 0, &once, NULL));
    SHOW(await(event.sigev_value.sival_int, POLLIN));
}

/* Skips the faulting instruction, whose length is in rbx, and changes two registers. */
static void skip(int signal, siginfo_t *info, void *context)
{
    mcontext_t *machine = &((ucontext_t *)context)->uc_mcontext;
    int is_at_instruction = info->si_addr == (void *)machine->gregs[REG_RIP];
    printf("signal %d, at %p\n", signal, is_at_instruction ? (void *)1 : info->si_addr);
    if (signal != SIGSEGV || info->si_addr)
        SHOW(info->si_code);
    machine->gregs[REG_RIP] += machine->gregs[REG_RBX];
    machine->gregs[REG_RAX] = 77;
    machine->fpregs->_xmm[0].element[0] = 100;
}

#define FAULT(instruction, length, operand)                                                        \
    ({                                                                                             \
        int result = 0;                                                                            \
        __asm__ volatile("pcmpeqd %%xmm0, %%xmm0; " instruction                                    \
                         "; movd %%xmm0, %%edx; add %%edx, %0"                                     \
                         : "+a"(result)                                                            \
                         : "b"(length), "c"(operand)                                               \
                         : "rdx", "xmm0", "memory");                                               \
        SHOW(result);                                                                              \
    })

CASE(faults)
{
    int signals[] = {SIGSEGV, SIGILL, SIGFPE, SIGTRAP};
    for (size_t i = 0; i < COUNT(signals); i++)
        handle(signals[i], skip, 0);
    FAULT("mov (%%rcx), %%eax", 2, 16L);
    FAULT("mov (%%rcx), %%eax", 2, 1UL << 63);
    FAULT("ud2", 2, 0);
    FAULT("div %%ecx", 2, 0);
    FAULT("int3", 0, 0);
    FAULT("hlt", 1, 0);
}

static void leave_overflow(int signal, siginfo_t *info, void *context)
{
    stack_t stack;
    (void)info, (void)context;
    sigaltstack(NULL, &stack);
    SHOW(stack.ss_flags);
    SHOW((char *)&stack > buffer && (char *)&stack < buffer + sizeof buffer);
    SHOW(sigaltstack(&stack, NULL));
    siglongjmp(escape, signal);
}

static int recurse(volatile char *outer)
{
    volatile char frame[1000] = {*outer};
    return *outer ? 0 : recurse(frame) + frame[1];
}

static void *overflow_stack(void *unused)
{
    stack_t stack;
    SHOW(sigaltstack(NULL, &stack) ?: stack.ss_flags);
    SHOW(sigaltstack(&(stack_t){.ss_sp = buffer, .ss_size = 100}, NULL));
    SHOW(sigaltstack(&(stack_t){.ss_sp = buffer, .ss_size = sizeof buffer}, NULL));
    if (!sigsetjmp(escape, 1))
        recurse("");
    return unused;
}

CASE(stack_overflow)
{
    handle(SIGSEGV, leave_overflow, SA_ONSTACK);
    setrlimit(RLIMIT_STACK, &(struct rlimit){8 << 20, 8 << 20});
    overflow_stack(NULL);
    join(start(overflow_stack, 0));
}
