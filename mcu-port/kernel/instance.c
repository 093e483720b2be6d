/* Moves messages through the groups of the client that is in RAM. A group that has crashed starts
 * again from flash with its next message, and is told of that message's connection anew. */
#include "kernel.h"

struct queued_message {
    int group;
    struct abi_header header;
};

struct instance *current;

/* What waits for a group: letters, each with its bytes. */
static uint8_t queue[GROUPS > 1 ? 4096 : 1];
static size_t queue_len;
static bool is_in_init;

static struct flow *flow_of(uint32_t conn)
{
    for (struct flow *flow = current->flows; conn && flow < current->flows + CONNS; flow++)
        if (flow->conn == conn)
            return flow;
    return NULL;
}

static int enqueue(int group, struct abi_header header, const void *data)
{
    if (GROUPS == 1 || queue_len + sizeof(struct queued_message) + header.len > sizeof queue)
        return FWP_FULL;
    memcpy(queue + queue_len, &(struct queued_message){group, header},
           sizeof(struct queued_message));
    memcpy(queue + queue_len + sizeof(struct queued_message), data, header.len);
    queue_len += sizeof(struct queued_message) + header.len;
    return FWP_OK;
}

static void log_line(int group, struct abi_header header, const void *text)
{
    if (is_in_init && current)
        return; /* it was shown at the start */
    print("log: ");
    print_stage(group, header.conn);
    print(": ");
    print_sanitized(text, header.len < ABI_MAX_LOG ? header.len : ABI_MAX_LOG);
    print("\n");
}

static int ask_ledger(int group, struct abi_header header, const void *data)
{
    struct abi_ask ask;
    if (group != GUARD || GUARD < 0 || header.len != sizeof ask)
        return add_count(FORGED, 1), FWP_OK;
    if (queue_len + sizeof(struct queued_message) + sizeof ask > sizeof queue)
        return FWP_FULL;
    ask.verdict = ledger_raise(memcpy(&ask, data, sizeof ask));
    return enqueue(group, header, &ask);
}

/* A group reaches only its neighbours, so none can be bypassed. */
static int route_data(int group, struct abi_header header, const void *data)
{
    struct flow *flow = flow_of(header.conn);
    int next = header.direction == ABI_FORWARD ? group + 1 : group - 1;
    if (header.len > MTU)
        return FWP_TOO_BIG;
    if (!flow)
        add_count(NO_FLOW, 1);
    else if (next < 0)
        gateway_send(flow, data, header.len);
    else if (next == GROUPS)
        add_count(CHAIN_END, 1);
    else
        return enqueue(next, header, data);
    return FWP_OK;
}

int instance_handle_output(int group, struct abi_header header, const void *data)
{
    if (header.event == ABI_EVENT_LOG)
        log_line(group, header, data);
    if (is_in_init)
        return FWP_OK;
    struct flow *flow = flow_of(header.conn);
    header.direction = header.direction != ABI_FORWARD;
    switch (header.event) {
    case ABI_EVENT_DATA:
        return route_data(group, header, data);
    case ABI_EVENT_OPEN:
        header.len = 0;
        if (group + 1 < GROUPS)
            enqueue(group + 1, header, data); /* or else its first message opens it */
        break;
    case ABI_EVENT_CLOSE:
        if (flow && header.direction == ABI_REPLY)
            flow->is_closing = true;
        break;
    case ABI_EVENT_TIMER:
        if (header.len == sizeof(uint64_t)) {
            /* Never in the past, or it could stay ahead of all others. */
            uint64_t now = board_now_ns(), *wake = &current->wake_ns[group];
            memcpy(wake, data, header.len);
            *wake = *wake < now ? now : *wake;
        }
        break;
    case ABI_EVENT_EXIT:
        current->exited |= 1 << group;
        break;
    case ABI_EVENT_DROPPED:
        add_count(header.kind <= ABI_TOKEN_UNAVAILABLE ? header.kind : FILTERED, header.conn);
        break;
    case ABI_EVENT_LEDGER:
        return ask_ledger(group, header, data);
    }
    return FWP_OK;
}

