#ifndef PROXY_H
#define PROXY_H

#include <fwp.h>

#define MAX_NAME 255
#define MAX_PROXY_HEADER 112

/* hello.c. Returns false if more of the stream is needed to tell. Otherwise `name` is the server
 * that a ClientHello asks for, or empty. */
bool hello_server_name(const uint8_t *data, size_t len, char name[MAX_NAME + 1]);

/* preamble.c. Writes the PROXY protocol's header in version 1 or 2, and returns its length. */
size_t proxy_header_write(uint8_t to[MAX_PROXY_HEADER], const struct fwp_peer *peer, char version);

/* reserve.c. A place is the two counters that a connection to a backend has added to, or zeros. */
struct reservation {
    uint16_t *of_backend, *of_address;
};

/* Returns false if this client's address may have no more connections to the backend now. */
bool reserve_take(struct reservation *reservation, const struct fwp_peer *peer,
                  const char *backend);
void reserve_release(struct reservation *reservation);

#endif
