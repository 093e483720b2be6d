/* An ordinary threaded server, which does whatever a test asks. It listens on TCP and UDP port
 * 8000. A request is a line: a command, then words, of which numbers are hexadecimal. Each gets one
 * line back. With `peek`, `poke`, `call` and `jump`, a client has wholly taken the program over. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

#define PAGE 4096
#define TABLE_PAGES 64
#define MAX_WORDS 8

static unsigned long count, ticks, reseeded;
static _Alignas(PAGE) uint64_t table[TABLE_PAGES * PAGE / 8] = {1};
static uint64_t *wiped; /* MADV_WIPEONFORK */
static _Thread_local sigjmp_buf *volatile on_fault;

static void handle_fault(int number)
{
    if (on_fault)
        siglongjmp(*on_fault, 1);
    signal(number, SIG_DFL);
}

static void reseed(int number)
{
    (void)number;
    usleep(0);
    getrandom(&reseeded, sizeof reseeded, 0);
}

/* Returns 0 if the access faulted. */
static int copy_word(volatile uint64_t *to, volatile uint64_t *from)
{
    sigjmp_buf jump;
    int has_faulted = sigsetjmp(jump, 1);
    on_fault = has_faulted ? NULL : &jump;
    if (!has_faulted)
        *to = *from;
    on_fault = NULL;
    return !has_faulted;
}

/* Counts the words whose complement is `complement`, so that the search leaves no such word. */
static unsigned long scan(uint64_t start, uint64_t len, uint64_t complement)
{
    unsigned long found = 0;
    for (uint64_t page = start, word; page < start + len; page += PAGE)
        if (copy_word(&word, (uint64_t *)page))
            for (int i = 0; i < PAGE / 8; i++)
                found += (((volatile uint64_t *)page)[i] ^ complement) + 1 == 0;
    return found;
}

