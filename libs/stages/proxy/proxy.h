/* The helpers of the `proxy` stage, whose hooks are in proxy.c. */
#ifndef PROXY_H
#define PROXY_H

#include <fwp.h>

#define MAX_NAME 255 /* bytes of a TLS server name */
#define MAX_PROXY_HEADER 112

/* hello.c. Reads the start of a client's stream, and sets `name` to the server that a TLS
 * ClientHello there asks for, or to "" if there is none. Returns false if more of the stream is
 * needed to tell. */
bool hello_server_name(const uint8_t *data, size_t len, char name[MAX_NAME + 1]);

/* preamble.c. Writes the PROXY protocol's header, and returns its length. `version` is the
 * character '1' or '2'. */
size_t proxy_header_write(uint8_t to[MAX_PROXY_HEADER], const struct fwp_peer *peer, char version);

/* reserve.c. The two counters that a connection to a backend has incremented; or NULLs. */
struct reservation {
    uint16_t *of_backend, *of_address;
};

/* Counts a new connection to the backend. Returns false if the client's address may have no more of
 * them now. */
bool reserve_take(struct reservation *reservation, const struct fwp_peer *peer,
                  const char *backend);
void reserve_release(struct reservation *reservation);

#endif
