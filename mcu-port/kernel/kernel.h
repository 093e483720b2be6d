/* The internal interface of a board's kernel, which runs one chain on a Cortex-M.
 *
 * A packet goes from the link (ethernet.c or serial.c) to gateway.c, which checks it; to clients.c,
 * which finds its client and brings that client's state into RAM; and to instance.c, which runs it
 * through the groups. sandbox.c and cpu.c run each group unprivileged, behind the MPU. A "turn" is
 * all the work that one packet or one timer leads to.
 *
 * The build makes config.h from the chain (edgectl/_internal/boards/config.py). Among its macros,
 * CAPLETS_GROUP is the index of the group that has `caplets`, or -1; and SLEEPS says whether the
 * link is turned off between polls of a hub. */
#ifndef KERNEL_H
#define KERNEL_H

#include "abi.h"
#include "board.h"
#include "config.h"
#include "counts.h"
#include <string.h>

#define NEVER UINT64_MAX
#define MPU_REGIONS 8
#define MTU ABI_BOARD_MTU
#define CONNS (IS_SHARED ? ABI_BOARD_SHARED_CONNS : ABI_BOARD_CLIENT_CONNS)

/* A group's layout. The build puts these after the kernel in flash. A group's RAM is its stack, its
 * control block, its inbox and then its state: globals, settings and heap. */
struct group {
    struct {
        uint32_t base, attributes;
    } regions[MPU_REGIONS];
    uint8_t *flash, *flash_end, *ram, *ram_end;
    uint32_t entry, first_stage, stages;
    struct abi_control *control;
    uint32_t *state;
    uint32_t *parked; /* room for the state of each client that is not in RAM */
    uint8_t *globals; /* their initial values, in flash */
    uint8_t *init;    /* the body of ABI_EVENT_INIT */
    uint32_t globals_len, init_len;
};
extern const struct group groups[GROUPS];

struct flow_key {
    uint8_t address[4];        /* the client's */
    uint16_t port, local_port; /* for ping, its identifier and 0 */
    uint16_t protocol;
};

struct flow {
    uint64_t seen_ns; /* when its last packet came */
    uint32_t conn;    /* 0 when free */
    struct flow_key flow_key;
    uint8_t mac[6];  /* where replies go */
    uint16_t opened; /* a bit for each group that has been told of the flow */
    bool is_closing;
};

/* One client's copy of the chain. */
struct instance {
    uint64_t seen_ns;         /* when its last packet came */
    uint64_t wake_ns[GROUPS]; /* each group's timer, or NEVER */
    struct flow flows[CONNS];
    struct flow_key flow_key; /* of its first flow; the first KEY_SIZE bytes name the client */
    uint16_t running, exited; /* a bit for each group */
    uint16_t slot;            /* 0 while it is in the groups' RAM; else its parking slot, from 1 */
    bool is_live;
};

/* cpu.c */
/* A stopped group's registers. The processor has pushed the others on the group's stack. */
struct context {
    uint32_t *stack;
    uint32_t r4, r5, r6, r7_to_r11[5];
};
/* Exception numbers. */
enum {
    CPU_FAULT = 3,
    CPU_CALL = 11,
    CPU_TICK = 15
};
void cpu_protect(const struct group *group);
int cpu_enter(struct context *context);   /* until the next exception, whose number it returns */
const char *cpu_fault(uint32_t *address); /* describes the last fault, and clears it */
void cpu_tick(bool is_on);                /* interrupts a group every millisecond */

/* sandbox.c */
void sandbox_restore(int group); /* wipes its RAM, and copies its globals from flash */
void sandbox_swap(int slot);
void sandbox_new_turn(void);
bool sandbox_has_time(int group); /* false once it has overrun cpu_limit in this turn */
void sandbox_put(int group, struct abi_header header, const void *data); /* in its inbox */
bool sandbox_run(int group); /* false if it has crashed */

/* instance.c. Its functions work on `current`, the client that is in RAM. */
extern struct instance *current;
bool instance_init(int group);
void instance_start(void);
void instance_deliver(int group, struct abi_header header, const void *data);
void instance_flush(void);
/* Acts on a message that a group sends. Returns an enum fwp_result for the group. */
int instance_handle_output(int group, struct abi_header header, const void *data);

/* clients.c */
void clients_receive(const struct flow_key *flow_key, const uint8_t *mac, const uint8_t *packet,
                     size_t len);
/* Fires one timer or expires one flow, if any is due. Like every _maintain function, it returns the
 * time of its next work, or NEVER. */
uint64_t clients_maintain(void);

/* gateway.c */
extern const uint8_t own_address[4];
bool gateway_receive(void); /* false if the link had nothing */
void gateway_send(const struct flow *flow, const uint8_t *packet, size_t len);
void gateway_poll_hub(const uint8_t *mac);
uint64_t gateway_maintain(void);

/* ethernet.c or serial.c */
struct received { /* an IP packet, and the MAC address that it came from */
    uint8_t *packet;
    size_t len; /* 0 for what the link dealt with itself */
    const uint8_t *mac;
};
void link_power(bool is_on);
bool link_receive(struct received *received);
void link_send(const uint8_t *mac, const uint8_t *packet, size_t len);
void link_find_hub(void); /* finds the next hop to the hub, and then calls gateway_poll_hub */

/* ledger.c */
bool ledger_start(void);
uint32_t ledger_raise(const struct abi_ask *ask); /* returns the verdict */

/* console.c */
void add_count(enum count which, uint32_t by);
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
