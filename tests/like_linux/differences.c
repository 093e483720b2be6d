/* Where the layer differs from Linux on purpose. These cases never run on Linux itself, and each
 * expression that they show is true. */
#include "cases.h"
#include <netinet/udp.h>
#include <sys/inotify.h>

#define FAILS(call, error) ((call) == -1 && errno == (error))

/* The chain has 64 MiB. */
CASE(files_may_take_half_of_the_memory)
{
    for (int round = 0; round < 3; round++) {
        int fds[] = {creat("a", 0666), creat("b", 0666)};
        long total = 0;
        for (int i = 0; total < 99 << 20 && write(fds[i % 2], buffer, sizeof buffer) > 0; i++)
            total += sizeof buffer;
        SHOW(FAILS(write(fds[0], buffer, 1 << 16), ENOSPC) ||
             FAILS(write(fds[1], buffer, 1 << 16), ENOSPC));
        SHOW(labs(total - (32 << 20)) < 2 << 20);
    }
    SHOW(FAILS(truncate("a", 64 << 20), EFBIG));
}

CASE(some_syscall_instructions_become_jumps)
{
    extern const uint8_t padded_site[], compared_site[], bare_site[];
    SHOW(padded_site[0] == 0xeb);
    SHOW(compared_site[0] == 0xe9);
    SHOW(bare_site[0] == 0x0f);
}

CASE(the_log_is_a_terminal)
{
    int fd = open("/dev/stdout", O_WRONLY | O_NONBLOCK);
    SHOW(isatty(fd));
    SHOW(epoll_ctl(epoll_create1(0), EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLOUT}) == 0);
    SHOW(ready(fd) == POLLOUT);
}

CASE(features_that_are_left_out)
{
    int udp = socket(AF_INET, SOCK_DGRAM, 0), watches = inotify_init(), ends[2], size = 1200;
    SHOW(FAILS(setsockopt(udp, IPPROTO_UDP, UDP_SEGMENT, &size, sizeof size), ENOPROTOOPT));
    SHOW(FAILS(setsockopt(udp, SOL_SOCKET, SO_ZEROCOPY, &size, sizeof size), EOPNOTSUPP));
    SHOW(inotify_add_watch(watches, ".", IN_CREATE) == 1 && mkdir("a", 0777) == 0);
    SHOW(ready(watches) == 0);
    socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
    SHOW(FAILS(splice(ends[0], NULL, ends[1], NULL, 1, 0), EINVAL));
    SHOW(FAILS(sendmsg(ends[0], &(struct msghdr){.msg_controllen = 24}, 0), EOPNOTSUPP));
    SHOW(FAILS(fork(), ENOSYS));
}

CASE(missing_calls)
{
    for (int i = 0; i < 3; i++)
        SHOW(FAILS(syscall(SYS_sysfs, 3), ENOSYS));
    SHOW(FAILS(syscall(SYS_ustat, 0, buffer), ENOSYS));
}
