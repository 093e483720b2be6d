/* POSIX and C11 threads for a guest, which has one thread. Locks do nothing, no second thread can
 * start, and waiting for one without a timeout is a crash. musl supplies the functions that only
 * fill in a structure, such as pthread_mutexattr_settype. */
#include "../libc_private.h"
#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <threads.h>

/* Defines a function that ignores its arguments, and returns a constant. */
#define CONSTANT(name, result)                                                                     \
    int answer_##name(void) __asm__(#name);                                                        \
    int answer_##name(void)                                                                        \
    {                                                                                              \
        return result;                                                                             \
    }

CONSTANT(pthread_mutex_destroy, 0)
CONSTANT(pthread_mutex_lock, 0)
CONSTANT(pthread_mutex_timedlock, 0)
CONSTANT(pthread_mutex_trylock, 0)
CONSTANT(pthread_mutex_unlock, 0)
CONSTANT(pthread_rwlock_rdlock, 0)
CONSTANT(pthread_rwlock_timedrdlock, 0)
CONSTANT(pthread_rwlock_timedwrlock, 0)
CONSTANT(pthread_rwlock_tryrdlock, 0)
CONSTANT(pthread_rwlock_trywrlock, 0)
CONSTANT(pthread_rwlock_unlock, 0)
CONSTANT(pthread_rwlock_wrlock, 0)
CONSTANT(pthread_cond_broadcast, 0)
CONSTANT(pthread_cond_destroy, 0)
CONSTANT(pthread_cond_signal, 0)
CONSTANT(pthread_cond_timedwait, ETIMEDOUT)
CONSTANT(pthread_atfork, 0)
CONSTANT(pthread_create, EAGAIN)
CONSTANT(pthread_detach, ESRCH)
CONSTANT(pthread_join, ESRCH)
CONSTANT(__clone, -ENOSYS)

CONSTANT(mtx_lock, thrd_success)
CONSTANT(mtx_timedlock, thrd_success)
CONSTANT(mtx_trylock, thrd_success)
CONSTANT(mtx_unlock, thrd_success)
CONSTANT(cnd_broadcast, thrd_success)
CONSTANT(cnd_signal, thrd_success)
CONSTANT(cnd_timedwait, thrd_timedout)
CONSTANT(thrd_create, thrd_error)
CONSTANT(thrd_detach, thrd_error)
CONSTANT(thrd_join, thrd_error)

int pthread_cond_wait(pthread_cond_t *condition, pthread_mutex_t *mutex)
{
    (void)condition, (void)mutex;
    rt_crash("it waited for another thread, and a stage has only one");
}

int cnd_wait(cnd_t *condition, mtx_t *mutex)
{
    return pthread_cond_wait((pthread_cond_t *)condition, (pthread_mutex_t *)mutex);
}

int pthread_once(pthread_once_t *is_done, void (*function)(void))
{
    if (!*is_done) {
        function();
        *is_done = true;
    }
    return 0;
}

void call_once(once_flag *is_done, void (*function)(void))
{
    pthread_once(is_done, function);
}

/* musl calls this to run a function in every thread. */
void __synccall(void (*function)(void *), void *argument)
{
    function(argument);
}

/* ---- Thread-specific values. The thread never exits, so their destructors never run. ---- */

static bool is_key_used[PTHREAD_KEYS_MAX];
static void *key_values[PTHREAD_KEYS_MAX];

int pthread_key_create(pthread_key_t *key, void (*destructor)(void *))
{
    (void)destructor;
    for (pthread_key_t candidate = 0; candidate < PTHREAD_KEYS_MAX; candidate++) {
        if (!is_key_used[candidate]) {
            is_key_used[candidate] = true;
            *key = candidate;
            return 0;
        }
    }
    return EAGAIN;
}

int pthread_key_delete(pthread_key_t key)
{
    is_key_used[key] = false;
    key_values[key] = NULL;
    return 0;
}

void *pthread_getspecific(pthread_key_t key)
{
    return key_values[key];
}

int pthread_setspecific(pthread_key_t key, const void *value)
{
    key_values[key] = (void *)value;
    return 0;
}

int tss_create(tss_t *key, tss_dtor_t destructor)
{
    return pthread_key_create(key, destructor) ? thrd_error : thrd_success;
}

void tss_delete(tss_t key)
{
    pthread_key_delete(key);
}

void *tss_get(tss_t key)
{
    return pthread_getspecific(key);
}

int tss_set(tss_t key, void *value)
{
    pthread_setspecific(key, value);
    return thrd_success;
}
