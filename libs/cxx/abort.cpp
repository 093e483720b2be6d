/* How libc++ and libc++abi report a fatal error, such as an exception that nothing caught. */
#include <__verbose_abort>
#include <cstdarg>
#include <cstdio>
#include <fwp.h>

[[noreturn]] static void fail(const char *format, va_list arguments)
{
    char line[512];
    std::vsnprintf(line, sizeof line, format, arguments);
    fwp_fail("%s", line);
}

extern "C" [[noreturn]] void __abort_message(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fail(format, arguments);
}

void std::__libcpp_verbose_abort(const char *format, ...) noexcept
{
    va_list arguments;
    va_start(arguments, format);
    fail(format, arguments);
}
