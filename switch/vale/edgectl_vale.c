// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
/* A kernel module that runs a lookup plugin as a VALE switch's lookup function. docs/switch.md
 * shows its use.
 *
 * The switch has two sides: 0 is the clients', and 1 is the uplink's. Each side has one link, and
 * one port for each edgectl host. A frame from a link goes to one of the hosts, by a hash of its
 * client's key, or past them all to the other link. A frame from a host goes to the link on the
 * same side. */
#include <bsd_glue.h>

#include <net/netmap.h>

#include <netmap/netmap_kern.h>

#include <netmap/netmap_bdg.h>

#include <linux/filter.h>
#include <linux/jhash.h>

#define MAX_HOSTS 16
#define SHOWN 256 /* how many bytes of a frame the plugin sees */

/* A plugin's verdicts, as edge_lookup.h defines them. Any other verdict is for a host to act on. */
enum {
    PASS = 1,
    DROP,
    BROADCAST,
    EVERY_PACKET = 1 << 30
};

/* The same layout as struct edge_meta_ of edge_lookup.h. Of the addresses and of the ports, the
 * first is the client's and the second is the remote end's. */
struct meta {
    u8 key[40], has_key, from_uplink, ip_version, protocol;
    u32 len;
    u8 addresses[2][16];
    u16 ports[2], vlans[2];
    u8 client_mac[6], unused[2];
};

/* The plugin's copy of the start of a frame, laid out as an XDP buffer. */
struct view {
    u8 headroom[XDP_PACKET_HEADROOM - sizeof(struct meta)];
    struct meta meta;
    u8 data[SHOWN];
    u8 tailroom[SKB_DATA_ALIGN(sizeof(struct skb_shared_info))];
} __aligned(8);

/* The names of the links' ports and of the hosts' ports, indexed by side. */
static char *links[2], *hosts[2][MAX_HOSTS];
static int host_count[2];
module_param_named(clients, links[0], charp, 0444);
MODULE_PARM_DESC(clients, "the port on the clients' side, such as vale0:eth1");
module_param_named(uplink, links[1], charp, 0444);
MODULE_PARM_DESC(uplink, "the port on the other side, if there is one");
module_param_array_named(interfaces, hosts[0], charp, &host_count[0], 0444);
MODULE_PARM_DESC(interfaces, "each host's --interface");
module_param_array_named(uplinks, hosts[1], charp, &host_count[1], 0444);
MODULE_PARM_DESC(uplinks, "each host's --uplink, in the same order");

/* The index in the switch at which each port was last found. A port's index can change whenever
 * the port is opened again. */
static u8 link_hints[2], host_hints[2][MAX_HOSTS];
/* The switch's name, with its colon. */
static char bridge[NM_BDG_IFNAMSIZ + 1];
static struct bpf_prog __rcu *program;
static DEFINE_PER_CPU(struct view, views);
static struct xdp_rxq_info queue; /* a stand-in, since an XDP buffer must name a receive queue */

static bool is_named(const struct netmap_vp_adapter *port, const char *name)
{
    return port && name && !strcmp(port->up.name, name);
}

/* Returns the index of the port with this name, or NM_BDG_NOPORT. Tries *hint first, and updates
 * it. */
static u32 find_port(const struct nm_bridge *sw, const char *name, u8 *hint)
{
    u32 n = READ_ONCE(*hint);
    if (is_named(sw->bdg_ports[n], name))
        return n;
    for (n = 0; n < sw->bdg_active_ports; n++) {
        u32 index = sw->bdg_port_index[n];
        if (is_named(sw->bdg_ports[index], name)) {
            WRITE_ONCE(*hint, index);
            return index;
        }
    }
    return NM_BDG_NOPORT;
}

static u16 get16(const u8 *at)
{
    return at[0] << 8 | at[1];
}

/* Fills in the metadata from a frame's headers, as a host would. Returns false if only a host can
 * tell the frame's flow, as for a fragment, an ICMP error or a header that is cut short.
 *
 * `n ^ side` turns an index of source (0) or destination (1) into one of client or remote end. */
