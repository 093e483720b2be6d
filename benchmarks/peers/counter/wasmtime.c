/* A WebAssembly instance for each client, at Wasmtime's quickest: from its pooling allocator, with
 * imports resolved ahead, and with the least memory there is, which stays resident for the next. */
#include "counter.h"
#include <err.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* Wasmtime's Python wheel has the C library but no headers, so its API is declared here. A handle
 * is opaque, and at most this large. */
typedef struct {
    uint64_t words[3];
} handle;
typedef struct {
    uint8_t kind;
    handle item;
} export;
typedef struct {
    size_t size;
    uint8_t *data;
} bytes;

void *wasm_config_new(void), *wasm_engine_new_with_config(void *);
void *wasmtime_pooling_allocation_config_new(void);
void wasmtime_pooling_allocation_config_linear_memory_keep_resident_set(void *, size_t);
void wasmtime_pooling_allocation_strategy_set(void *, void *);
void *wasmtime_wat2wasm(const char *, size_t, bytes *);
void *wasmtime_module_new(void *, const uint8_t *, size_t, void **);
void *wasmtime_linker_new(void *), *wasmtime_linker_instantiate_pre(void *, void *, void **);
void *wasmtime_store_new(void *, void *, void *), *wasmtime_store_context(void *);
void wasmtime_store_delete(void *);
void *wasmtime_instance_pre_instantiate(void *, void *, handle *, void **);
bool wasmtime_instance_export_nth(void *, handle *, size_t, char **, size_t *, export *);
char *wasmtime_memory_data(void *, handle *);
void *wasmtime_func_call_unchecked(void *, handle *, void *, size_t, void **);

/* The counter, in WebAssembly text. In its memory the count is at address 0, the answer at 16 and
 * the message at 32. Adding 0x0a30 turns the count into an ASCII digit and a newline. */
static const char source[] = "(module (memory (export \"memory\") 1)"
                             " (func (export \"on_message\")"
                             "  (i32.store (i32.const 0)"
                             "   (i32.add (i32.load (i32.const 0)) (i32.const 1)))"
                             "  (i32.store (i32.const 16)"
                             "   (i32.add (i32.load (i32.const 0)) (i32.const 0x0a30)))))";
static void *engine, *instance_pre;

void prepare(char **arguments)
{
    void *config = wasm_config_new(), *pool = wasmtime_pooling_allocation_config_new(), *module;
    wasmtime_pooling_allocation_config_linear_memory_keep_resident_set(pool, 1 << 16);
    wasmtime_pooling_allocation_strategy_set(config, pool);
    engine = wasm_engine_new_with_config(config);
    bytes wasm;
    if (wasmtime_wat2wasm(source, strlen(source), &wasm) ||
        wasmtime_module_new(engine, wasm.data, wasm.size, &module) ||
        wasmtime_linker_instantiate_pre(wasmtime_linker_new(engine), module, &instance_pre))
        errx(1, "cannot compile the counter");
}

void serve(const char *message, size_t len)
{
    void *store = wasmtime_store_new(engine, NULL, NULL), *trap = NULL;
    void *context = wasmtime_store_context(store);
    handle instance;
    export memory, handler;
    char *name;
    size_t name_len;
    if (wasmtime_instance_pre_instantiate(instance_pre, context, &instance, &trap) || trap ||
        !wasmtime_instance_export_nth(context, &instance, 0, &name, &name_len, &memory) ||
        !wasmtime_instance_export_nth(context, &instance, 1, &name, &name_len, &handler))
        errx(1, "cannot start an instance");
    char *data = wasmtime_memory_data(context, &memory.item);
    memcpy(data + 32, message, len);
    if (wasmtime_func_call_unchecked(context, &handler.item, &instance, 0, &trap) || trap)
        errx(1, "the instance trapped");
    reply(data + 16, 2);
    wasmtime_store_delete(store);
}