static bool run(int group, struct abi_header header, const void *data)
{
    sandbox_put(group, header, data);
    if (sandbox_run(group))
        return true;
    if (current) {
        current->running &= ~(1 << group);
        current->wake_ns[group] = NEVER;
        for (struct flow *flow = current->flows; flow < current->flows + CONNS; flow++) {
            flow->opened &= ~(1 << group);
            /* It no longer knows whose they are, and another token must not inherit one. */
            flow->is_closing |= group == GUARD;
        }
    }
    return false;
}

bool instance_init(int group)
{
    struct abi_header header = {.event = ABI_EVENT_INIT, .len = groups[group].init_len};
    sandbox_restore(group);
    is_in_init = true;
    bool is_ready = run(group, header, groups[group].init);
    is_in_init = false;
    return is_ready;
}

static bool ensure_started(int group)
{
    uint8_t seed[ABI_SEED_SIZE];
    if (current->running >> group & 1)
        return true;
    if (!board_entropy(seed, sizeof seed))
        halt("the board has no entropy");
    current->running |= 1 << group;
    return instance_init(group) &&
           run(group, (struct abi_header){.event = ABI_EVENT_START, .len = sizeof seed}, seed);
}

void instance_start(void)
{
    for (int group = 0; group < GROUPS; group++) {
        current->wake_ns[group] = NEVER;
        ensure_started(group);
    }
}

static bool ensure_flow_open(int group, struct flow *flow)
{
    if (flow->opened >> group & 1)
        return true;
    flow->opened |= 1 << group;
    const struct flow_key *flow_key = &flow->flow_key;
    struct fwp_peer peer = {
        {}, {}, flow_key->port, flow_key->local_port, MTU, 4, (uint8_t)flow_key->protocol};
    memcpy(peer.address, flow_key->address, 4);
    memcpy(peer.local_address, own_address, 4);
    struct abi_header header = {.event = ABI_EVENT_OPEN, .conn = flow->conn, .len = sizeof peer};
    return run(group, header, &peer);
}

static bool prepare_for(int group, struct abi_header header)
{
    bool is_data = header.event == ABI_EVENT_DATA, is_open = header.event == ABI_EVENT_OPEN;
    struct flow *flow = flow_of(header.conn);
    if (!is_data && !is_open)
        return (current->running & ~current->exited) >> group & 1;
    bool is_ready = flow && sandbox_has_time(group) && !(current->exited >> group & 1) &&
                    ensure_started(group) && ensure_flow_open(group, flow) &&
                    !(current->exited >> group & 1);
    if (!is_ready && is_data)
        add_count(INSTANCE_ENDED, 1);
    return is_ready && is_data;
}

void instance_deliver(int group, struct abi_header header, const void *data)
{
    if (prepare_for(group, header))
        run(group, header, data);
}

static void drain_queue(void)
{
    while (GROUPS > 1 && queue_len) {
        struct queued_message queued_message;
        memcpy(&queued_message, queue, sizeof queued_message);
        instance_deliver(queued_message.group, queued_message.header,
                         queue + sizeof queued_message);
        size_t size = sizeof queued_message + queued_message.header.len;
        memmove(queue, queue + size, queue_len -= size);
    }
}

/* Leaves nothing waiting, so that another client can take its place. */
void instance_finish_turn(void)
{
    drain_queue();
    for (int i = 0; i < CONNS; i++) {
        struct flow *flow = &current->flows[i];
        if (!flow->is_closing)
            continue;
        struct abi_header header = {.event = ABI_EVENT_CLOSE, .conn = flow->conn};
        uint16_t opened = flow->opened;
        *flow = (struct flow){};
        for (int group = 0; opened >> group; group++)
            if (opened >> group & 1)
                instance_deliver(group, header, NULL);
        drain_queue();
        i = -1; /* its handlers may have closed another */
    }
    if (current->exited)
        current->is_live = false;
}