static bool parse(const u8 *at, const u8 *end, int side, struct meta *meta)
{
    u16 kind = get16(at + 12);
    bool is_first = true;
    int n;
    memcpy(meta->client_mac, side ? at : at + 6, 6);
    at += ETH_HLEN;
    for (n = 0; n < 2 && (kind == ETH_P_8021Q || kind == ETH_P_8021AD) && at + 4 <= end;
         n++, at += 4) {
        /* A tag with an id of 0 only gives a priority, so the next tag counts as the outer. */
        meta->vlans[!!meta->vlans[0]] = get16(at) & 0xfff;
        kind = get16(at + 2);
    }
    if (kind == ETH_P_IP && at + 20 <= end) {
        /* IPv4 addresses are stored in their IPv6-mapped form. */
        for (n = 0; n < 2; n++) {
            memset(meta->addresses[n ^ side] + 10, 0xff, 2);
            memcpy(meta->addresses[n ^ side] + 12, at + 12 + 4 * n, 4);
        }
        /* is_first is false for any fragment: 0x3fff covers the offset and "more fragments". */
        meta->ip_version = 4, meta->protocol = at[9], is_first = !(get16(at + 6) & 0x3fff);
        at += (at[0] & 15) * 4;
    } else if (kind == ETH_P_IPV6 && at + 40 <= end) {
        for (n = 0; n < 2; n++)
            memcpy(meta->addresses[n ^ side], at + 8 + 16 * n, 16);
        meta->ip_version = 6, meta->protocol = at[6];
        /* Skip the hop-by-hop (0), routing (43) and destination options (60) headers. */
        for (at += 40;
             (meta->protocol == 0 || meta->protocol == 43 || meta->protocol == 60) && at + 2 <= end;
             at += 8 + at[1] * 8)
            meta->protocol = at[0];
    } else {
        return true;
    }
    /* 44 is IPv6's fragment header. */
    if (!is_first || meta->protocol == 44 || at + 4 > end)
        return false;
    /* Neighbour discovery is the link's own control traffic, which a plugin sees as version 0. */
    if (meta->protocol == IPPROTO_ICMPV6 && at[0] >= 133 && at[0] <= 137)
        meta->ip_version = 0;
    for (n = 0; n < 2 && (meta->protocol == IPPROTO_TCP || meta->protocol == IPPROTO_UDP); n++)
        meta->ports[n ^ side] = get16(at + 2 * n);
    /* ICMP other than echo (0 and 8), and ICMPv6 errors (below 128), may be about another flow. */
    return !(meta->protocol == IPPROTO_ICMP && at[0] != 0 && at[0] != 8) &&
           !(meta->protocol == IPPROTO_ICMPV6 && at[0] < 128);
}

/* Runs the plugin on a frame. Returns its verdict, and sets *hash from the client's key or else
 * its address. Without a plugin the verdict is 0 and *hash is left alone, so all frames go to the
 * first host. */
static u32 ask(const u8 *frame, u32 len, int side, u32 *hash)
{
    u32 verdict = 0;
    struct bpf_prog *current_program;
    local_bh_disable();
    rcu_read_lock();
    current_program = rcu_dereference(program);
    if (current_program) {
        struct view *view = this_cpu_ptr(&views);
        struct meta *meta = &view->meta;
        struct xdp_buff buffer;
        bool is_whole;
        u32 shown = min_t(u32, len, SHOWN);
        *meta = (struct meta){.from_uplink = side, .len = len};
        memcpy(view->data, frame, shown);
        is_whole = parse(view->data, view->data + shown, side, meta);
        xdp_init_buff(&buffer, sizeof *view, &queue);
        xdp_prepare_buff(&buffer, view->headroom, XDP_PACKET_HEADROOM, shown, true);
        buffer.data_meta = meta;
        verdict = bpf_prog_run(current_program, &buffer) & ~EVERY_PACKET;
        if (!is_whole)
            verdict = 0; /* leave the frame to a host, which runs the plugin itself */
        *hash = meta->has_key ? jhash(meta->key, sizeof meta->key, 0)
                              : jhash(meta->addresses[0], sizeof meta->addresses[0], 0);
    }
    rcu_read_unlock();
    local_bh_enable();
    return verdict;
}

