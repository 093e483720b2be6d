/* A virtio-net driver, for version 1 devices on the MMIO transport, that carries only the link. */
#include "../../stages/inet.h"
#include "machine.h"
#include <stdatomic.h>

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

/* Firecracker delivers nothing until 64 KiB are posted; the link's window comes on top of that. */
#define BUFFERS 64
#define BUFFER_SIZE 2048
#define VIRTIO_HEADER 12
#define IP (VIRTIO_HEADER + 14)
#define UDP (IP + 20)
#define PAYLOAD (UDP + 8)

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

/* ring0.S reads these two. */
volatile struct queue net_receive;
uint16_t net_taken;

static volatile struct queue transmit;
static uint8_t receive_buffers[BUFFERS][BUFFER_SIZE], transmit_buffers[BUFFERS][BUFFER_SIZE];
static volatile uint32_t *registers;
/* QEMU raises no interrupt until the last is acknowledged, so a probe would go unnoticed. That exit
 * delays the reply, and Firecracker does without. */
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
        queue->descriptors[n].flags = queue == &net_receive ? 2 : 0; /* the device writes */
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
    acknowledge_at_once = registers[VENDOR / 4] == 0x554d4551;
    write_register(STATUS, 1); /* seen */
    write_register(STATUS, 3); /* driven */
    write_register(DRIVER_FEATURES_SELECT, 0);
    write_register(DRIVER_FEATURES,
                   1 << 29); /* EVENT_IDX, to be spared interrupts for sent frames */
    write_register(DRIVER_FEATURES_SELECT, 1);
    write_register(DRIVER_FEATURES, 1); /* VERSION_1 */
    write_register(STATUS, 11);         /* features agreed */
    start_queue(0, &net_receive, receive_buffers);
    start_queue(1, &transmit, transmit_buffers);
    net_receive.available.index = BUFFERS;
    write_register(STATUS, 15); /* running */
    write_register(QUEUE_NOTIFY, 0);
}

static void wait_for_frame(void)
{
    /* A device that ran short of buffers has to be told of new ones. That takes more frames than
     * these, and each write to a register is an exit. */
    static uint16_t notified_at;
    if ((uint16_t)(net_taken - notified_at) >= BUFFERS / 4) {
        notified_at = net_taken;
        write_register(QUEUE_NOTIFY, 0);
    }
    while (net_receive.used.index == net_taken) {
        write_register(INTERRUPT_ACK, 3);
        machine_wait();
    }
    if (acknowledge_at_once)
        write_register(INTERRUPT_ACK, 3);
    atomic_thread_fence(memory_order_acquire);
}

size_t wire_receive(struct datagram *datagram)
{
    for (;;) {
        wait_for_frame();
        uint16_t id = net_receive.used.ring[net_taken % BUFFERS].id % BUFFERS;
        const uint8_t *frame = receive_buffers[id];
        size_t len = inet_get16(frame + UDP + 4) - 8u;
        bool is_ours = inet_get16(frame + IP - 2) == 0x0800 && frame[IP + 9] == INET_UDP &&
                       len <= sizeof *datagram;
        if (is_ours)
            memcpy(datagram, frame + PAYLOAD, len);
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
    /* The first buffer whenever it is free, so that light traffic dirties one page. */
    static uint16_t id;
    uint16_t index = transmit.available.index;
    while ((uint16_t)(index - transmit.used.index) >= BUFFERS)
        ;
    id = index == transmit.used.index ? 0 : (id + 1) % BUFFERS;

    uint8_t *frame = transmit_buffers[id];
    struct fwp_peer host = {.ip_version = 4, .protocol = INET_UDP};
    put_address(host.address, ABI_LINK_HOST);
    put_address(host.local_address, ABI_LINK_GUEST);
    frame[VIRTIO_HEADER] = frame[VIRTIO_HEADER + 6] = 2;
    put_address(frame + VIRTIO_HEADER + 2, ABI_LINK_HOST);
    put_address(frame + VIRTIO_HEADER + 8, ABI_LINK_GUEST);
    inet_put16(frame + IP - 2, 0x0800);
    inet_write_header(&(struct fwp_msg){.data = frame + UDP, .len = 8 + len}, &host);
    inet_put16(frame + UDP, ABI_LINK_PORT);
    inet_put16(frame + UDP + 2, ABI_LINK_PORT);
    inet_put16(frame + UDP + 4, 8 + len);
    memcpy(frame + PAYLOAD, datagram, len);

    transmit.descriptors[id].len = (uint32_t)(PAYLOAD + len);
    transmit.available.ring[index % BUFFERS] = id;
    transmit.available.interrupt_after = index - 2 * BUFFERS;
    atomic_thread_fence(memory_order_release);
    transmit.available.index = index + 1;
    atomic_thread_fence(memory_order_seq_cst);
    if (transmit.used.notify_after == index)
        write_register(QUEUE_NOTIFY, 1);
}
