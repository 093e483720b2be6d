/* The PROXY protocol's header, which tells a backend who the client is. */
#include "../inet.h"
#include "proxy.h"
#include <stdio.h>

#define TCP_OVER_IPV4 0x11
#define TCP_OVER_IPV6 0x21

/* Writes a space and then the address as text, and returns the length. */
static int put_address(char *to, const uint8_t *address, bool v4)
{
    int len = 0;
    for (int n = 0; n < (v4 ? 4 : 8); n++) {
        if (v4)
            len += sprintf(to + len, "%c%u", n ? '.' : ' ', address[n]);
        else
            len += sprintf(to + len, "%c%x", n ? ':' : ' ', inet_get16(address + 2 * n));
    }
    return len;
}

size_t proxy_header_write(uint8_t to[MAX_PROXY_HEADER], const struct fwp_peer *peer, char version)
{
    bool v4 = peer->ip_version == 4;
    if (version == '1') {
        char *text = (char *)to;
        text += sprintf(text, "PROXY TCP%u", peer->ip_version);
        text += put_address(text, peer->address, v4);
        text += put_address(text, peer->local_address, v4);
        text += sprintf(text, " %u %u\r\n", peer->port, peer->local_port);
        return (size_t)(text - (char *)to);
    }
    size_t size = v4 ? 4 : 16;
    memcpy(to, "\r\n\r\n\0\r\nQUIT\n\x21", 13); /* the signature, then version 2's PROXY command */
    to[13] = v4 ? TCP_OVER_IPV4 : TCP_OVER_IPV6;
    inet_put16(to + 14, 2 * size + 4); /* the length of the rest */
    memcpy(to + 16, peer->address, size);
    memcpy(to + 16 + size, peer->local_address, size);
    inet_put16(to + 16 + 2 * size, peer->port);
    inet_put16(to + 18 + 2 * size, peer->local_port);
    return 20 + 2 * size;
}
