/* Seeded random sequences of calls. The argument is the seed. */
#include "cases.h"

#define STEPS 1500
#define FIRST_FD 3
#define FDS 10

static int any_fd(void)
{
    return FIRST_FD + draw(FDS);
}

/* Keeps the descriptors to those that `any_fd` gives. */
static long kept(long fd)
{
    if (fd >= FIRST_FD + FDS)
        close(fd);
    return fd;
}

static unsigned checksum(long length)
{
    unsigned sum = 0;
    for (long i = 0; i < length; i++)
        sum = sum * 31 + buffer[i];
    return sum;
}

/* A path that stays within the working folder, whatever the links in it lead to. */
static void draw_path(char *path)
{
    const char *names[] = {"a", "b", "c", "d"};
    strcpy(path, names[draw(4)]);
    while (draw(3) == 0 && strlen(path) < 8)
        strcat(strcat(path, "/"), draw(8) ? names[draw(4)] : draw(2) ? "." : "");
}

/* Versions of Linux differ in which error they give first for such a path. */
static int ends_in_slash(const char *path)
{
    return path[strlen(path) - 1] == '/';
}

CASE(random_file_calls)
{
    for (int step = 0; step < STEPS; step++) {
        char path[16], other[16];
        struct stat status;
        draw_path(path), draw_path(other);
        int fd = any_fd(), length = draw(300), offset = draw(6000);
        int is_folder = !fstat(fd, &status) && S_ISDIR(status.st_mode);
        int flags = draw(3) | PICK(0, O_CREAT, O_CREAT, O_CREAT | O_EXCL, O_DIRECTORY, O_NOFOLLOW);
        flags |= PICK(0, 0, O_APPEND, O_TRUNC);
        memset(buffer, step, length);
        printf("%s %s %d %#o: ", path, other, fd, flags);
        switch (draw(18)) {
        case 0 ... 2:
            SHOW(kept(open(path, flags, 0666)));
            break;
        case 3:
            SHOW(close(fd));
            break;
        case 4:
            SHOW(mkdir(path, 0777));
            break;
        case 5:
            SHOW(rmdir(path));
            break;
        case 6 ... 7:
            SHOW(unlink(path));
            break;
        case 8:
            SHOW(ends_in_slash(path) || ends_in_slash(other) ? 0 : rename(path, other));
            break;
        case 9:
            SHOW(link(path, other));
            break;
        case 10:
            SHOW(ends_in_slash(path) ? 0 : symlink(path, other));
            break;
        case 11:
            SHOW(lstat(path, &status)
                     ?: S_ISDIR(status.st_mode) ? 0
                                                : status.st_size * 100 + status.st_nlink);
            break;
        case 12:
            SHOW(write(fd, buffer, length));
            break;
        case 13:
            SHOW(checksum(SHOW(read(fd, buffer, length))));
            break;
        case 14:
            SHOW(pwrite(fd, buffer, length, offset));
            break;
        case 15:
            SHOW(is_folder ? 0 : lseek(fd, offset - 3000, length % 3));
            break;
        case 16:
            SHOW(ftruncate(fd, offset));
            break;
        case 17:
            SHOW(dup2(fd, any_fd()));
            break;
        }
    }
}

/* The events of an epoll, in a form that does not depend on their order. */
static long sum_of_events(int epoll)
{
    struct epoll_event events[64];
    long sum = 0;
    int count = epoll_wait(epoll, events, COUNT(events), 0);
    for (int i = 0; i < count; i++)
        sum += events[i].events * 1000L + events[i].data.fd;
    return count < 0 ? count : sum;
}

CASE(random_stream_calls)
{
    int epoll = dup2(epoll_create1(0), 40), ends[2];
    close(FIRST_FD);
    signal(SIGPIPE, SIG_IGN);
    for (int step = 0; step < STEPS; step++) {
        int fd = any_fd(), length = 8 + draw(50);
        struct epoll_event event = {PICK(EPOLLIN, EPOLLOUT, EPOLLIN | EPOLLRDHUP), {.fd = fd}};
        event.events |= PICK(0, 0, EPOLLONESHOT);
        int type = PICK(SOCK_STREAM, SOCK_STREAM, SOCK_SEQPACKET) | SOCK_NONBLOCK;
        memset(buffer, step % 100, length);
        printf("%d: ", fd);
        switch (draw(16)) {
        case 0:
            SHOW(pipe2(ends, O_NONBLOCK) ?: kept(ends[0]) + kept(ends[1]));
            break;
        case 1:
            SHOW(socketpair(AF_UNIX, type, 0, ends) ?: kept(ends[0]) + kept(ends[1]));
            break;
        case 2 ... 3:
            SHOW(close(fd));
            break;
        case 4 ... 5:
            SHOW(write(fd, buffer, length));
            break;
        case 6 ... 7:
            SHOW(checksum(SHOW(read(fd, buffer, length))));
            break;
        case 8:
            SHOW(recv(fd, buffer, length, MSG_PEEK));
            break;
        case 9:
            SHOW(shutdown(fd, length % 3));
            break;
        case 10:
            SHOW(ready(fd));
            break;
        case 11 ... 12:
            SHOW(epoll_ctl(epoll, 1 + length % 3, fd, &event));
            break;
        case 13 ... 14:
            SHOW(sum_of_events(epoll));
            break;
        case 15:
            SHOW(dup2(fd, any_fd()));
            break;
        }
    }
}

CASE(random_memory_calls)
{
    enum {
        PAGES = 1200
    }; /* more than two of the host's windows */
    int flags = MAP_PRIVATE | MAP_ANONYMOUS, ends[2];
    char *all = mmap(NULL, (PAGES + 300) * PAGE, PROT_NONE, flags, -1, 0);
    pipe(ends);
    for (int step = 0; step < STEPS; step++) {
        char *start = all + draw(PAGES / 20) * 20 * PAGE;
        long length = (1 + draw(300)) * PAGE;
        int rights = PICK(PROT_NONE, PROT_READ, PROT_READ | PROT_WRITE, PROT_READ | PROT_WRITE);
        switch (draw(12)) {
        case 0:
            SHOW(mmap(start, length, rights, flags | MAP_FIXED, -1, 0) == start);
            break;
        case 1 ... 2:
            SHOW(mprotect(start, length, rights));
            break;
        case 3:
            SHOW(madvise(start, length, MADV_DONTNEED));
            break;
        /* The calls tell whether the page can be written or read. */
        case 4 ... 7:
            SHOW(getentropy(start, 1) ?: (*start = 1 + step % 100));
            break;
        default:
            SHOW(write(ends[1], start, 1) > 0 ? *start : -1);
            break;
        }
    }
}
