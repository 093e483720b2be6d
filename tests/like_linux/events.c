/* Descriptors, pipes, and waiting for them. */
#include "cases.h"
#include <sys/select.h>
#include <sys/timerfd.h>

static int ends[2];

static int watch(int epoll, int operation, int fd, uint32_t events)
{
    return epoll_ctl(epoll, operation, fd, &(struct epoll_event){events, {.fd = fd}});
}

/* Each descriptor that an epoll reports now, with its events. */
static const char *reported(int epoll)
{
    static char text[256];
    struct epoll_event events[8];
    char *end = memset(text, 0, sizeof text);
    for (int i = 0, count = epoll_wait(epoll, events, 8, 0); i < count; i++)
        end += sprintf(end, "%d:%#x ", events[i].data.fd, events[i].events);
    return text;
}

CASE(descriptors)
{
    int fd = SHOW(open("a", O_RDWR | O_CREAT | O_CLOEXEC, 0666));
    SHOW(fcntl(fd, F_GETFD));
    SHOW(fcntl(SHOW(dup(fd)), F_GETFD));
    SHOW(fcntl(SHOW(fcntl(fd, F_DUPFD_CLOEXEC, 20)), F_GETFD));
    SHOW(dup2(fd, fd));
    SHOW(syscall(SYS_dup3, fd, fd, 0));
    SHOW(dup2(50, 51));
    SHOW(dup2(fd, -1));
    SHOW(fcntl(4, F_SETFL, O_NONBLOCK | O_APPEND | O_RDONLY));
    SHOW(fcntl(fd, F_GETFL));
    SHOW(write(4, "abc", 3));
    SHOW(lseek(20, 0, SEEK_CUR));
    SHOW(close(fd));
    SHOW(close(fd));
    SHOW(fcntl(4, 9999));
    SHOW(ioctl(4, TIOCGWINSZ, buffer));
    SHOW(setrlimit(RLIMIT_NOFILE, &(struct rlimit){6, 6}));
    SHOW(dup(0));
    SHOW(pipe(ends));
    SHOW(dup(0));
    SHOW(dup(0));
    SHOW(open("b", O_CREAT, 0666));
    SHOW(access("b", F_OK));
}

CASE(pipes)
{
    signal(SIGPIPE, SIG_IGN);
    SHOW(pipe2(ends, O_NONBLOCK));
    SHOW(fcntl(ends[0], F_GETFL));
    SHOW(fcntl(ends[1], F_GETFL));
    SHOW(ready(ends[0]));
    SHOW(ready(ends[1]));
    SHOW_TEXT(read_text(ends[0]));
    SHOW(write(ends[0], "x", 1));
    SHOW(lseek(ends[0], 0, SEEK_SET));
    SHOW(send(ends[1], "x", 1, 0));
    SHOW(write(ends[1], buffer, sizeof buffer));
    SHOW(write(ends[1], buffer, 1));
    SHOW(ready(ends[1]));
    SHOW(read(ends[0], buffer, PAGE));
    SHOW(ready(ends[1]));
    int unread;
    SHOW(ioctl(ends[0], FIONREAD, &unread) + unread);
    close(ends[1]);
    SHOW(ready(ends[0]));
    SHOW(read(ends[0], buffer, sizeof buffer));
    SHOW(ready(ends[0]));
    SHOW(read(ends[0], buffer, 1));
    pipe(ends);
    close(ends[0]);
    SHOW(ready(ends[1]));
    SHOW(write(ends[1], "x", 1));
}

static void *write_megabyte(void *fd)
{
    return (void *)write((long)fd, memset(malloc(1 << 20), 7, 1 << 20), 1 << 20);
}

CASE(a_blocking_write_is_whole)
{
    pipe(ends);
    pthread_t writer = start(write_megabyte, ends[1]);
    for (long total = 0; total < 1 << 20;)
        total += read(ends[0], buffer, 5000);
    SHOW(join(writer));
    socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
    writer = start(write_megabyte, ends[1]);
    SHOW(recv(ends[0], malloc(1 << 20), 1 << 20, MSG_WAITALL));
    SHOW(join(writer));
}

CASE(poll_and_select)
{
    pipe(ends);
    struct pollfd entries[] = {{ends[0], POLLIN, 9}, {-1, POLLIN, 9}, {40, 0, 9}};
    long started = now_ms();
    SHOW(poll(entries, 2, 20));
    SHOW(now_ms() - started >= 20);
    SHOW(poll(entries, 3, -1));
    printf("%d %d %d\n", entries[0].revents, entries[1].revents, entries[2].revents);

    struct {
        fd_set set;
        char after[8192];
    } in = {0}, out = {0};
    struct timeval timeout = {0, 10000};
    FD_SET(ends[0], &in.set);
    SHOW(select(ends[0] + 1, &in.set, NULL, NULL, &timeout));
    SHOW(FD_ISSET(ends[0], &in.set));
    SHOW(timeout.tv_usec);
    FD_SET(ends[0], &in.set);
    FD_SET(ends[1], &out.set);
    write(ends[1], "x", 1);
    /* Old programs pass their limit on descriptors, which is more than an fd_set holds. */
    memset(in.after, 0xff, sizeof in.after);
    SHOW(select(65536, &in.set, &out.set, NULL, NULL));
    SHOW(in.after[0]);
    FD_SET(40, &in.set);
    SHOW(select(41, &in.set, NULL, NULL, NULL));
    SHOW(select(-1, NULL, NULL, NULL, NULL));
}

