/* How FWP_STAGE works, which no stage may rely on. It defines a function fwp_stage_HOOK for each
 * hook, which the group's glue calls. The struct of hooks is a constant, so the compiler folds each
 * function to a direct call of the stage's handler, or to the default for an unset hook. */
#ifndef FWP_PRIVATE_H
#define FWP_PRIVATE_H

#ifdef __cplusplus
/* The linkage is given, in case fwp.h is included in an `extern "C"` block. */
extern "C++" template <unsigned count>
const char *const *fwp_pairs_(const char *const (&pairs)[count])
{
    return pairs;
}
#define FWP_PAIRS_(...) fwp_pairs_({__VA_ARGS__, nullptr})
#define FWP_NORETURN_ [[noreturn]]
#define FWP_C_LINKAGE_ extern "C"
#define FWP_STATIC_ASSERT_ static_assert
/* In C++, -Wextra would warn of each hook that is left unset. */
#define FWP_HOOKS_(...)                                                                            \
    _Pragma("GCC diagnostic push") _Pragma(                                                        \
        "GCC diagnostic ignored \"-Wmissing-field-initializers\"") static const struct fwp_stage   \
        fwp_stage_ = {__VA_ARGS__};                                                                \
    _Pragma("GCC diagnostic pop")
#else
#define FWP_PAIRS_(...) ((const char *const[]){__VA_ARGS__, NULL})
#define FWP_NORETURN_ _Noreturn
#define FWP_C_LINKAGE_
#define FWP_STATIC_ASSERT_ _Static_assert
#define FWP_HOOKS_(...) static const struct fwp_stage fwp_stage_ = {__VA_ARGS__};
#endif

/* on_idle has no such function. A stage that has the hook gives it to the runtime in its init,
 * which is how the runtime knows to ask the host for notice. */
FWP_C_LINKAGE_ void fwp_set_on_idle_(void (*on_idle)(void));

#define FWP_INIT_HOOK_(hook)                                                                       \
    FWP_C_LINKAGE_ void fwp_stage_##hook(void);                                                    \
    void fwp_stage_##hook(void)                                                                    \
    {                                                                                              \
        if (fwp_stage_.on_idle != 0)                                                               \
            fwp_set_on_idle_(fwp_stage_.on_idle);                                                  \
        if (fwp_stage_.hook)                                                                       \
            fwp_stage_.hook();                                                                     \
    }
#define FWP_HOOK_(hook, parameters, arguments)                                                     \
    FWP_C_LINKAGE_ void fwp_stage_##hook parameters;                                               \
    void fwp_stage_##hook parameters                                                               \
    {                                                                                              \
        if (fwp_stage_.hook)                                                                       \
            fwp_stage_.hook arguments;                                                             \
    }
#define FWP_MESSAGE_HOOK_(hook)                                                                    \
    FWP_C_LINKAGE_ void fwp_stage_##hook(struct fwp_msg *msg);                                     \
    void fwp_stage_##hook(struct fwp_msg *msg)                                                     \
    {                                                                                              \
        fwp_stage_.hook ? fwp_stage_.hook(msg) : (void)fwp_forward(msg);                           \
    }
#define FWP_END_HOOK_(hook)                                                                        \
    FWP_C_LINKAGE_ void fwp_stage_##hook(uint32_t conn, enum fwp_direction direction);             \
    void fwp_stage_##hook(uint32_t conn, enum fwp_direction direction)                             \
    {                                                                                              \
        fwp_stage_.hook ? fwp_stage_.hook(conn, direction) : (void)fwp_end(conn, direction);       \
    }
/* The assertion at the end takes the semicolon that follows FWP_STAGE(...). */
#define FWP_STAGE_(...)                                                                            \
    FWP_HOOKS_(__VA_ARGS__)                                                                        \
    FWP_INIT_HOOK_(on_init)                                                                        \
    FWP_HOOK_(on_settings, (void), ())                                                             \
    FWP_HOOK_(on_start, (void), ())                                                                \
    FWP_MESSAGE_HOOK_(on_message)                                                                  \
    FWP_MESSAGE_HOOK_(on_reply)                                                                    \
    FWP_END_HOOK_(on_end)                                                                          \
    FWP_HOOK_(on_timer, (void), ())                                                                \
    FWP_HOOK_(on_open, (uint32_t conn), (conn))                                                    \
    FWP_HOOK_(on_drain, (uint32_t conn), (conn))                                                   \
    FWP_HOOK_(on_close, (uint32_t conn), (conn))                                                   \
    FWP_STATIC_ASSERT_(1, "")

#endif
