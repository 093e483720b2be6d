/* Replaces musl's header of this name. musl's record of the one thread is a plain global, so only a
 * stage that has thread-local variables needs the processor's thread pointer. */
extern hidden struct __pthread rt_thread;

#define __get_tp() ((uintptr_t)(&rt_thread))
