/* A virtio-net driver, for version 1 devices on the MMIO transport. It carries only the UDP
 * datagrams of the link to the host (link.h). */
#include "../../stages/inet.h"
#include "machine.h"
#include <stdatomic.h>

/* The offsets of the device's registers. */
enum {
    VENDOR = 0x0c,
    DRIVER_FEATURES = 0x20,
    DRIVER_FEATURES_SELECT = 0x24,
    QUEUE_SELECT = 0x30,
    QUEUE_SIZE = 0x38,
    QUEUE_READY = 0x44,
    QUEUE_NOTIFY = 0x50,
    INTERRUPT_ACK = 0x64,
    STATUS = 0x70,
    QUEUE_DESCRIPTORS = 0x80,
    QUEUE_AVAILABLE = 0x90,
    QUEUE_USED = 0xa0,
};

/* The bits of STATUS, which a driver sets one after another. */
enum {
    STATUS_ACKNOWLEDGE = 1,
    STATUS_DRIVER = 2,
    STATUS_DRIVER_OK = 4,
    STATUS_FEATURES_OK = 8,
};

#define RECEIVE_QUEUE 0
#define TRANSMIT_QUEUE 1
#define FEATURE_EVENT_IDX (1 << 29) /* in the first word of features */
#define FEATURE_VERSION_1 1         /* in the second */
#define DESCRIPTOR_DEVICE_WRITES 2
#define ALL_INTERRUPTS 3
#define VENDOR_QEMU 0x554d4551
#define ETHERTYPE_IPV4 0x0800

/* Firecracker delivers nothing until 64 KiB are posted; the link's window comes on top of that. */
#define BUFFERS 64
#define BUFFER_SIZE 2048

/* A buffer holds virtio's header, and then an Ethernet frame with its parts at these offsets. */
#define VIRTIO_HEADER 12
#define IP (VIRTIO_HEADER + 14)
#define UDP (IP + 20)
#define PAYLOAD (UDP + 8)

/* A split virtqueue. With EVENT_IDX, each side says at which index it next wants to be told. */
struct queue {
    struct {
        uint64_t address;
        uint32_t len;
        uint16_t flags, next;
    } descriptors[BUFFERS];
    struct {
        uint16_t flags, index, ring[BUFFERS], interrupt_after;
    } available;
    _Alignas(ABI_PAGE) struct {
        uint16_t flags, index;
        struct {
            uint32_t id, len;
        } ring[BUFFERS];
        uint16_t notify_after;
    } used;
};

/* ring0.S uses these three. */
volatile struct queue net_receive;
uint16_t net_taken;            /* how many of the receive queue's used entries have been read */
volatile bool net_interrupted; /* ring0.S sets this at each interrupt */

static volatile struct queue transmit;
static uint8_t receive_buffers[BUFFERS][BUFFER_SIZE], transmit_buffers[BUFFERS][BUFFER_SIZE];
static volatile uint32_t *registers;
/* QEMU raises no interrupt until the previous one is acknowledged, so the host's probe of a running
 * guest would go unnoticed. Acknowledging costs a VM exit that delays the reply, so it is put off
 * under Firecracker, which does not need it. */
static bool acknowledge_at_once;

static void write_register(uint32_t offset, uint64_t value)
{
    registers[offset / 4] = (uint32_t)value;
}

static void start_queue(uint32_t index, volatile struct queue *queue,
                        uint8_t (*buffers)[BUFFER_SIZE])
{
    for (uint16_t n = 0; n < BUFFERS; n++) {
        queue->descriptors[n].address = physical(buffers[n]);
        queue->descriptors[n].len = BUFFER_SIZE;
        queue->descriptors[n].flags = queue == &net_receive ? DESCRIPTOR_DEVICE_WRITES : 0;
        queue->available.ring[n] = n;
    }
    write_register(QUEUE_SELECT, index);
    write_register(QUEUE_SIZE, BUFFERS);
    write_register(QUEUE_DESCRIPTORS, physical(queue->descriptors));
    write_register(QUEUE_AVAILABLE, physical(&queue->available));
    write_register(QUEUE_USED, physical(&queue->used));
    write_register(QUEUE_READY, 1);
}

