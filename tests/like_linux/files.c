/* Files, folders and paths. */
#include "cases.h"
#include <sys/file.h>
#include <sys/inotify.h>
#include <sys/sendfile.h>

static int make(const char *path, const char *text)
{
    int fd = open(path, O_RDWR | O_CREAT | O_TRUNC, 0666);
    pwrite(fd, text, strlen(text), 0);
    return fd;
}

static struct stat status(const char *path)
{
    struct stat found = {0};
    lstat(path, &found);
    return found;
}

static void list(const char *path)
{
    struct dirent **entries;
    for (int i = 0, count = scandir(path, &entries, NULL, alphasort); i < count; i++)
        printf("%s has %s, of type %d\n", path, entries[i]->d_name, entries[i]->d_type);
}

CASE(reading_and_writing)
{
    int fd = make("a", "hello, world");
    SHOW_TEXT(read_text(fd));
    SHOW(read(fd, buffer, 1));
    SHOW(lseek(fd, -5, SEEK_END));
    SHOW(lseek(fd, -50, SEEK_CUR));
    SHOW(lseek(fd, 0, 77));
    SHOW(pwrite(fd, "far", 3, 20));
    SHOW_TEXT(read_text(fd));
    SHOW(pread(fd, buffer, 1, -1));
    SHOW(pread(fd, buffer, 1, 1L << 40));
    SHOW(ftruncate(fd, 3));
    SHOW(write(fd, "x", 1));
    SHOW(ftruncate(fd, -1));
    SHOW(posix_fallocate(fd, 0, 30));
    SHOW_TEXT(read_text(open("a", O_RDONLY)));
    struct iovec parts[] = {{"ab", 2}, {NULL, 0}, {"cd", 2}}, into[] = {{buffer, 1}, {buffer, 9}};
    int appender = open("a", O_WRONLY | O_APPEND);
    SHOW(writev(appender, parts, 3));
    SHOW(lseek(appender, 0, SEEK_CUR));
    SHOW(preadv(fd, into, 2, 30));
    SHOW_TEXT(buffer);
    SHOW(read(appender, buffer, 1));
    SHOW(write(open("a", O_RDONLY), "x", 1));
    SHOW(ftruncate(open("a", O_RDONLY), 0));
    SHOW(read(open("a", O_PATH), buffer, 1));
    SHOW(pread(fd, (void *)8, 1, 0));
    SHOW(fsync(fd) + fdatasync(fd) + flock(fd, LOCK_EX));
    struct flock lock = {.l_type = F_WRLCK};
    SHOW(fcntl(fd, F_SETLK, &lock) + fcntl(fd, F_GETLK, &lock));
    SHOW(lock.l_type);
    off_t offset = 1;
    SHOW(sendfile(make("b", ""), fd, &offset, 1000));
    SHOW(offset);
    SHOW_TEXT(read_text(open("b", O_RDONLY)));
}

CASE(opening)
{
    make("file", "text");
    mkdir("folder", 0777);
    symlink("file", "link");
    symlink("missing", "dangling");
    symlink("loop", "loop");
    const char *paths[] = {"file",     "file/", "file/x", "folder", "folder/.", "link", "link/",
                           "dangling", "loop",  "new/",   "no/new", "",         "new"};
    int flags[] = {O_RDONLY, O_WRONLY,         O_DIRECTORY, O_NOFOLLOW, O_PATH | O_NOFOLLOW,
                   O_TRUNC,  O_CREAT | O_EXCL, O_CREAT};
    for (size_t i = 0; i < COUNT(paths); i++) {
        for (size_t j = 0; j < COUNT(flags); j++) {
            printf("%s, %#o: ", paths[i], flags[j]);
            close(SHOW(open(paths[i], flags[j], 0666)));
        }
    }
    list(".");
    SHOW(open(memset(buffer, 'a', 256), O_RDONLY));
    SHOW(syscall(SYS_open, 0, O_RDONLY));
    SHOW(openat(99, "file", O_RDONLY));
    SHOW(openat(open("file", O_RDONLY), "x", O_RDONLY));
    SHOW(openat(open("folder", O_PATH), "../file", O_RDONLY));
}

