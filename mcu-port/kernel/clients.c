/* The tables of clients and their flows. The groups' RAM holds one client's state at a time, and
 * the others are parked, so a client is swapped in for each of its packets and timers. */
#include "kernel.h"

static struct instance clients[CLIENTS];

/* Makes the instance `current`, and starts a turn for it. */
static void swap_in(struct instance *instance)
{
    if (!current) {
        for (int i = 0; i < CLIENTS; i++)
            clients[i].slot = (uint16_t)i;
        current = clients;
    }
    if (instance != current) {
        current->slot = instance->slot;
        sandbox_swap(current->slot);
        instance->slot = 0;
        current = instance;
    }
    sandbox_new_turn();
}

/* Swaps in the flow's client, or starts an instance for it in a free entry or in place of the least
 * recently seen client. Returns false if a new client is refused. KEY_SIZE says how much of a
 * flow's key names its client: none of it, the address, or all. */
static bool select_client(const struct flow_key *flow_key)
{
    struct instance *oldest = clients;
    for (struct instance *instance = clients; instance < clients + CLIENTS; instance++) {
        if (instance->is_live && !memcmp(&instance->flow_key, flow_key, KEY_SIZE)) {
            swap_in(instance);
            return true;
        }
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

/* Finds the current client's flow, or else opens it in place of the least recently seen one. */
static struct flow *find_flow(const struct flow_key *flow_key)
{
    static uint32_t last_conn;
    struct flow *oldest = current->flows;
    for (struct flow *flow = oldest; flow < current->flows + CONNS; flow++) {
        if (flow->conn && !memcmp(&flow->flow_key, flow_key, sizeof *flow_key))
            return flow;
        if (flow->seen_ns < oldest->seen_ns)
            oldest = flow;
    }
    oldest->is_closing = true;
    instance_flush();
    last_conn = last_conn % (ABI_BACKEND - 1) + 1; /* never 0, nor a backend's */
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
    instance_deliver(
        0, (struct abi_header){.event = ABI_EVENT_DATA, .conn = flow->conn, .len = len}, packet);
    instance_flush();
}

uint64_t clients_maintain(void)
{
    uint64_t now = board_now_ns(), first_ns = NEVER;
    struct instance *due_instance = NULL;
    struct flow *flow =
        NULL; /* the flow that expires first; or NULL, if `group`'s timer is first */
    int group = 0;
    for (struct instance *instance = clients; instance < clients + CLIENTS; instance++) {
        /* An idle instance's state is overwritten before anything reads it, so the kernel need not
         * wake up to end it. */
        if (INSTANCES_END && now - instance->seen_ns >= IDLE_NS)
            instance->is_live = false;
        for (int i = 0; instance->is_live && i < GROUPS; i++) {
            if (instance->wake_ns[i] < first_ns) {
                first_ns = instance->wake_ns[i];
                due_instance = instance;
                group = i;
                flow = NULL;
            }
        }
        for (struct flow *candidate = instance->flows;
             instance->is_live && candidate < instance->flows + CONNS; candidate++) {
            if (candidate->conn && candidate->seen_ns + IDLE_NS < first_ns) {
                first_ns = candidate->seen_ns + IDLE_NS;
                due_instance = instance;
                flow = candidate;
            }
        }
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
    instance_flush();
    return now;
}
