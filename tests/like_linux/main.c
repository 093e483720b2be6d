/* `cases NAME [ARGUMENT]` runs a case. With no arguments, this is a server that reads those words
 * from a client and prints to the client. A first word that is a path is executed. */
#include "cases.h"

const char *argument = "";
char buffer[1 << 16];

static struct {
    const char *name;
    void (*run)(void);
} cases[128];
static size_t case_count;

void add_case(const char *name, void (*run)(void))
{
    cases[case_count].name = name;
    cases[case_count++].run = run;
}

long show(int line, const char *expression, long value)
{
    if (value == -1 && errno)
        printf("%d: %s fails: %s\n", line, expression, strerror(errno));
    else
        printf("%d: %s = %ld\n", line, expression, value);
    return value;
}

const char *read_text(int fd)
{
    static char text[256];
    ssize_t length = read(fd, text, sizeof text - 1);
    if (length < 0)
        return strerror(errno);
    for (ssize_t i = 0; i < length; i++)
        text[i] = text[i] ? text[i] : '_';
    text[length] = 0;
    return text;
}

int ready(int fd)
{
    struct pollfd entry = {fd, POLLIN | POLLOUT | POLLPRI | POLLRDHUP, 0};
    poll(&entry, 1, 0);
    return entry.revents;
}

int await(int fd, int events)
{
    poll(&(struct pollfd){fd, events, 0}, 1, 5000);
    return ready(fd);
}

void sleep_ms(long ms)
{
    usleep(ms * 1000);
}

long now_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

pthread_t start(void *(*run)(void *), long value)
{
    pthread_t thread;
    if (pthread_create(&thread, NULL, run, (void *)value))
        abort();
    return thread;
}

long join(pthread_t thread)
{
    void *result;
    pthread_join(thread, &result);
    return (long)result;
}

void handle(int signal, void (*handler)(int, siginfo_t *, void *), int flags)
{
    struct sigaction action = {.sa_sigaction = handler, .sa_flags = SA_SIGINFO | flags};
    sigaction(signal, &action, NULL);
}

long draw(long limit)
{
    static unsigned short state[3];
    if (!state[0] && !state[1] && !state[2])
        state[1] = atoi(argument), state[2] = 0x5eed;
    return nrand48(state) % limit;
}

/* Waits for a client, makes it the standard output, and reads its line of words. */
static void serve(char **words, size_t room)
{
    static char line[4096];
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(8000)};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (void *)&address, sizeof address) || listen(listener, 1))
        abort();
    int client = accept(listener, NULL, NULL);
    if (recv(client, line, sizeof line - 1, MSG_WAITALL) <= 0)
        abort();
    dup2(client, STDOUT_FILENO);
    dup2(client, STDERR_FILENO);
    close(client);
    close(listener);
    words[0] = strtok(line, " ");
    for (size_t i = 1; i < room - 1; i++)
        words[i] = strtok(NULL, " ");
}

int main(int count, char **arguments)
{
    char *received[16] = {0}, **words = arguments + 1;
    if (count == 1)
        serve(words = received, COUNT(received));
    if (words[0][0] == '/')
        return execv(words[0], words);
    argument = words[1] ? words[1] : "";
    setvbuf(stdout, NULL, _IOLBF, 0);
    umask(022);
    for (size_t i = 0; i < case_count; i++) {
        if (!strcmp(cases[i].name, words[0])) {
            cases[i].run();
            puts("the end");
        }
    }
    return 0;
}
