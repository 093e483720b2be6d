/* What a library may ask about its process: exit handlers, signals, other programs and shared
 * libraries. */
#include "../libc_private.h"
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

char *__progname = "stage";
extern char *program_invocation_name __attribute__((alias("__progname")));
extern char *program_invocation_short_name __attribute__((alias("__progname")));

/* ---- Exit handlers. An instance ends by being discarded, so they never run. ---- */

int atexit(void (*handler)(void))
{
    (void)handler;
    return 0;
}

int __cxa_atexit(void (*handler)(void *), void *argument, void *module)
{
    (void)handler, (void)argument, (void)module;
    return 0;
}

int at_quick_exit(void (*)(void)) __attribute__((alias("atexit")));
int __cxa_thread_atexit_impl(void (*)(void *), void *, void *)
    __attribute__((alias("__cxa_atexit")));

void _Exit(int status)
{
    exit(status);
}

_Noreturn void quick_exit(int) __attribute__((alias("_Exit")));

/* ---- Signals. A handler runs only for `raise`: a fault is always a crash. ---- */

static struct sigaction actions[_NSIG];

int sigaction(int number, const struct sigaction *action, struct sigaction *old)
{
    if (number <= 0 || number >= _NSIG) {
        errno = EINVAL;
        return -1;
    }
    struct sigaction previous = actions[number];
    if (action)
        actions[number] = *action;
    if (old)
        *old = previous;
    return 0;
}

/* The name that musl uses inside. */
int __sigaction(int, const struct sigaction *, struct sigaction *)
    __attribute__((alias("sigaction")));

int raise(int number)
{
    struct sigaction action;
    if (sigaction(number, NULL, &action))
        return -1;
    if (action.sa_handler == SIG_DFL)
        fwp_fail("signal %d was raised, and has no handler", number);
    if (action.sa_handler == SIG_IGN)
        return 0;
    if (action.sa_flags & SA_SIGINFO)
        action.sa_sigaction(number, &(siginfo_t){.si_signo = number}, NULL);
    else
        action.sa_handler(number);
    return 0;
}

/* ---- Other programs. Interpreters refer to these for their standard libraries. ---- */

int system(const char *command)
{
    if (!command)
        return 0; /* there is no shell */
    errno = ENOSYS;
    return -1;
}

FILE *popen(const char *command, const char *mode)
{
    (void)command, (void)mode;
    errno = ENOSYS;
    return NULL;
}

/* ---- Shared libraries ---- */

static bool has_dl_error;

void *dlopen(const char *path, int flags)
{
    (void)path, (void)flags;
    has_dl_error = true;
    return NULL;
}

void *dlsym(void *library, const char *name)
{
    (void)library, (void)name;
    has_dl_error = true;
    return NULL;
}

int dlclose(void *library)
{
    (void)library;
    has_dl_error = true;
    return -1;
}

char *dlerror(void)
{
    char *message = has_dl_error ? "a stage cannot load shared libraries" : NULL;
    has_dl_error = false;
    return message;
}
