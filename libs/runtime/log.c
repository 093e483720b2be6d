#include "runtime.h"
#include <stdarg.h>
#include <stdio.h>

void rt_log(const char *text, size_t len)
{
    struct abi_header header = {.event = ABI_EVENT_LOG, .conn = rt_control.stage};
    header.len = len < ABI_MAX_LOG ? (uint32_t)len : ABI_MAX_LOG;
    rt_outbox_put(header, text);
}

void fwp_log(const char *format, ...)
{
    char line[ABI_MAX_LOG + 1];
    va_list arguments;
    va_start(arguments, format);
    int len = vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    if (len >= 0)
        rt_log(line, (size_t)len);
}
