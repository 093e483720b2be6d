/* Standard output, and the state that musl's stdio expects start-up code to have made. stdout and
 * stderr are one stream, which sends each line to the log. */
#include "libc_private.h"
#include "pthread_impl.h"
#include "stdio_impl.h"

struct __libc __libc = {.page_size = ABI_PAGE};
struct pthread rt_thread = {.tid = 1, .locale = &__libc.global_locale};

static char line[ABI_MAX_LOG];
static size_t line_len;
static unsigned char buffer[ABI_MAX_LOG];

void rt_write_output(const void *text, size_t len)
{
    for (const char *at = text; len--; at++) {
        if (*at == '\n') {
            rt_log(line, line_len);
            line_len = 0;
        } else if (line_len < sizeof line) {
            line[line_len++] = *at;
        }
    }
}

/* musl's write callback: takes what the stream has buffered, and then `text`. */
static size_t write_log(FILE *stream, const unsigned char *text, size_t len)
{
    rt_write_output(stream->wbase, (size_t)(stream->wpos - stream->wbase));
    rt_write_output(text, len);
    /* On an unbuffered stream, printf makes the same call as fflush, but with its own buffer. */
    bool is_flush = !text && stream->buf == buffer;
    if (is_flush && line_len)
        rt_write_output("\n", 1);
    stream->wpos = stream->wbase = stream->buf;
    stream->wend = stream->buf + stream->buf_size;
    return len;
}

static off_t refuse_seek(FILE *stream, off_t offset, int whence)
{
    (void)stream, (void)offset, (void)whence;
    errno = ESPIPE;
    return -1;
}

static int stay_open(FILE *stream)
{
    (void)stream;
    return 0;
}

#undef stdout
#undef stderr
FILE __stdout_FILE = {.flags = F_PERM | F_NORD,
                      .fd = 1,
                      .buf = buffer,
                      .buf_size = sizeof buffer,
                      .lbf = '\n',
                      .lock = -1,
                      .write = write_log,
                      .seek = refuse_seek,
                      .close = stay_open};
extern FILE __stderr_FILE __attribute__((alias("__stdout_FILE")));
FILE *const stdout = &__stdout_FILE, *const stderr = &__stdout_FILE;
FILE *volatile __stdout_used = &__stdout_FILE; /* for fflush(NULL) */

/* musl's own fputc can wake another thread, which would bring system calls into every image. */
int fputc(int c, FILE *stream)
{
    return putc_unlocked(c, stream);
}

int putchar(int c)
{
    return fputc(c, stdout);
}

/* musl's internal locks. A guest has one thread, so they do nothing. */

int __lockfile(FILE *stream)
{
    (void)stream;
    return 0;
}

void __unlockfile(FILE *stream)
{
    (void)stream;
}

void __lock(volatile int *lock)
{
    (void)lock;
}

void __unlock(volatile int *lock)
{
    (void)lock;
}