CASE(epoll_modes)
{
    uint32_t modes[] = {0, EPOLLET, EPOLLONESHOT};
    for (size_t i = 0; i < COUNT(modes); i++) {
        int epoll = epoll_create1(0);
        socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
        SHOW(watch(epoll, EPOLL_CTL_ADD, ends[0], EPOLLIN | EPOLLRDHUP | modes[i]));
        SHOW_TEXT(reported(epoll));
        write(ends[1], "ab", 2);
        SHOW_TEXT(reported(epoll));
        SHOW_TEXT(reported(epoll));
        read(ends[0], buffer, 1);
        SHOW_TEXT(reported(epoll));
        write(ends[1], "c", 1);
        SHOW_TEXT(reported(epoll));
        SHOW(watch(epoll, EPOLL_CTL_MOD, ends[0], EPOLLIN | EPOLLOUT | EPOLLRDHUP | modes[i]));
        SHOW_TEXT(reported(epoll));
        shutdown(ends[1], SHUT_WR);
        SHOW_TEXT(reported(epoll));
        close(ends[1]);
        SHOW_TEXT(reported(epoll));
        /* An interest lasts for as long as its file is open. */
        int twin = dup(ends[0]);
        close(ends[0]);
        SHOW_TEXT(reported(epoll));
        close(twin);
        SHOW_TEXT(reported(epoll));
    }
}

CASE(epoll_sets)
{
    int outer = epoll_create1(0), inner = epoll_create1(0);
    SHOW(watch(outer, EPOLL_CTL_ADD, outer, EPOLLIN));
    SHOW(watch(outer, EPOLL_CTL_ADD, open("a", O_CREAT, 0666), EPOLLIN));
    SHOW(watch(outer, EPOLL_CTL_MOD, inner, EPOLLIN));
    SHOW(watch(outer, EPOLL_CTL_ADD, inner, EPOLLIN));
    SHOW(watch(outer, EPOLL_CTL_ADD, inner, EPOLLIN));
    SHOW(watch(inner, EPOLL_CTL_ADD, outer, EPOLLIN));
    SHOW_TEXT(reported(outer));
    for (int i = 0; i < 3; i++)
        watch(inner, EPOLL_CTL_ADD, eventfd(1, 0), EPOLLIN);
    SHOW_TEXT(reported(outer));
    SHOW(ready(outer));
    struct epoll_event event;
    for (int i = 0; i < 5; i++) /* the ready descriptors take turns */
        SHOW(epoll_wait(inner, &event, 1, -1) * event.data.fd);
    SHOW(epoll_wait(inner, &event, 0, 0));
    SHOW(watch(outer, EPOLL_CTL_DEL, inner, 0));
    SHOW(epoll_wait(outer, &event, 1, 10));
}

CASE(eventfds)
{
    eventfd_t count;
    int fd = eventfd(2, EFD_NONBLOCK), epoll = epoll_create1(0);
    watch(epoll, EPOLL_CTL_ADD, fd, EPOLLIN | EPOLLET);
    for (int i = 0; i < 2; i++) { /* each write is an edge, though nothing is read */
        SHOW(eventfd_write(fd, 3));
        SHOW_TEXT(reported(epoll));
    }
    SHOW(read(fd, buffer, 7));
    SHOW(write(fd, buffer, 7));
    SHOW(eventfd_read(fd, &count) ?: (long)count);
    SHOW(eventfd_read(fd, &count));
    SHOW(eventfd_write(fd, -1));
    SHOW(eventfd_write(fd, -2));
    SHOW(eventfd_write(fd, 1));
    SHOW(ready(fd));
    fd = eventfd(2, EFD_NONBLOCK | EFD_SEMAPHORE);
    for (int i = 0; i < 3; i++)
        SHOW(eventfd_read(fd, &count) ?: (long)count);
}

CASE(timerfds)
{
    eventfd_t count;
    struct itimerspec setting = {{0, 2000000}, {0, 2000000}}, old;
    int fd = timerfd_create(CLOCK_MONOTONIC, 0);
    SHOW(ready(fd));
    SHOW(timerfd_settime(fd, 0, &setting, NULL));
    sleep_ms(20);
    SHOW(eventfd_read(fd, &count) ?: count >= 9);
    SHOW(eventfd_read(fd, &count) ?: count >= 1);
    SHOW(timerfd_settime(fd, 0, &(struct itimerspec){{0, 0}, {100, 0}}, &old));
    SHOW(old.it_interval.tv_nsec);
    SHOW(ready(fd));
    SHOW(timerfd_gettime(fd, &old) ?: old.it_value.tv_sec / 10);
    fd = timerfd_create(CLOCK_REALTIME, TFD_NONBLOCK);
    SHOW(eventfd_read(fd, &count));
    SHOW(timerfd_settime(fd, TFD_TIMER_ABSTIME, &(struct itimerspec){{0, 0}, {1, 0}}, NULL));
    SHOW(await(fd, POLLIN));
    SHOW(eventfd_read(fd, &count) ?: (long)count);
    SHOW(timerfd_settime(fd, 0, &(struct itimerspec){{0, 0}, {0, -1}}, NULL));
}
