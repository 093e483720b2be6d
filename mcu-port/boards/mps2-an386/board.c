/* Arm's MPS2 board with the AN386 image. Its console and serial link are CMSDK UARTs, and its clock
 * and alarm are CMSDK timers. */
#include "board.h"

/* The devices' base addresses, and the board's constants. */
enum {
    CLOCK = 0x40000000,
    ALARM = 0x40001000,
    CONSOLE = 0x40004000,
    SERIAL = 0x40005000,
    WAKE_INTERRUPTS = 1 << 2 | 1 << 9 | 1 << 13, /* the serial link, the alarm, Ethernet */
    NS_PER_TICK = 40,
    BAUD_115200 = 217, /* the UART's divider */
};

/* The offsets of registers. */
enum {
    TIMER_CONTROL = 0,
    TIMER_VALUE = 4,
    TIMER_RELOAD = 8,
    TIMER_CLEAR = 12
};
enum {
    UART_DATA = 0,
    UART_STATE = 4,
    UART_CONTROL = 8,
    UART_CLEAR = 12,
    UART_DIVIDER = 16
};
/* Their bits. In UART_STATE, UART_TX and UART_RX say that that buffer is full. */
enum {
    TIMER_ENABLE = 1,
    UART_TX = 1,
    UART_RX = 2,
    INTERRUPT_ENABLE = 8
};

void board_start(void)
{
    REGISTER(CLOCK + TIMER_RELOAD) = REGISTER(ALARM + TIMER_RELOAD) = UINT32_MAX;
    REGISTER(CLOCK + TIMER_CONTROL) = TIMER_ENABLE;
    REGISTER(CONSOLE + UART_DIVIDER) = REGISTER(SERIAL + UART_DIVIDER) = BAUD_115200;
    REGISTER(CONSOLE + UART_CONTROL) = UART_TX;
}

static void uart_send(uint32_t uart, uint8_t byte)
{
    while (REGISTER(uart + UART_STATE) & UART_TX)
        ;
    REGISTER(uart + UART_DATA) = byte;
}

void board_print(char c)
{
    uart_send(CONSOLE, (uint8_t)c);
}

void board_serial_power(bool is_on)
{
    REGISTER(SERIAL + UART_CONTROL) = is_on ? UART_TX | UART_RX | INTERRUPT_ENABLE : 0;
}

int board_serial_receive(void)
{
    REGISTER(SERIAL + UART_CLEAR) = UART_RX;
    return REGISTER(SERIAL + UART_STATE) & UART_RX ? (int)REGISTER(SERIAL + UART_DATA) : -1;
}

void board_serial_send(uint8_t byte)
{
    uart_send(SERIAL, byte);
}

/* Extends the 32-bit timer, which counts down and wraps every 171 s. No wrap is missed, because no
 * sleep or cpu_limit is that long. */
uint64_t board_now_ns(void)
{
    static uint64_t ticks;
    ticks += (uint32_t)(~REGISTER(CLOCK + TIMER_VALUE) - (uint32_t)ticks);
    return ticks * NS_PER_TICK;
}

void board_sleep(uint64_t until_ns)
{
    uint64_t now = board_now_ns();
    if (until_ns <= now)
        return;
    /* In units of 8 ns, so that 32 bits hold 34 s and the division below needs only 32 bits. */
    uint64_t units = (until_ns - now) / 8;
    REGISTER(ALARM + TIMER_VALUE) =
        (units >> 32 ? UINT32_MAX : (uint32_t)units) / (NS_PER_TICK / 8) + 1;
    REGISTER(ALARM + TIMER_CONTROL) = TIMER_ENABLE | INTERRUPT_ENABLE;
    cpu_wait(WAKE_INTERRUPTS);
    REGISTER(ALARM + TIMER_CONTROL) = 0;
    REGISTER(ALARM + TIMER_CLEAR) = 1;
}
