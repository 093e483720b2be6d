/* The interface between main.c and one way of giving each client a fresh counter. A program is
 * main.c and one other file of this folder, which defines prepare() and serve(). */
#pragma once
#include <stddef.h>

#pragma GCC diagnostic ignored "-Wunused-parameter" /* a counter need not read its message */

/* Called once, with argv, before the first client. */
void prepare(char **arguments);

/* Starts a counter, hands it the message, calls reply() with its answer, and then ends it. */
void serve(const char *message, size_t len);

/* Sends the answer to the current client. main.c defines this. */
void reply(const char *text, size_t len);
