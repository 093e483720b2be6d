/* What the Rust library offers to built-in stages. */
#ifndef GUEST_H
#define GUEST_H

#include <fwp.h>

struct bytes {
    const char *data;
    size_t len;
};

/* ---- httparse ---- */

struct httparse_head {
    struct bytes method, target;
    size_t minor_version, count;
    struct {
        struct bytes name, value;
    } headers[100];
};

/* text is a whole head. Returns 0, or the status to refuse it with. */
int httparse_head(struct bytes text, struct httparse_head *head);
bool httparse_chunk_size(struct bytes line, uint64_t *size);

/* ---- rustls. The bytes that it returns are the caller's to free. ---- */

struct rustls_settings {
    const struct rustls_certificate {
        struct bytes chain, key; /* PEM */
    } *pairs;
    size_t count;
    struct bytes alpn; /* joined by commas */
    struct bytes client_ca;
    bool client_optional, only_1_3;
    size_t blamed; /* the pair that a problem is about, or `count` for none */
};

struct rustls_output {
    struct bytes to_client, plain;
    bool established, client_ended, failed;
};

struct rustls_facts {
    struct bytes server_name, alpn, client_certificate;
};

/* Returns what is wrong, or NULL. */
const char *rustls_configure(struct rustls_settings *settings, const void **config);
void *rustls_open(const void *config);
struct rustls_output rustls_work(void *session, struct bytes received, struct bytes send, bool end);
struct rustls_facts rustls_facts(const void *session);
void rustls_close(void *session);

#endif