void net_start(uint32_t offset_in_page)
{
    registers = (uint32_t *)(uintptr_t)(DEVICE + offset_in_page);
    acknowledge_at_once = registers[VENDOR / 4] == VENDOR_QEMU;
    write_register(STATUS, STATUS_ACKNOWLEDGE);
    write_register(STATUS, STATUS_ACKNOWLEDGE | STATUS_DRIVER);
    write_register(DRIVER_FEATURES_SELECT, 0);
    write_register(DRIVER_FEATURES, FEATURE_EVENT_IDX); /* to avoid interrupts for sent frames */
    write_register(DRIVER_FEATURES_SELECT, 1);
    write_register(DRIVER_FEATURES, FEATURE_VERSION_1);
    uint32_t negotiated = STATUS_ACKNOWLEDGE | STATUS_DRIVER | STATUS_FEATURES_OK;
    write_register(STATUS, negotiated);
    start_queue(RECEIVE_QUEUE, &net_receive, receive_buffers);
    start_queue(TRANSMIT_QUEUE, &transmit, transmit_buffers);
    net_receive.available.index = BUFFERS;
    write_register(STATUS, negotiated | STATUS_DRIVER_OK);
    write_register(QUEUE_NOTIFY, RECEIVE_QUEUE);
}

static void wait_for_frame(void)
{
    /* A device that has run short of buffers must be notified of new ones. Each write to a register
     * is a VM exit, so notify only after a quarter of the buffers: running short takes more frames
     * than that. */
    static uint16_t notified_at;
    if ((uint16_t)(net_taken - notified_at) >= BUFFERS / 4) {
        notified_at = net_taken;
        write_register(QUEUE_NOTIFY, RECEIVE_QUEUE);
    }
    while (net_receive.used.index == net_taken) {
        /* An interrupt can come between the acknowledgement and the halt, and not for a received
         * frame. QEMU would then raise none for the next frame, so machine_wait must return. */
        net_interrupted = false;
        write_register(INTERRUPT_ACK, ALL_INTERRUPTS);
        machine_wait();
    }
    if (acknowledge_at_once)
        write_register(INTERRUPT_ACK, ALL_INTERRUPTS);
    atomic_thread_fence(memory_order_acquire);
}

size_t wire_receive(struct datagram *datagram)
{
    for (;;) {
        wait_for_frame();
        uint16_t id = net_receive.used.ring[net_taken % BUFFERS].id % BUFFERS;
        const uint8_t *frame = receive_buffers[id];
        size_t len = inet_get16(frame + UDP + 4) - 8u;
        bool is_ours = inet_get16(frame + IP - 2) == ETHERTYPE_IPV4 && frame[IP + 9] == INET_UDP &&
                       len <= sizeof *datagram;
        if (is_ours)
            memcpy(datagram, frame + PAYLOAD, len);
        /* Give the buffer back to the device. */
        net_receive.available.ring[net_taken % BUFFERS] = id;
        atomic_thread_fence(memory_order_release);
        net_receive.available.index = ++net_taken + BUFFERS;
        net_receive.available.interrupt_after = net_taken;
        atomic_thread_fence(memory_order_seq_cst);
        if (is_ours)
            return len;
    }
}

static void put_address(uint8_t *at, uint32_t address)
{
    inet_put16(at, address >> 16);
    inet_put16(at + 2, address);
}

void wire_send(const struct datagram *datagram, size_t len)
{
    /* Use the first buffer whenever the queue is empty, so that light traffic dirties one page. */
    static uint16_t id;
    uint16_t index = transmit.available.index;
    while ((uint16_t)(index - transmit.used.index) >= BUFFERS)
        ;
    id = index == transmit.used.index ? 0 : (id + 1) % BUFFERS;

    uint8_t *frame = transmit_buffers[id];
    struct fwp_peer host = {.ip_version = 4, .protocol = INET_UDP};
    put_address(host.address, ABI_LINK_HOST);
    put_address(host.local_address, ABI_LINK_GUEST);
    /* Each MAC address is 02:00 and then the IP address. */
    frame[VIRTIO_HEADER] = frame[VIRTIO_HEADER + 6] = 2;
    put_address(frame + VIRTIO_HEADER + 2, ABI_LINK_HOST);
    put_address(frame + VIRTIO_HEADER + 8, ABI_LINK_GUEST);
    inet_put16(frame + IP - 2, ETHERTYPE_IPV4);
    inet_write_header(&(struct fwp_msg){.data = frame + UDP, .len = 8 + len}, &host);
    inet_put16(frame + UDP, ABI_LINK_PORT);
    inet_put16(frame + UDP + 2, ABI_LINK_PORT);
    inet_put16(frame + UDP + 4, 8 + len);
    memcpy(frame + PAYLOAD, datagram, len);

    transmit.descriptors[id].len = (uint32_t)(PAYLOAD + len);
    transmit.available.ring[index % BUFFERS] = id;
    /* An index that the device has passed, so that it raises no interrupt. */
    transmit.available.interrupt_after = index - 2 * BUFFERS;
    atomic_thread_fence(memory_order_release);
    transmit.available.index = index + 1;
    atomic_thread_fence(memory_order_seq_cst);
    if (transmit.used.notify_after == index)
        write_register(QUEUE_NOTIFY, TRANSMIT_QUEUE);
}
