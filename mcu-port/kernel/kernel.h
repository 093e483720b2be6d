/* What the kernel's files ask of each other. The build makes config.h from the chain. */
#ifndef KERNEL_H
#define KERNEL_H

#include "abi.h"
#include "board.h"
#include "config.h"
#include <string.h>

#define NEVER UINT64_MAX
#define MTU ABI_BOARD_MTU
#define CONNS (IS_SHARED ? ABI_BOARD_SHARED_CONNS : ABI_BOARD_CLIENT_CONNS)

/* The build puts these after the kernel in flash. A group's RAM is its stack, its control block,
 * its inbox and then its state: globals, settings and heap. */
struct group {
    uint32_t regions[8][2]; /* for the MPU */
    uint8_t *flash, *flash_end, *ram, *ram_end;
    uint32_t entry, first_stage, stages;
    struct abi_control *control;
    uint32_t *state;
    uint32_t *parked; /* room for the other clients' */
    uint8_t *globals, *init;
    uint32_t globals_len, init_len;
};
extern const struct group groups[GROUPS];

struct flow_key {
    uint8_t address[4];        /* the client's */
    uint16_t port, local_port; /* for ping, its identifier and 0 */
    uint16_t protocol;
};

struct flow {
    uint64_t seen_ns;
    uint32_t conn; /* 0 when free */
    struct flow_key flow_key;
    uint8_t mac[6];
    uint16_t opened; /* a bit for each group */
    bool is_closing;
};

struct instance {
    uint64_t seen_ns, wake_ns[GROUPS];
    struct flow flows[CONNS];
    struct flow_key flow_key;
    uint16_t running, exited; /* a bit for each group */
    uint16_t slot;            /* 0 in the groups' RAM, or where it is parked */
    bool is_live;
};

/* cpu.c */
struct context {
    uint32_t *stack;
    uint32_t r4, r5, r6, r7_to_r11[5];
};
enum {
    CPU_FAULT = 3,
    CPU_CALL = 11,
    CPU_TICK = 15
};
void cpu_protect(const struct group *group);
int cpu_enter(struct context *context); /* until the next exception, whose number it returns */
const char *cpu_fault(uint32_t *address);
void cpu_tick(bool is_on);

/* sandbox.c */
void sandbox_restore(int group);
void sandbox_swap(int slot);
void sandbox_new_turn(void);
bool sandbox_has_time(int group);
void sandbox_put(int group, struct abi_header header, const void *data);
bool sandbox_run(int group); /* false if it has crashed */

/* instance.c: all of these are about `current`. */
extern struct instance *current;
bool instance_init(int group);
void instance_start(void);
void instance_deliver(int group, struct abi_header header, const void *data);
void instance_finish_turn(void);
int instance_handle_output(int group, struct abi_header header, const void *data);

/* clients.c */
void clients_receive(const struct flow_key *flow_key, const uint8_t *mac, const uint8_t *packet,
                     size_t len);
uint64_t clients_maintain(void); /* does one thing that is due, and says when the next is */

/* gateway.c */
extern const uint8_t own_address[4];
bool gateway_receive(void); /* false if the link had nothing */
void gateway_send(const struct flow *flow, const uint8_t *packet, size_t len);
void gateway_poll_hub(const uint8_t *mac);
uint64_t gateway_maintain(void);

/* ethernet.c or serial.c */
struct received {
    uint8_t *packet;
    size_t len; /* 0 for what the link dealt with itself */
    const uint8_t *mac;
};
void link_power(bool is_on);
bool link_receive(struct received *received);
void link_send(const uint8_t *mac, const uint8_t *packet, size_t len);
void link_find_hub(void); /* gateway_poll_hub follows */

/* ledger.c */
bool ledger_start(void);
uint32_t ledger_raise(const struct abi_ask *ask);

/* console.c. The first counts are the ABI_TOKEN_ reasons. */
enum add_count {
    FILTERED,
    MALFORMED = ABI_TOKEN_UNAVAILABLE + 1,
    CHECKSUM,
    TOO_LARGE,
    UNCLAIMED,
    FRAGMENT,
    MAX_CLIENTS,
    ASLEEP,
    CHAIN_END,
    NO_FLOW,
    FORGED,
    INSTANCE_ENDED,
    EVICTED,
    CRASHED,
    COUNT_KINDS,
};
void add_count(enum add_count which, uint32_t by);
uint64_t console_maintain(void);
void print(const char *text);
void print_stage(int group, uint32_t stage);
void print_sanitized(const char *text, size_t len);
void print_number(uint32_t number, uint32_t base);
_Noreturn void halt(const char *why);

/* main.c */
_Noreturn void kernel_main(void);

static inline uint64_t earlier(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

#endif
