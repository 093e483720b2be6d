/* The functions that a board must give the kernel. The kernel calls them in privileged mode, one at
 * a time. It never runs a handler for a device's interrupt: an interrupt only ends the wait in
 * cpu_wait. A board may leave out a link that it lacks; and the store and the wall clock, if no
 * chain on it has `caplets`. */
#ifndef BOARD_H
#define BOARD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define REGISTER(address) (*(volatile uint32_t *)(address))

void board_start(void);
void board_print(char c);

uint64_t board_now_ns(void);                        /* never goes back */
__attribute__((weak)) uint64_t board_wall_ns(void); /* since 1970, UTC */

/* Sleeps until `until_ns` at the latest, or until the link has input. It may return early. */
void board_sleep(uint64_t until_ns);

/* Random bytes from a hardware generator. Keys and nonces come from them, so they must differ on
 * every boot. */
bool board_entropy(void *to, size_t len);

/* Read and write one of the two copies of the ledger. A write that has returned true survives a
 * power cut, and a write that is cut short harms only its own copy. A copy that was never written
 * reads as all zeros or all ones. */
bool board_load(int copy, void *to, size_t len);
bool board_store(int copy, const void *from, size_t len);

/* Each link is off until it is turned on. */
void board_ethernet_power(bool is_on, const uint8_t *mac);
/* Receives a frame, without its checksum, and returns its length: 0 if there is no frame, and more
 * than `room` if it was cut short. */
size_t board_ethernet_receive(uint8_t *to, size_t room);
void board_ethernet_send(const uint8_t head[14], const uint8_t *body, size_t len);

void board_serial_power(bool is_on);
int board_serial_receive(void); /* a byte, or -1 if none has come */
void board_serial_send(uint8_t byte);

/* ---- What the kernel offers ---- */

/* Stops the core until one of these interrupts is raised. Bit n stands for interrupt n. */
void cpu_wait(uint32_t interrupts);

#endif
