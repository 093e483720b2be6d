/* A case makes system calls and prints their results. It has to print the same under the Linux
 * layer as on Linux. Each case starts in an empty folder, with only descriptors 0 to 2 open. */
#pragma once
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#define PAGE 4096L
#define COUNT(array) (sizeof(array) / sizeof *(array))

#define CASE(name)                                                                                 \
    static void case_##name(void);                                                                 \
    __attribute__((constructor)) static void add_##name(void)                                      \
    {                                                                                              \
        add_case(#name, case_##name);                                                              \
    }                                                                                              \
    static void case_##name(void)

/* Prints an expression and its value, or its error if the value is -1. Gives the value. */
#define SHOW(expression) show(__LINE__, #expression, (errno = 0, (long)(expression)))
#define SHOW_TEXT(expression) printf("%d: %s = \"%s\"\n", __LINE__, #expression, expression)

extern const char *argument; /* the word after the case's name */
extern char buffer[1 << 16];

void add_case(const char *name, void (*run)(void));
long show(int line, const char *expression, long value);

/* What one read gets, or its error. */
const char *read_text(int fd);
/* The events for which a descriptor is ready now. */
int ready(int fd);
/* The same, once it is ready for one of `events`. */
int await(int fd, int events);
void sleep_ms(long ms);
long now_ms(void);
pthread_t start(void *(*run)(void *), long value);
long join(pthread_t thread);
void handle(int signal, void (*handler)(int, siginfo_t *, void *), int flags);
/* A number below `limit`, from the sequence that `argument` seeds. */
long draw(long limit);
#define PICK(...) ((long[]){__VA_ARGS__})[draw(sizeof((long[]){__VA_ARGS__}) / sizeof(long))]