CASE(folders)
{
    SHOW(mkdir("a", 0777) + mkdir("a/b/", 0700) + mkdir("c", 0777));
    int fd = make("a/file", "kept");
    SHOW(link("a/file", "twin"));
    SHOW(status("twin").st_nlink);
    SHOW(status("twin").st_ino == status("a/file").st_ino);
    SHOW(rmdir("a"));
    SHOW(unlink("a"));
    SHOW(rename("a", "a/b/inside"));
    SHOW(rename("c", "a"));
    SHOW(rename("a/b", "a"));
    SHOW(rename("a/file", "a"));
    SHOW(rename("twin/", "other"));
    SHOW(rename("a/", "c/"));
    list("c");
    SHOW(unlink("twin") + unlink("c/file"));
    SHOW_TEXT(read_text(fd));
    SHOW(chdir("c/b"));
    SHOW_TEXT(strstr(getcwd(buffer, PATH_MAX), "/c/b"));
    SHOW(syscall(SYS_getcwd, buffer, 2));
    SHOW(rmdir("../b"));
    SHOW(syscall(SYS_getcwd, buffer, PATH_MAX));
    SHOW(mkdir("x", 0777));
    SHOW(chdir(".."));

    for (int i = 0; i < 3000; i++) {
        sprintf(buffer, "a name that is long enough to need several reads, %d", i);
        close(make(buffer, ""));
    }
    DIR *folder = opendir(".");
    int removed = 0;
    for (struct dirent *entry; (entry = readdir(folder));)
        removed += unlink(entry->d_name) == 0;
    SHOW(removed);
    list(".");
}

CASE(attributes)
{
    int fd = make("a", "12345");
    symlink("a", "link");
    SHOW(status("a").st_mode);
    SHOW(status("link").st_mode);
    SHOW(status("link").st_size);
    SHOW(labs(status("a").st_mtime - time(NULL)) < 60);
    SHOW(access("a", X_OK));
    SHOW(chmod("link", 0751) + access("a", R_OK | W_OK | X_OK));
    SHOW(status("a").st_mode);
    SHOW(futimens(fd, (struct timespec[]){{0, UTIME_OMIT}, {1234, 567}}));
    SHOW(status("a").st_mtim.tv_sec * 1000 + status("a").st_mtim.tv_nsec);
    SHOW(utimensat(AT_FDCWD, "a", (struct timespec[]){{0, 0}, {0, -1}}, 0));
    SHOW(umask(077));
    make("private", "");
    SHOW(status("private").st_mode);
    SHOW(readlink("a", buffer, 9));
    SHOW(truncate(".", 0));
    SHOW(truncate("link", 1 << 24));
    SHOW(status("a").st_size);
}

CASE(devices_and_proc)
{
    SHOW(read(open("/dev/null", O_RDONLY), buffer, 9));
    SHOW(write(open("/dev/null", O_WRONLY | O_CREAT | O_TRUNC, 0666), buffer, 9));
    SHOW(read(open("/dev/zero", O_RDONLY), buffer, 9));
    SHOW(write(open("/dev/full", O_WRONLY), buffer, 9));
    SHOW(read(open("/dev/urandom", O_RDONLY), buffer, 999));
    SHOW(status("/dev/null").st_rdev);
    SHOW(isatty(3));
    SHOW(access("/dev/fd/7", F_OK));
    SHOW(access("/dev/fd/8", F_OK));
    SHOW_TEXT(realpath("/proc/self/fd/3", NULL));
    SHOW_TEXT(strrchr(realpath("/proc/self/exe", NULL), '/'));
    SHOW(!strcmp(realpath("/proc/self/cwd", NULL), getcwd(buffer, PATH_MAX)));
    sprintf(buffer, "/proc/%d/stat", getpid());
    SHOW(atoi(read_text(open(buffer, O_RDONLY))) == getpid());
}

/* Runtimes load a library that they carry in this way. */
CASE(files_without_names)
{
    int fd = memfd_create("name", MFD_CLOEXEC);
    write(fd, "in memory", 9);
    SHOW_TEXT(read_text(open("/proc/self/fd/3", O_RDONLY)));
    fd = SHOW(open(".", O_TMPFILE | O_RDWR, 0600));
    write(fd, "named later", 11);
    SHOW(linkat(AT_FDCWD, "/proc/self/fd/5", AT_FDCWD, "name", AT_SYMLINK_FOLLOW));
    close(fd);
    SHOW_TEXT(read_text(open("name", O_RDONLY)));
}

CASE(watching_files_that_do_not_change)
{
    int fd = SHOW(inotify_init1(IN_NONBLOCK));
    mkdir("a", 0777);
    SHOW(inotify_add_watch(fd, ".", IN_MODIFY));
    SHOW(inotify_add_watch(fd, "a", IN_MODIFY));
    SHOW(inotify_add_watch(fd, "a/..", IN_MODIFY));
    SHOW(inotify_add_watch(fd, "missing", IN_MODIFY));
    SHOW(ready(fd));
    SHOW_TEXT(read_text(fd));
    SHOW(inotify_rm_watch(fd, 2));
    SHOW(inotify_rm_watch(fd, 2));
}
