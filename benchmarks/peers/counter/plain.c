/* The baseline, with no isolation: the server process itself answers every client with 1. */
#include "counter.h"
#include <stdio.h>

void prepare(char **arguments)
{
}

void serve(const char *message, size_t len)
{
    char line[16];
    reply(line, (size_t)snprintf(line, sizeof line, "%u\n", 1));
}