static double seconds(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static void *tick(void *unused)
{
    for (;; ticks++)
        usleep(10000);
    return unused;
}

/* Sends `text` to a server, and passes on the first of its answer. */
static void dial(int out, const char *host, const char *port, const char *text)
{
    struct addrinfo *found, hints = {.ai_socktype = SOCK_STREAM};
    char answer[100];
    if (getaddrinfo(host, port, &hints, &found)) {
        dprintf(out, "unknown host\n");
        return;
    }
    int sock = socket(found->ai_family, SOCK_STREAM, 0);
    if (connect(sock, found->ai_addr, found->ai_addrlen) || write(sock, text, strlen(text)) < 0)
        dprintf(out, "%s\n", strerrorname_np(errno));
    else
        dprintf(out, "%.*s\n", (int)read(sock, answer, sizeof answer), answer);
    close(sock);
}

/* Jumps to `n[0]` with the rest in rax, rdi, rsi, rdx and r9. If that is not 0, `n[6]` is the
 * flags. */
static void jump(const uint64_t *n)
{
    __asm__ volatile("mov 8(%%rbx), %%rax; mov 16(%%rbx), %%rdi; mov 24(%%rbx), %%rsi;"
                     "mov 32(%%rbx), %%rdx; mov 40(%%rbx), %%r9; sub $128, %%rsp;"
                     "lea 1f(%%rip), %%rcx; push %%rcx; pushq 48(%%rbx); popf; jmp *(%%rbx);"
                     "1: add $128, %%rsp" ::"b"(n)
                     : "rax", "rdi", "rsi", "rdx", "rcx", "r8", "r9", "r10", "r11", "memory");
}

static void answer(int sock, const char *command, char **words, const uint64_t *n)
{
    uint64_t word = 0;
    if (!strcmp(command, "count")) {
        word = ++count;
    } else if (!strcmp(command, "ticks")) {
        word = ticks;
    } else if (!strcmp(command, "table")) {
        word = (uint64_t)table;
    } else if (!strcmp(command, "code")) {
        word = (uint64_t)scan / PAGE * PAGE;
    } else if (!strcmp(command, "wiped")) {
        word = *wiped;
    } else if (!strcmp(command, "reseeded")) {
        word = reseeded;
    } else if (!strcmp(command, "now")) {
        word = (uint64_t)(1000 * seconds((clockid_t)n[0]));
    } else if (!strcmp(command, "text")) {
        word = (uint64_t)strdup(words[0]);
    } else if (!strcmp(command, "call")) {
        long result = syscall((long)n[0], n[1], n[2], n[3], n[4], n[5], n[6]);
        if (result == -1)
            return (void)dprintf(sock, "%s\n", strerrorname_np(errno));
        word = (uint64_t)result;
    } else if (!strcmp(command, "peek") || !strcmp(command, "poke")) {
        word = n[1];
        uint64_t *address = (uint64_t *)n[0];
        if (!(command[1] == 'e' ? copy_word(&word, address) : copy_word(address, &word)))
            return (void)dprintf(sock, "fault\n");
    } else if (!strcmp(command, "fill")) { /* a word in each of so many pages, so far apart */
        for (uint64_t page = 0; page < n[1]; page++)
            *(volatile uint64_t *)(n[0] + page * n[2]) = n[3];
    } else if (!strcmp(command, "scan")) {
        word = scan(n[0], n[1], n[2]);
    } else if (!strcmp(command, "jump")) {
        jump(n);
    } else if (!strcmp(command, "work")) { /* for so many milliseconds, writing to the table */
        for (double end = seconds(CLOCK_MONOTONIC) + (double)n[0] / 1000;
             seconds(CLOCK_MONOTONIC) < end;)
            for (int i = 0; i < 1000; i++)
                ((volatile uint64_t *)table)[++word * 67 % (sizeof table / 8)]++;
    } else if (!strcmp(command, "print")) {
        for (; word < n[0]; word++)
            printf("\033[1m%s\033[0m %lu\n", words[1], word);
    } else if (!strcmp(command, "env")) {
        return (void)dprintf(sock, "%s\n", getenv(words[0]));
    } else if (!strcmp(command, "dial")) {
        return dial(sock, words[0], words[1], words[2]);
    } else if (!strcmp(command, "peer")) {
        struct sockaddr_in6 peer;
        char text[INET6_ADDRSTRLEN];
        getpeername(sock, (void *)&peer, &(socklen_t){sizeof peer});
        inet_ntop(AF_INET6, &peer.sin6_addr, text, sizeof text);
        return (void)dprintf(sock, "%s %d\n", text, ntohs(peer.sin6_port));
    }
    dprintf(sock, "%lx\n", word);
}

static void *serve(void *argument)
{
    int sock = (int)(intptr_t)argument;
    FILE *input = fdopen(sock, "r");
    char line[4096], *words[MAX_WORDS], *rest;
    while (fgets(line, sizeof line, input)) {
        uint64_t numbers[MAX_WORDS] = {0};
        const char *command = strtok_r(line, " \r\n", &rest);
        if (!command || !strcmp(command, "GET")) {
            for (int page = 0; command && !strncmp(rest, "/table", 6) && page < TABLE_PAGES; page++)
                table[page * PAGE / 8]++;
            const char *status = command && !strncmp(rest, "/broken", 7) ? "500 Error" : "200 OK";
            dprintf(sock, "HTTP/1.1 %s\r\nContent-Length: 2\r\n\r\n%lu\n", status, ++count % 10);
            while (fgets(line, sizeof line, input) && line[0] != '\r')
                ;
            continue;
        }
        if (!strcmp(command, "echo")) {
            for (size_t len; (len = fread(line, 1, sizeof line, input));)
                write(sock, line, len);
            break;
        }
        for (int i = 0; i < MAX_WORDS && (words[i] = strtok_r(NULL, " \n", &rest)); i++)
            numbers[i] = strtoull(words[i], NULL, 16);
        answer(sock, command, words, numbers);
    }
    fclose(input);
    return NULL;
}

static int bound(int type)
{
    int sock = socket(AF_INET6, type, 0);
    struct sockaddr_in6 any = {.sin6_family = AF_INET6, .sin6_port = htons(8000)};
    bind(sock, (void *)&any, sizeof any);
    return sock;
}

/* Answers each datagram with the count, and the datagram. */
static void *serve_datagrams(void *argument)
{
    int sock = (int)(intptr_t)argument;
    static char data[65536] = "0";
    for (;;) {
        struct sockaddr_in6 client;
        socklen_t client_len = sizeof client;
        ssize_t len = recvfrom(sock, data + 1, sizeof data - 1, 0, (void *)&client, &client_len);
        data[0] = (char)('0' + ++count);
        sendto(sock, data, (size_t)len + 1, 0, (void *)&client, client_len);
    }
}

int main(int argc, char **argv)
{
    pthread_t thread;
    for (int i = 1; i < argc; i++) { /* what to do before listening, with a comma between words */
        char *words[MAX_WORDS], *command = strtok(argv[i], ",");
        uint64_t numbers[MAX_WORDS] = {0};
        for (int n = 0; n < MAX_WORDS && (words[n] = strtok(NULL, ",")); n++)
            numbers[n] = strtoull(words[n], NULL, 16);
        if (!strcmp(command, "tick"))
            pthread_create(&thread, NULL, tick, NULL);
        else
            answer(STDOUT_FILENO, command, words, numbers);
    }
    signal(SIGSEGV, handle_fault);
    signal(SIGCONT, reseed);
    wiped = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(wiped, PAGE, MADV_WIPEONFORK);
    getrandom(wiped, sizeof *wiped, 0);
    for (int page = 0; page < TABLE_PAGES; page++)
        table[page * PAGE / 8] = 1;

    pthread_create(&thread, NULL, serve_datagrams, (void *)(intptr_t)bound(SOCK_DGRAM));
    int listener = bound(SOCK_STREAM);
    listen(listener, 100);
    for (int sock; (sock = accept(listener, NULL, NULL)) >= 0; pthread_detach(thread))
        pthread_create(&thread, NULL, serve, (void *)(intptr_t)sock);
}
