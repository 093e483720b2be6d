/* A board's stdio: the least that musl's printf and scanf code needs around it. stdout and stderr
 * are one stream, which sends each line to the log. */
#include "runtime.h"
#include "stdio_impl.h"
#include <errno.h>
#include <string.h>
#include <wchar.h>

static char line[ABI_MAX_LOG];
static size_t line_len;

static void add_to_line(const unsigned char *text, size_t len)
{
    for (size_t i = 0; i < len; i++) {
        if (text[i] != '\n' && line_len < sizeof line)
            line[line_len++] = (char)text[i];
        if (text[i] == '\n') {
            rt_log(line, line_len);
            line_len = 0;
        }
    }
}

/* musl's write callback: takes what the stream has buffered, and then `text`. */
static size_t write_log(FILE *stream, const unsigned char *text, size_t len)
{
    add_to_line(stream->wbase, (size_t)(stream->wpos - stream->wbase));
    add_to_line(text, len);
    stream->wpos = stream->wbase = stream->buf;
    stream->wend = stream->buf + stream->buf_size;
    return len;
}

#undef stdout
#undef stderr
static unsigned char no_buffer[1]; /* musl flushes only a stream whose buffer has an address */
FILE __stdout_FILE = {
    .flags = F_NORD, .buf = no_buffer, .write = write_log, .lock = -1, .lbf = EOF};
extern FILE __stderr_FILE __attribute__((alias("__stdout_FILE")));
FILE *const stdout = &__stdout_FILE, *const stderr = &__stdout_FILE;

int fputc(int c, FILE *stream)
{
    unsigned char byte = (unsigned char)c;
    return fwrite(&byte, 1, 1, stream) ? byte : EOF;
}

int putchar(int c)
{
    return fputc(c, stdout);
}

int fflush(FILE *stream)
{
    (void)stream;
    if (line_len)
        add_to_line((const unsigned char *)"\n", 1);
    return 0;
}

/* A guest has one thread, so no stream is ever locked; and one locale, in which text is ASCII. */

int __lockfile(FILE *stream)
{
    (void)stream;
    return 0;
}

void __unlockfile(FILE *stream)
{
    (void)stream;
}

int wctomb(char *out, wchar_t wide)
{
    *out = (char)wide;
    if ((unsigned)wide < 128)
        return 1;
    errno = EILSEQ;
    return -1;
}

size_t mbrtowc(wchar_t *out, const char *text, size_t len, mbstate_t *state)
{
    (void)len, (void)state;
    *out = *text;
    if ((unsigned char)*text < 128)
        return *text ? 1 : 0;
    errno = EILSEQ;
    return (size_t)-1;
}

int mbsinit(const mbstate_t *state)
{
    (void)state;
    return 1;
}

char *strerror(int number)
{
    switch (number) {
    case ENOMEM:
        return "Out of memory";
    case ERANGE:
        return "Result out of range";
    case EINVAL:
        return "Invalid argument";
    default:
        return "Unknown error";
    }
}
