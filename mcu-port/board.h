/* All that the kernel asks of a board. It calls these privileged, one at a time, and never takes a
 * device's interrupt: one only ends the wait in cpu_wait. A link that the board lacks may be left
 * out, and so may the store and the wall clock if no chain on it has `caplets`. */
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

/* Sleeps until then at the latest, or until the link has something. It may return early. */
void board_sleep(uint64_t until_ns);

/* From a hardware generator. Keys and nonces come from it, so it must differ on every boot. */
bool board_entropy(void *to, size_t len);

/* Two copies of the ledger. A write that has returned true outlasts a power cut, and one that is
 * cut short harms only its own copy. What was never written reads as all zeros or all ones. */
bool board_load(int copy, void *to, size_t len);
bool board_store(int copy, const void *from, size_t len);

/* Each link is off until it is turned on. */
void board_ethernet_power(bool is_on, const uint8_t *mac);
/* Takes a frame, without its checksum. 0 if there is none; over `room` if it was cut. */
size_t board_ethernet_receive(uint8_t *to, size_t room);
void board_ethernet_send(const uint8_t head[14], const uint8_t *body, size_t len);

void board_serial_power(bool is_on);
int board_serial_receive(void); /* or -1 */
void board_serial_send(uint8_t byte);

/* ---- What the kernel offers ---- */

/* Stops the core until one of these interrupts, of the first 32, is raised. */
void cpu_wait(uint32_t interrupts);

#endif
