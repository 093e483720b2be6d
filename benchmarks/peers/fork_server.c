/* An HTTP server with a process for each connection, which bench_web.py compares with edgectl.
 *
 * With PAGE CERT KEY, it answers every request with that page over TLS. Compiled with INPUTS,
 * OUTPUTS and a model, it takes no arguments and answers as the `infer` stage does. */
#define _GNU_SOURCE
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static char page[4096];
static size_t page_len;

/* Each variant defines the same five operations:
 *   prepare(argv)        sets up before the first fork, and is false on failure
 *   handshake(fd)        starts a connection, and is false on failure
 *   receive, transmit    work as read() and write() do
 *   answer(body)         leaves the response's body in `page`
 * INPUTS is the length of a request's body. */
#ifdef INPUTS
void model(const void *input, void *output);

void *model_malloc(size_t len)
{
    return malloc(len);
}

#define prepare(argv) (argv)
#define handshake(fd) 1
#define receive(fd, to, len) read(fd, to, len)
#define transmit(fd, data, len) write(fd, data, len)

static void answer(const unsigned char *body)
{
    static float input[INPUTS], scores[OUTPUTS];
    for (int n = 0; n < INPUTS; n++)
        input[n] = body[n] / 255.0f;
    model(input, scores);
    int best = 0;
    for (int n = 0; n < OUTPUTS; n++)
        best = scores[n] > scores[best] ? n : best;
    char *to = page + sprintf(page, "{\"class\":%d,\"scores\":[", best);
    for (int n = 0; n < OUTPUTS; n++)
        to += sprintf(to, "%.9g,", scores[n]);
    to--; /* back over the last comma */
    to += sprintf(to, "]}\n");
    page_len = (size_t)(to - page);
}
#else
#include <openssl/ssl.h>

static SSL *session;

#define INPUTS 0
#define handshake(fd) (SSL_set_fd(session, fd) && SSL_accept(session) == 1)
#define receive(fd, to, len) ((void)fd, SSL_read(session, to, (int)(len)))
#define transmit(fd, data, len) SSL_write(session, data, (int)(len))
#define answer(body)

/* One handshake before the first fork fills OpenSSL's caches for every child. */
static int warm_up(SSL_CTX *context)
{
    SSL *server = SSL_new(context), *client = SSL_new(SSL_CTX_new(TLS_client_method()));
    BIO *near, *far;
    BIO_new_bio_pair(&near, 0, &far, 0);
    SSL_set_bio(server, near, near);
    SSL_set_bio(client, far, far);
    SSL_set_ciphersuites(client, "TLS_AES_128_GCM_SHA256");
    for (int flight = 0; flight < 2; flight++) {
        SSL_connect(client);
        SSL_accept(server);
    }
    return SSL_is_init_finished(server);
}

static int prepare(char **argv)
{
    FILE *file = fopen(argv[1], "r");
    page_len = file ? fread(page, 1, sizeof page, file) : 0;
    SSL_CTX *context = SSL_CTX_new(TLS_server_method());
    SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_set_read_ahead(context, 1);
    return page_len && SSL_CTX_use_certificate_chain_file(context, argv[2]) &&
           SSL_CTX_use_PrivateKey_file(context, argv[3], SSL_FILETYPE_PEM) && warm_up(context) &&
           (session = SSL_new(context));
}
#endif

static void serve(int fd)
{
    static char request[1024 + INPUTS], response[256 + sizeof page];
    for (;;) {
        char *end = NULL; /* of the headers: the "\r\n\r\n" before the body */
        size_t len = 0;
        while (!end || request + len < end + 4 + INPUTS) {
            ssize_t got = receive(fd, request + len, sizeof request - len);
            if (got <= 0)
                return;
            len += (size_t)got;
            end = memmem(request, len, "\r\n\r\n", 4);
        }
        answer((unsigned char *)end + 4);
        len = (size_t)sprintf(response, "HTTP/1.1 200 OK\r\nContent-Length: %zu\r\n\r\n", page_len);
        memcpy(response + len, page, page_len);
        if (transmit(fd, response, len + page_len) <= 0 ||
            memmem(request, (size_t)(end - request), "Connection: close", 17))
            return;
    }
}

int main(int argc, char **argv)
{
    int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(7000)};
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    if (argc != (INPUTS ? 1 : 4) || !prepare(argv) ||
        bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 4096)) {
        perror("cannot start");
        return 1;
    }
    signal(SIGCHLD, SIG_IGN);
    alarm(600); /* ends a server that its benchmark has left behind */
    for (;;) {
        int fd = accept(listener, NULL, NULL);
        if (fd >= 0 && !fork()) {
            close(listener);
            if (handshake(fd))
                serve(fd);
            _exit(0);
        }
        close(fd);
    }
}
