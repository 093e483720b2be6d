/* The other names that glibc's headers and GCC put in an object file, and that musl lacks. */

/* Defines `name` as a jump to `function`, whatever its arguments. It is weak, in case the stage has
 * the name itself. */
#ifdef __aarch64__
#define JUMP "b "
#else
#define JUMP "jmp "
#endif
#define SAME(name, function)                                                                       \
    __attribute__((weak, naked)) void name(void)                                                   \
    {                                                                                              \
        __asm__(JUMP #function);                                                                   \
    }

/* The headers pick a version of these by the C standard. */
#define BY_STANDARD(function)                                                                      \
    SAME(__isoc99_##function, function) SAME(__isoc23_##function, function)
BY_STANDARD(sscanf)
BY_STANDARD(vsscanf)
BY_STANDARD(fscanf)
BY_STANDARD(vfscanf)
BY_STANDARD(scanf)
BY_STANDARD(swscanf)
BY_STANDARD(strtol)
BY_STANDARD(strtoll)
BY_STANDARD(strtoul)
BY_STANDARD(strtoull)
BY_STANDARD(strtoimax)
BY_STANDARD(strtoumax)
BY_STANDARD(wcstol)
BY_STANDARD(wcstoul)

/* _FILE_OFFSET_BITS=64 picks these, which on a 64-bit processor are no different. */
#define LARGE_FILE(function) SAME(function##64, function)
LARGE_FILE(fopen)
LARGE_FILE(freopen)
LARGE_FILE(fseeko)
LARGE_FILE(ftello)
LARGE_FILE(fgetpos)
LARGE_FILE(fsetpos)
LARGE_FILE(tmpfile)
LARGE_FILE(mkstemp)
LARGE_FILE(open)
LARGE_FILE(openat)
LARGE_FILE(fcntl)
LARGE_FILE(lseek)
LARGE_FILE(pread)
LARGE_FILE(pwrite)
LARGE_FILE(ftruncate)
LARGE_FILE(posix_fallocate)
LARGE_FILE(stat)
LARGE_FILE(fstat)
LARGE_FILE(fstatat)
LARGE_FILE(lstat)
LARGE_FILE(readdir)
LARGE_FILE(mmap)

SAME(__open_2, open)
SAME(__open64_2, open)

/* No destructor of a static or thread-local object ever runs, so its registration is ignored. */
__attribute__((weak)) const char __dso_handle;

__attribute__((weak)) int __cxa_thread_atexit(void (*destructor)(void *), void *object, void *dso)
{
    (void)destructor, (void)object, (void)dso;
    return 0;
}

__attribute__((weak)) const char __libc_single_threaded = 1;
