/* The address space. */
#include "cases.h"

#define READ_WRITE (PROT_READ | PROT_WRITE)
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)

static sigjmp_buf escape;

static void leave(int signal, siginfo_t *info, void *context)
{
    (void)context;
    siglongjmp(escape, signal * 100 + info->si_code);
}

static char *map(size_t length, int rights)
{
    return mmap(NULL, length, rights, ANONYMOUS | MAP_NORESERVE, -1, 0);
}

/* 0 if the access works, or else the signal and its code. `right` is one PROT_ bit. */
static int try(volatile char *address, int right)
{
    handle(SIGSEGV, leave, 0);
    int fault = sigsetjmp(escape, 1);
    if (!fault && right == PROT_EXEC)
        ((void (*)(void))address)();
    else if (!fault && right == PROT_WRITE)
        *address = 1;
    else if (!fault)
        (void)*address;
    return fault;
}

CASE(mapping)
{
    char *pages = memset(map(4 * PAGE, READ_WRITE), 9, 4 * PAGE);
    SHOW(map(0, READ_WRITE));
    SHOW(map(1L << 60, READ_WRITE));
    SHOW(mmap(NULL, PAGE, PROT_READ, MAP_ANONYMOUS, -1, 0));
    SHOW(mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, 40, 0));
    SHOW(mmap(pages + 1, PAGE, PROT_READ, ANONYMOUS | MAP_FIXED, -1, 0));
    SHOW(mmap(pages, PAGE, PROT_READ, ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0));
    SHOW(mmap(pages, PAGE, PROT_READ, ANONYMOUS | MAP_FIXED, -1, 0) == pages);
    SHOW(munmap(pages + PAGE, PAGE) + munmap(pages + PAGE, PAGE));
    SHOW(munmap(pages + 1, PAGE));
    SHOW(mprotect(pages, 3 * PAGE, PROT_READ));
    SHOW(msync(pages, 3 * PAGE, MS_ASYNC));
    SHOW(mincore(pages + PAGE, PAGE, (void *)buffer));
    SHOW(write(eventfd(0, 0), pages + PAGE, 8));
    SHOW(mmap(pages + PAGE, PAGE, PROT_READ, ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) != MAP_FAILED);
    SHOW(madvise(pages + 2 * PAGE, PAGE, MADV_DONTNEED));
    SHOW(madvise(pages, PAGE, 999));
    printf("%d %d %d %d\n", pages[0], pages[PAGE], pages[2 * PAGE], pages[3 * PAGE]);
    SHOW((uintptr_t)mmap(NULL, PAGE, PROT_READ, ANONYMOUS | MAP_32BIT, -1, 0) >> 31);
    char *shared = mmap(NULL, PAGE, READ_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    *shared = 5;
    SHOW(madvise(shared, PAGE, MADV_DONTNEED) ?: *shared);

    char *end = (char *)((syscall(SYS_brk, 0) + PAGE) & -PAGE);
    for (int round = 0; round < 2; round++) {
        SHOW((char *)syscall(SYS_brk, end + PAGE) - end);
        SHOW(end[9]++);
        SHOW((char *)syscall(SYS_brk, end) - end);
    }
}

/* Under the layer these pages are the snapshot's, where the other cases use fresh ones. */
static char early[4 * PAGE] __attribute__((aligned(PAGE)));

__attribute__((constructor)) static void fill_early(void)
{
    memset(early, 9, sizeof early);
}

