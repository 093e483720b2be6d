/* Cases for a folder that outlasts the program. They use whatever an earlier run has left there. */
#include "cases.h"
#include <sys/sendfile.h>

#define FILES 3
#define SPAN 300000

static unsigned sum_of(const char *bytes, long length)
{
    unsigned sum = 0;
    for (long i = 0; i < length; i++)
        sum = sum * 31 + bytes[i];
    return sum;
}

static void list_folder(const char *folder)
{
    struct dirent **entries;
    int count = scandir(folder, &entries, NULL, alphasort);
    for (int i = 0; i < count; i++) {
        char path[PATH_MAX];
        struct stat status;
        if (entries[i]->d_name[0] == '.')
            continue;
        snprintf(path, sizeof path, "%s/%s", folder, entries[i]->d_name);
        lstat(path, &status);
        printf("%s %o", path, status.st_mode);
        if (S_ISDIR(status.st_mode)) {
            puts("");
            list_folder(path);
            continue;
        }
        long length = readlink(path, buffer, sizeof buffer);
        unsigned sum = sum_of(buffer, length);
        int fd = open(path, O_RDONLY | O_NOFOLLOW);
        while ((length = read(fd, buffer, sizeof buffer)) > 0)
            sum = sum * 7 + sum_of(buffer, length);
        close(fd);
        /* Only a time that the program has set is the same in two runs. */
        long time = status.st_mtime < SPAN ? status.st_mtime + status.st_mtim.tv_nsec : -1;
        printf(" %ld %ld %ld %u\n", (long)status.st_size, (long)status.st_nlink, time, sum);
    }
}

CASE(list_files)
{
    list_folder(".");
}

/* An offset, which is often at or next to a page's start. */
static long any_offset(void)
{
    long page = draw(SPAN / PAGE) * PAGE;
    long within = draw(PAGE);
    return page + PICK(0, 0, 1, PAGE - 1, within);
}

static void write_by_mapping(int fd, long offset, int byte)
{
    long size = lseek(fd, 0, SEEK_END);
    char *mapped = size ? mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0) : NULL;
    if (mapped) {
        mapped[offset % size] = byte;
        SHOW(sum_of(mapped, size));
        munmap(mapped, size);
    }
}

/* Few calls, so that many of them meet blocks that are not in memory yet. */
CASE(random_block_calls)
{
    char names[FILES][3] = {"f0", "f1", "f2"};
    int fds[FILES];
    for (int i = 0; i < FILES; i++)
        fds[i] = open(names[i], O_RDWR | O_CREAT, 0666);
    for (int step = 0; step < 25; step++) {
        int index = draw(FILES), fd = fds[index], other = fds[(index + 1) % FILES];
        off_t offset = any_offset();
        long length = 1 + any_offset() % (sizeof buffer - 1);
        struct iovec halves[] = {{buffer, length / 2}, {buffer + length / 2, length - length / 2}};
        memset(buffer, 1 + draw(255), length);
        switch (draw(14)) {
        case 0 ... 2:
            SHOW(pwrite(fd, buffer, length, offset));
            break;
        case 3:
            SHOW(pwritev(fd, halves, 2, offset));
            break;
        case 4 ... 5:
            lseek(fd, offset, SEEK_SET);
            SHOW(sum_of(buffer, SHOW(readv(fd, halves, 2))));
            SHOW(lseek(fd, 0, SEEK_CUR));
            break;
        case 6:
            SHOW(ftruncate(fd, offset));
            break;
        case 7:
            SHOW(fallocate(fd, PICK(0, FALLOC_FL_KEEP_SIZE), offset, length));
            break;
        case 8:
            lseek(other, any_offset(), SEEK_SET);
            SHOW(sendfile(other, fd, &offset, length));
            break;
        case 9:
            write_by_mapping(fd, offset, buffer[0]);
            break;
        case 10:
            SHOW(fchmod(fd, 0600 | length % 0100));
            break;
        case 11:
            SHOW(draw(4) ? fsync(fd) : rename(names[index], names[(index + 1) % FILES]));
            break;
        default:
            sleep_ms(1); /* which lets a commit begin */
            break;
        }
    }
    SHOW(futimens(fds[0], (struct timespec[]){{0, 0}, {draw(SPAN), 7}}));
}