/* Chooses the port, and the ring of that port, for a frame that came from this side's link. */
static u32 from_link(const struct nm_bridge *sw, const u8 *frame, u32 len, int side, u8 *ring)
{
    u32 hash = 0, host, port;
    switch (ask(frame, len, side, &hash)) {
    case DROP:
        return NM_BDG_NOPORT;
    case BROADCAST:
        /* With an uplink, each host would pass its copy on again. */
        if (!links[1])
            return NM_BDG_BROADCAST;
        fallthrough;
    case PASS:
        return find_port(sw, links[!side], &link_hints[!side]);
    }
    host = hash % host_count[0];
    port = find_port(sw, hosts[side][host], &host_hints[side][host]);
    if (port != NM_BDG_NOPORT)
        *ring = (hash >> 16) % clamp_t(u32, sw->bdg_ports[port]->up.num_rx_rings, 1, 16);
    return port;
}

/* The switch's lookup function: returns the port that a frame goes to. */
static u32 lookup(struct nm_bdg_fwd *slot, u8 *ring, struct netmap_vp_adapter *from, void *unused)
{
    u32 len = slot->ft_len - slot->ft_offset;
    int side, host;
    if (len < ETH_HLEN || slot->ft_flags & NS_INDIRECT)
        return NM_BDG_NOPORT;
    for (side = 0; side < 2; side++) {
        if (is_named(from, links[side]))
            return from_link(from->na_bdg, (u8 *)slot->ft_buf + slot->ft_offset, len, side, ring);
        for (host = 0; host < host_count[side]; host++)
            if (is_named(from, hosts[side][host]))
                return find_port(from->na_bdg, links[side], &link_hints[side]);
    }
    return NM_BDG_NOPORT;
}

static struct netmap_bdg_ops operations = {.lookup = lookup};

/* Replaces the plugin, and frees the old one once no CPU can be running it. */
static void install(struct bpf_prog *new)
{
    struct bpf_prog *old = rcu_replace_pointer(program, new, true);
    synchronize_rcu();
    if (old)
        bpf_prog_put(old);
}

/* Handles a write to the `program` parameter. The text is one of the writer's own descriptors, for
 * a program that the kernel has verified; -1 unloads the plugin. The kernel runs one setter at a
 * time. */
static int set_program(const char *text, const struct kernel_param *unused)
{
    struct bpf_prog *new = NULL;
    int descriptor, error = kstrtoint(text, 10, &descriptor);
    if (error || THIS_MODULE->state != MODULE_STATE_LIVE)
        return -EINVAL;
    /* The switch may have been made anew, which forgets its lookup function. */
    error = netmap_bdg_regops(bridge, &operations, NULL, NULL);
    if (error)
        return -error;
    if (descriptor >= 0)
        new = bpf_prog_get_type_dev(descriptor, BPF_PROG_TYPE_XDP, false);
    if (IS_ERR(new))
        return PTR_ERR(new);
    install(new);
    return 0;
}

static const struct kernel_param_ops program_operations = {.set = set_program};
module_param_cb(program, &program_operations, NULL, 0200);
MODULE_PARM_DESC(program, "edgectl writes this when it loads a plugin");

static int __init start(void)
{
    const char *colon = links[0] ? strchr(links[0], ':') : NULL;
    int error;
    if (!colon || colon - links[0] + 2 > sizeof bridge || !host_count[0] ||
        host_count[1] != (links[1] ? host_count[0] : 0)) {
        pr_err("edgectl_vale: give clients= and interfaces=; and with uplink=, as many uplinks=\n");
        return -EINVAL;
    }
    memcpy(bridge, links[0], colon - links[0] + 1);
    queue.dev = init_net.loopback_dev;
    error = netmap_bdg_regops(bridge, &operations, NULL, NULL);
    if (error)
        pr_err("edgectl_vale: cannot take over %s (error %d); attach a port to it first\n", bridge,
               error);
    return -error;
}

static void __exit stop(void)
{
    netmap_bdg_regops(bridge, NULL, NULL, NULL);
    install(NULL);
}

module_init(start);
module_exit(stop);
MODULE_DESCRIPTION("An edgectl lookup plugin as a VALE switch's lookup function");
/* The kernel lets only such a module run eBPF programs. */
MODULE_LICENSE("GPL");