CASE(pages_from_before_the_snapshot)
{
    SHOW(madvise(early + PAGE, PAGE, MADV_DONTNEED));
    SHOW(mmap(early + 2 * PAGE, PAGE, READ_WRITE, ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED);
    SHOW(mprotect(early + 3 * PAGE, PAGE, PROT_READ));
    for (int page = 0; page < 4; page++) {
        SHOW(early[page * PAGE]);
        SHOW(try(early + page * PAGE, PROT_WRITE));
    }
}

CASE(protections)
{
    int rights[] = {PROT_NONE, PROT_READ, READ_WRITE, PROT_READ | PROT_EXEC,
                    READ_WRITE | PROT_EXEC};
    char *pages = map(3 * PAGE, READ_WRITE), *page = pages + PAGE;
    *page = 0xc3; /* ret */
    for (size_t i = 0; i < 2 * COUNT(rights); i++) {
        SHOW(mprotect(page, PAGE, rights[i % COUNT(rights)]));
        SHOW(try(page, PROT_READ));
        SHOW(try(page + 1, PROT_WRITE));
        SHOW(try(page, PROT_EXEC));
        SHOW(try(page - 1, PROT_WRITE) + try(page + PAGE, PROT_WRITE));
        SHOW(syscall(SYS_getcwd, page + 8, 2000) > 0);
    }
    SHOW(try((char *)"constant", PROT_WRITE));
    SHOW(try(NULL, PROT_EXEC));
}

CASE(a_terabyte_is_reserved)
{
    char *all = map(1L << 40, PROT_NONE);
    for (long offset = 0; offset < 1L << 40; offset += 200L << 30) {
        SHOW(try(all + offset, PROT_READ));
        SHOW(mprotect(all + offset, 1 << 20, READ_WRITE));
        SHOW(all[offset + 5]++);
        SHOW(try(all + offset + (1 << 20), PROT_READ));
    }
    SHOW(madvise(all, 1L << 40, MADV_DONTNEED));
    SHOW(all[5]++);
    SHOW(munmap(all, 1L << 40));
    SHOW(map(1L << 30, READ_WRITE)[5]);
}

CASE(generated_code)
{
    char *code = map(PAGE, READ_WRITE | PROT_EXEC);
    memcpy(code, "\xb8\0\0\0\0\x0f\x05\xc3", 8); /* mov eax, NUMBER; syscall; ret */
    code[1] = SYS_getpid;
    SHOW(((long (*)(void))code)() == getpid());
    code[1] = SYS_getuid;
    SHOW(((long (*)(void))code)() == getuid());
}

CASE(remapping)
{
    char *pages = memset(map(4 * PAGE, READ_WRITE), 9, 4 * PAGE);
    mprotect(pages + 3 * PAGE, PAGE, PROT_READ);
    SHOW(mremap(pages, 4 * PAGE, 8 * PAGE, MREMAP_MAYMOVE));
    SHOW(mremap(pages, 3 * PAGE, 4 * PAGE, 0));
    SHOW(mremap(pages, 3 * PAGE, 2 * PAGE, 0) == pages);
    SHOW(mremap(pages, 2 * PAGE, 3 * PAGE, 0) == pages);
    char *moved = mremap(pages, 3 * PAGE, 64 << 20, MREMAP_MAYMOVE), *target = map(PAGE, PROT_NONE);
    printf("%d %d %d\n", moved[PAGE], moved[2 * PAGE], moved[(64 << 20) - 1]);
    SHOW(mremap(moved, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, target) == target);
    SHOW(*target);
    SHOW(msync(moved, PAGE, MS_ASYNC));
}

CASE(mapped_files)
{
    int fd = open("a", O_RDWR | O_CREAT, 0666), reader = open("a", O_RDONLY);
    write(fd, "0123456789", 10);
    SHOW(mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, reader, 0));
    SHOW(mprotect(mmap(NULL, PAGE, PROT_READ, MAP_SHARED, reader, 0), PAGE, READ_WRITE));
    SHOW(mmap(NULL, PAGE, PROT_READ, MAP_SHARED, open(".", O_RDONLY), 0));
    char *private = mmap(NULL, PAGE, READ_WRITE, MAP_PRIVATE, reader, 0);
    char *view = mmap(NULL, PAGE, PROT_READ, MAP_SHARED, fd, 0);
    char *shared = mmap(NULL, 3 * PAGE, READ_WRITE, MAP_SHARED, fd, 0);
    private[0] = 'p', shared[1] = 's';
    pwrite(fd, "w", 1, 2);
    SHOW(msync(shared, PAGE, MS_SYNC));
    printf("%s %s %s\n", private, shared, view);
    shared[3] = 'S';
    SHOW(munmap(view, PAGE));
    SHOW_TEXT(read_text(reader));
    SHOW(madvise(private, PAGE, MADV_DONTNEED));
    SHOW_TEXT(private);
    SHOW(ftruncate(fd, 2 * PAGE));
    shared[PAGE] = 'x';
    SHOW(mprotect(shared, 3 * PAGE, PROT_NONE) + munmap(shared, 3 * PAGE));
    SHOW(pread(reader, buffer, 1, PAGE) ? *buffer : 0);
    unlink("a"), close(fd), close(reader);
    SHOW(madvise(private, PAGE, MADV_DONTNEED));
    SHOW_TEXT(private);
}

/* The layer maps a large file of the image where it lies, without copying it. */
CASE(a_large_mapped_file)
{
    strcpy(strrchr(realpath("/proc/self/exe", buffer), '/'), "/large");
    int fd = open(buffer, O_RDONLY);
    long size = lseek(fd, 0, SEEK_END), sum = 0;
    char *bytes = mmap(NULL, size, PROT_READ, MAP_PRIVATE, fd, 0);
    for (long i = 0; i < (size | (PAGE - 1)); i++) /* to the end of the last page */
        sum = sum * 31 % 1000003 + bytes[i];
    SHOW(sum);
    SHOW(try(bytes, PROT_WRITE));
    SHOW(pwrite(open("copy", O_WRONLY | O_CREAT, 0666), bytes, size, 0));
    SHOW(madvise(bytes, size, MADV_RANDOM) + munmap(bytes, size));
}
