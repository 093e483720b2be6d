/* Threads and futexes. */
#include "cases.h"
#include <stdatomic.h>

enum {
    FUTEX_WAIT,
    FUTEX_WAKE,
    FUTEX_CMP_REQUEUE = 4,
    FUTEX_WAIT_BITSET = 9,
    FUTEX_WAKE_BITSET
};

static atomic_int word, other_word, turn;
static _Thread_local long own = 5;

static long futex(void *address, int operation, int value, long fourth, void *other, int last)
{
    return syscall(SYS_futex, address, operation, value, fourth, other, last);
}

static void *wait_with_bits(void *bits)
{
    return (void *)futex(&word, FUTEX_WAIT_BITSET, 0, 0, NULL, (long)bits);
}

CASE(futexes)
{
    SHOW(futex(&word, FUTEX_WAIT, 1, 0, NULL, 0));
    SHOW(futex(&word, FUTEX_WAIT, 0, (long)&(struct timespec){0, 1000000}, NULL, 0));
    SHOW(futex(&word, FUTEX_WAIT_BITSET, 0, (long)&(struct timespec){0, 1}, NULL, -1));
    SHOW(futex((char *)&word + 1, FUTEX_WAKE, 1, 0, NULL, 0));
    SHOW(futex(NULL, FUTEX_WAIT, 0, 0, NULL, 0));
    SHOW(futex(&word, FUTEX_WAKE, 1, 0, NULL, 0));
    pthread_t threads[] = {start(wait_with_bits, 1), start(wait_with_bits, 2),
                           start(wait_with_bits, 2)};
    for (long moved = 0; moved < 3; sched_yield())
        moved += futex(&word, FUTEX_CMP_REQUEUE, 0, INT_MAX, &other_word, 0);
    SHOW(futex(&word, FUTEX_CMP_REQUEUE, 0, 1, &other_word, 1));
    SHOW(futex(&word, FUTEX_WAKE, 9, 0, NULL, 0));
    SHOW(futex(&other_word, FUTEX_WAKE_BITSET, 9, 0, NULL, 2));
    SHOW(futex(&other_word, FUTEX_WAKE, 9, 0, NULL, 0));
    for (size_t i = 0; i < COUNT(threads); i++)
        SHOW(join(threads[i]));
}

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t condition = PTHREAD_COND_INITIALIZER;

static void *take_turn(void *number)
{
    own += (long)number;
    pthread_mutex_lock(&mutex);
    while (turn != (long)number)
        pthread_cond_wait(&condition, &mutex);
    turn++;
    pthread_cond_broadcast(&condition);
    pthread_mutex_unlock(&mutex);
    return (void *)own;
}

CASE(many_threads)
{
    pthread_t threads[100];
    long sum = 0;
    for (int i = COUNT(threads) - 1; i >= 0; i--)
        threads[i] = start(take_turn, i);
    for (size_t i = 0; i < COUNT(threads); i++)
        sum += join(threads[i]);
    SHOW(sum);
    SHOW(own);
}

/* Spins, with no system call, until `turn` is `mine`. Returns whether the registers are intact. */
static int spin_holding_registers(int mine)
{
    unsigned char before[32], after[32];
    long general = mine * 0x0101010101010101;
    long double x87 = mine / 3.0L;
    memset(before, mine + 1, sizeof before);
    __asm__ volatile("vmovdqu %[before], %%ymm9\n"
                     "1: cmp %[mine], %[turn]\n"
                     "jne 1b\n"
                     "vmovdqu %%ymm9, %[after]"
                     : [after] "=m"(after), "+c"(general), "+t"(x87)
                     : [before] "m"(before), [mine] "r"(mine), [turn] "m"(turn)
                     : "xmm9", "cc", "memory");
    return !memcmp(before, after, 32) && general == mine * 0x0101010101010101 && x87 == mine / 3.0L;
}

static void *spin_for_turns(void *first)
{
    unsigned rounding = 0x1f80 | (long)first << 13;
    long intact = 0;
    own = (long)first;
    __builtin_ia32_ldmxcsr(rounding);
    for (int mine = own; mine < 15; mine += 3, turn++)
        intact += spin_holding_registers(mine) && own == (long)first &&
                  __builtin_ia32_stmxcsr() == rounding;
    return (void *)intact;
}

CASE(spinning_threads_take_turns_and_keep_their_registers)
{
    turn = -1;
    pthread_t threads[] = {start(spin_for_turns, 0), start(spin_for_turns, 1),
                           start(spin_for_turns, 2)};
    sleep_ms(10); /* a timer fires while all the others spin */
    turn = 0;
    for (size_t i = 0; i < COUNT(threads); i++)
        SHOW(join(threads[i]));
}

static void *read_forever(void *fd)
{
    return (void *)read((long)fd, buffer, 1);
}

static void *describe_own_stack(void *unused)
{
    pthread_attr_t attributes;
    char *lowest;
    size_t size;
    SHOW(pthread_getattr_np(pthread_self(), &attributes));
    pthread_attr_getstack(&attributes, (void **)&lowest, &size);
    SHOW(lowest < (char *)&size && (char *)&size < lowest + size);
    SHOW(pthread_setname_np(pthread_self(), "a name"));
    SHOW(pthread_getname_np(pthread_self(), buffer, 16));
    SHOW_TEXT(buffer);
    return unused;
}

CASE(thread_attributes_and_cancelling)
{
    describe_own_stack(NULL);
    join(start(describe_own_stack, 0));
    int ends[2];
    pipe(ends);
    pthread_t reader = start(read_forever, ends[0]);
    SHOW(pthread_setname_np(reader, "reader"));
    sleep_ms(5);
    SHOW(pthread_cancel(reader));
    SHOW(join(reader) == (long)PTHREAD_CANCELED);
}

static void *outlive(void *main_thread)
{
    SHOW(join((pthread_t)main_thread));
    puts("the end");
    exit(0);
}

CASE(the_main_thread_ends_first)
{
    start(outlive, (long)pthread_self());
    pthread_exit((void *)7);
}
