/* Who has an instance, and which of them is in RAM. */
#include "kernel.h"

static struct instance clients[CLIENTS];

static void swap_in(struct instance *instance)
{
    if (!current) {
        for (int i = 0; i < CLIENTS; i++)
            clients[i].slot = (uint16_t)i;
        current = clients;
    }
    if (instance != current) {
        sandbox_swap(current->slot = instance->slot);
        instance->slot = 0;
        current = instance;
    }
    sandbox_new_turn();
}

/* KEY_SIZE says how much of a flow's ends names its client: none, the address, or all. */
static bool select_client(const struct flow_key *flow_key)
{
    struct instance *oldest = clients;
    for (struct instance *instance = clients; instance < clients + CLIENTS; instance++) {
        if (instance->is_live && !memcmp(&instance->flow_key, flow_key, KEY_SIZE))
            return swap_in(instance), true;
        if (oldest->is_live && (!instance->is_live || instance->seen_ns < oldest->seen_ns))
            oldest = instance;
    }
    if (oldest->is_live)
        add_count(REFUSES_NEWCOMERS ? MAX_CLIENTS : EVICTED, 1);
    if (oldest->is_live && REFUSES_NEWCOMERS)
        return false;
    swap_in(oldest);
    memset(current, 0, sizeof *current); /* a literal would be too large for the stack */
    current->flow_key = *flow_key;
    current->is_live = true;
    instance_start();
    return true;
}

static struct flow *find_flow(const struct flow_key *flow_key)
{
    static uint32_t last_conn;
    struct flow *oldest = current->flows;
    for (struct flow *instance = oldest; instance < current->flows + CONNS; instance++) {
        if (instance->conn && !memcmp(&instance->flow_key, flow_key, sizeof *flow_key))
            return instance;
        if (instance->seen_ns < oldest->seen_ns)
            oldest = instance;
    }
    oldest->is_closing = true;
    instance_finish_turn();
    last_conn = last_conn % (ABI_BACKEND - 1) + 1;
    *oldest = (struct flow){.conn = last_conn, .flow_key = *flow_key};
    return oldest;
}

void clients_receive(const struct flow_key *flow_key, const uint8_t *mac, const uint8_t *packet,
                     size_t len)
{
    if (!select_client(flow_key))
        return;
    struct flow *flow = find_flow(flow_key);
    flow->seen_ns = current->seen_ns = board_now_ns();
    memcpy(flow->mac, mac, sizeof flow->mac);
    instance_deliver(0, (struct abi_header){.event = ABI_EVENT_DATA, .conn = flow->conn, len},
                     packet);
    instance_finish_turn();
}

uint64_t clients_maintain(void)
{
    uint64_t now = board_now_ns(), first_ns = NEVER;
    struct instance *due_instance = NULL;
    struct flow *flow = NULL;
    int group = 0;
    for (struct instance *instance = clients; instance < clients + CLIENTS; instance++) {
        /* Its state is overwritten before anything reads it, so its end need wake nobody. */
        if (INSTANCES_END && now - instance->seen_ns >= IDLE_NS)
            instance->is_live = false;
        for (int i = 0; instance->is_live && i < GROUPS; i++) {
            if (instance->wake_ns[i] < first_ns)
                first_ns = instance->wake_ns[i], due_instance = instance, group = i, flow = NULL;
        }
        for (struct flow *candidate = instance->flows;
             instance->is_live && candidate < instance->flows + CONNS; candidate++)
            if (candidate->conn && candidate->seen_ns + IDLE_NS < first_ns)
                first_ns = candidate->seen_ns + IDLE_NS, due_instance = instance, flow = candidate;
    }
    if (first_ns > now)
        return first_ns;
    swap_in(due_instance);
    if (flow) {
        flow->is_closing = true;
    } else {
        due_instance->wake_ns[group] = NEVER;
        instance_deliver(group, (struct abi_header){.event = ABI_EVENT_TIMER}, NULL);
    }
    instance_finish_turn();
    return now;
}
