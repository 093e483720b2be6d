/* The functions that glibc's headers call in code that was compiled with _FORTIFY_SOURCE. Each is a
 * standard function with one more argument, `room`: the size of the destination, as far as the
 * compiler knew it. An overflow is a crash. */
#define _GNU_SOURCE
#include <fwp.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <wchar.h>

/* Weak, in case the stage has some of these itself. */
#pragma clang attribute push(__attribute__((weak)), apply_to = function)

void __chk_fail(void)
{
    fwp_fail("a buffer overflowed, in code that was compiled with _FORTIFY_SOURCE");
}

#define NEED(size) ((size) <= room ? (void)0 : __chk_fail())
#define LIST(...) __VA_ARGS__
/* Defines the checked form of a function that writes `size` bytes or wide characters. */
#define CHECKED(type, name, parameters, arguments, size)                                           \
    type __##name##_chk(LIST parameters, size_t room)                                              \
    {                                                                                              \
        NEED(size);                                                                                \
        return name arguments;                                                                     \
    }

/* clang-format off */
CHECKED(void *, memcpy, (void *to, const void *from, size_t n), (to, from, n), n)
CHECKED(void *, mempcpy, (void *to, const void *from, size_t n), (to, from, n), n)
CHECKED(void *, memmove, (void *to, const void *from, size_t n), (to, from, n), n)
CHECKED(void *, memset, (void *to, int byte, size_t n), (to, byte, n), n)
CHECKED(char *, strcpy, (char *to, const char *from), (to, from), strlen(from) + 1)
CHECKED(char *, stpcpy, (char *to, const char *from), (to, from), strlen(from) + 1)
CHECKED(char *, strncpy, (char *to, const char *from, size_t n), (to, from, n), n)
CHECKED(char *, stpncpy, (char *to, const char *from, size_t n), (to, from, n), n)
CHECKED(size_t, strlcpy, (char *to, const char *from, size_t n), (to, from, n), n)
CHECKED(size_t, strlcat, (char *to, const char *from, size_t n), (to, from, n), n)
CHECKED(char *, strcat, (char *to, const char *from), (to, from), strlen(to) + strlen(from) + 1)
CHECKED(char *, strncat, (char *to, const char *from, size_t n), (to, from, n),
        strlen(to) + strnlen(from, n) + 1)
CHECKED(wchar_t *, wmemcpy, (wchar_t *to, const wchar_t *from, size_t n), (to, from, n), n)
CHECKED(wchar_t *, wmemmove, (wchar_t *to, const wchar_t *from, size_t n), (to, from, n), n)
CHECKED(wchar_t *, wmemset, (wchar_t *to, wchar_t c, size_t n), (to, c, n), n)
CHECKED(wchar_t *, wcscpy, (wchar_t *to, const wchar_t *from), (to, from), wcslen(from) + 1)
CHECKED(wchar_t *, wcsncpy, (wchar_t *to, const wchar_t *from, size_t n), (to, from, n), n)
CHECKED(size_t, mbstowcs, (wchar_t *to, const char *from, size_t n), (to, from, n), n)
CHECKED(size_t, wcstombs, (char *to, const wchar_t *from, size_t n), (to, from, n), n)
CHECKED(ssize_t, read, (int file, void *to, size_t n), (file, to, n), n)
/* clang-format on */

void __explicit_bzero_chk(void *to, size_t n, size_t room)
{
    NEED(n);
    explicit_bzero(to, n);
}

char *__fgets_chk(char *to, size_t room, int n, FILE *file)
{
    NEED(n > 0 ? (size_t)n : 0);
    return fgets(to, n, file);
}

size_t __fread_chk(void *to, size_t room, size_t size, size_t count, FILE *file)
{
    size_t total;
    NEED(__builtin_mul_overflow(size, count, &total) ? SIZE_MAX : total);
    return fread(to, size, count, file);
}

void __longjmp_chk(jmp_buf target, int value)
{
    longjmp(target, value);
}

/* The printf family also gets a `flag` that asks for checks of the format, which are not made. */
#pragma clang diagnostic ignored "-Wunused-parameter"

int __vsprintf_chk(char *to, int flag, size_t room, const char *format, va_list arguments)
{
    int len = vsnprintf(to, room < INT32_MAX ? room : INT32_MAX, format, arguments);
    NEED(len < 0 ? 0 : (size_t)len + 1);
    return len;
}

int __vsnprintf_chk(char *to, size_t n, int flag, size_t room, const char *format,
                    va_list arguments)
{
    NEED(n);
    return vsnprintf(to, n, format, arguments);
}

int __vfprintf_chk(FILE *file, int flag, const char *format, va_list arguments)
{
    return vfprintf(file, format, arguments);
}

int __vprintf_chk(int flag, const char *format, va_list arguments)
{
    return vprintf(format, arguments);
}

int __vasprintf_chk(char **to, int flag, const char *format, va_list arguments)
{
    return vasprintf(to, format, arguments);
}

/* Defines a function of variable arguments, from the one that takes a va_list. */
#define VARIADIC(name, parameters, leading)                                                        \
    int __##name##_chk(LIST parameters, const char *format, ...)                                   \
    {                                                                                              \
        va_list arguments;                                                                         \
        va_start(arguments, format);                                                               \
        int result = __v##name##_chk(LIST leading, format, arguments);                             \
        va_end(arguments);                                                                         \
        return result;                                                                             \
    }

/* clang-format off */
VARIADIC(sprintf, (char *to, int flag, size_t room), (to, flag, room))
VARIADIC(snprintf, (char *to, size_t n, int flag, size_t room), (to, n, flag, room))
VARIADIC(fprintf, (FILE *file, int flag), (file, flag))
VARIADIC(printf, (int flag), (flag))
VARIADIC(asprintf, (char **to, int flag), (to, flag))
/* clang-format on */

#pragma clang attribute pop
