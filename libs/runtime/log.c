/* Sends lines to the host for `edgectl logs`, including the last line before a deliberate crash. */
#include "runtime.h"
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void rt_log(const char *text, size_t len)
{
    struct abi_header header = {.event = ABI_EVENT_LOG, .conn = rt_control.stage};
    header.len = len < ABI_MAX_LOG ? (uint32_t)len : ABI_MAX_LOG;
    rt_outbox_put(header, text);
}

static void log_formatted(const char *format, va_list arguments)
{
    char line[ABI_MAX_LOG + 1];
    int len = vsnprintf(line, sizeof line, format, arguments);
    if (len >= 0)
        rt_log(line, (size_t)len);
}

void rt_crash(const char *why)
{
    rt_log(why, strlen(why));
    platform_abort();
}

void fwp_log(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    log_formatted(format, arguments);
    va_end(arguments);
}

void fwp_fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    log_formatted(format, arguments);
    va_end(arguments);
    platform_abort();
}
