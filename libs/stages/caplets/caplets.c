/* The `caplets` stage, which admits only requests that carry a valid capability token. token.c
 * verifies a request. It then waits in a queue while the host's ledger checks it for replay and
 * revocation, one request at a time, and goes on to the next stage as "PROCEDURE\nBODY". A reply on
 * its connection is sealed with the request's key. */
#include "runtime.h"
#include "token.h"
#include <stdlib.h>
#include <string.h>

#define REVOKE "caplets.revoke" /* the procedure that revokes the token whose id is its body */
#define REVOKED UINT64_MAX      /* a revoked token's counter in the ledger */
#define MIN_KEY_LEN 32
#define ASK_AGAIN_NS 200000
#define LEDGER_TIMEOUT_NS 5000000000

enum {
    MAX_PENDING = 64,
    /* The status of a kept reply that is sent again. Any other status is 0 or a reason. */
    REPEATED = 128,
    REPLY_HEAD = 2 + NONCE_SIZE + 1, /* the version, the type, the nonce and the status */
    MAX_REPLY = MAX_DATAGRAM - REPLY_HEAD - SEAL_SIZE,
};

/* A connection's context. A connection belongs to the first token that is admitted on it. Otherwise
 * another token's holder could forge the connection's address, and have a reply sealed with their
 * own key. */
struct session {
    uint64_t token;           /* its id */
    uint64_t sequence;        /* of the last request that was admitted */
    uint8_t key[KEY_SIZE];    /* of that request */
    uint8_t shared[KEY_SIZE]; /* the secret from a HELLO */
    bool has_shared;
    struct bytes reply; /* the last reply, kept in case it is lost and the request comes again */
};

/* A verified request that waits for the ledger. `message` is what the next stage will get. */
struct pending_request {
    struct pending_request *next;
    uint32_t conn;
    uint64_t token, sequence;
    struct request request;
    uint8_t message[];
};

static struct bytes key;
static bool needs_hello;
static struct pending_request *queue_head;
static uint64_t give_up_ns; /* for the request at the head of the queue */
static bool awaits_answer;

static void on_init(void)
{
    const char *text = fwp_setting("key"), *space = " \t\r\n";
    size_t start = strspn(text, space), end = strlen(text);
    while (end > start && strchr(space, text[end - 1]))
        end--;
    key = (struct bytes){(uint8_t *)text + start, end - start};
    if (*text && key.len < MIN_KEY_LEN) /* it is empty while a build tries init */
        rt_crash("the key is shorter than 32 characters; make one with `edgectl cap key FILE`");
#ifdef __x86_64__
    /* Makes hmac.c choose its code now, so that the choice is in the snapshot. */
    hmac_sha256((uint8_t[KEY_SIZE]){}, "", 0, "", 0);
#endif
    needs_hello = !strcmp(fwp_setting("forward_secrecy"), "required");
}

/* Sends a reply. Its nonce is random, because a replayed request has the same key and may get
 * another answer. */
static void send_sealed(uint32_t conn, const uint8_t *reply_key, int status, struct bytes body)
{
    uint8_t out[REPLY_HEAD + body.len + SEAL_SIZE], *nonce = out + 2, *text = nonce + NONCE_SIZE;
    out[0] = VERSION;
    out[1] = REPLY;
    fwp_random(nonce, NONCE_SIZE);
    text[0] = (uint8_t)status;
    if (body.len)
        memcpy(text + 1, body.at, body.len);
    seal(reply_key, nonce, out, 2, text, 1 + body.len);
    fwp_forward(&(struct fwp_msg){out, sizeof out, conn, .direction = FWP_REPLY});
}

static void refuse(uint32_t conn, const struct request *request, int reason)
{
    rt_report_refusal(reason);
    if (request->is_authentic)
        send_sealed(conn, request->key, reason, (struct bytes){});
}

static void forget_reply(struct session *session)
{
    if (session) {
        free(session->reply.at);
        session->reply.at = NULL;
    }
}

/* Allocates zeroed memory. If the heap is full it frees the kept replies, so that they cannot shut
 * a request out. */
static void *calloc_evicting(size_t size)
{
    void *memory = calloc(1, size);
    for (struct conn *conn = NULL; !memory && (conn = rt_conn_after(conn));)
        forget_reply(fwp_context(conn->id));
    return memory ? memory : calloc(1, size);
}

static void reply_and_keep(uint32_t conn, struct session *session, struct bytes body)
{
    free(session->reply.at);
    session->reply = (struct bytes){malloc(body.len), body.len};
    if (session->reply.at && body.len)
        memcpy(session->reply.at, body.at, body.len);
    send_sealed(conn, session->key, 0, body);
}

static void on_reply(struct fwp_msg *msg)
{
    struct session *session = fwp_context(msg->conn);
    if (session && msg->len <= MAX_REPLY)
        reply_and_keep(msg->conn, session, (struct bytes){msg->data, msg->len});
    else
        rt_report_refusal(session ? ABI_TOKEN_OVERSIZE : ABI_TOKEN_DENIED);
}

/* Answers a HELLO, whose body is the client's X25519 public key, with a fresh public key. */
static bool exchange_keys(uint32_t conn, struct session *session, struct bytes theirs)
{
#ifdef WITH_X25519
    uint8_t secret[KEY_SIZE], ours[KEY_SIZE] = {9}; /* the curve's base point */
    fwp_random(secret, sizeof secret);
    session->has_shared = theirs.len == KEY_SIZE && x25519(session->shared, secret, theirs.at) &&
                          x25519(ours, secret, ours);
    if (session->has_shared)
        reply_and_keep(conn, session, (struct bytes){ours, sizeof ours});
#endif
    (void)conn, (void)theirs;
    return session->has_shared;
}

/* Admits or refuses a request, now that the ledger has answered with 0 or a reason. */
static void act_on_verdict(struct pending_request *pending, int reason)
{
    struct request *request = &pending->request;
    struct session *session = fwp_context(pending->conn);
    bool owns_session = session && session->token == pending->token;
    if (reason == ABI_TOKEN_REPLAYED && owns_session && session->sequence == pending->sequence &&
        session->reply.at) {
        rt_report_refusal(reason);
        return send_sealed(pending->conn, request->key, REPEATED, session->reply);
    }
    if (reason)
        return refuse(pending->conn, request, reason);
    if (request->ask.value == REVOKED)
        return send_sealed(pending->conn, request->key, 0, (struct bytes){});
    if (!session && fwp_peer(pending->conn)) {
        session = calloc_evicting(sizeof *session);
        owns_session = fwp_set_context(pending->conn, session) == FWP_OK;
    }
    if (!session || !owns_session)
        return refuse(pending->conn, request, ABI_TOKEN_UNAVAILABLE);

    forget_reply(session);
    session->token = pending->token;
    session->sequence = pending->sequence;
    memcpy(session->key, request->key, KEY_SIZE);
    size_t len = request->procedure.len + 1 + request->body.len;
    if (request->type != HELLO)
        fwp_forward(
            &(struct fwp_msg){pending->message, len, pending->conn, .direction = FWP_FORWARD});
    else if (!exchange_keys(pending->conn, session, request->body))
        refuse(pending->conn, request, ABI_TOKEN_CONSTRAINED);
}

static void on_answer(const struct abi_ask *ask);

static void ask_now(void)
{
    awaits_answer = rt_ledger_ask(&queue_head->request.ask, on_answer);
    fwp_set_timer(awaits_answer ? LEDGER_TIMEOUT_NS : ASK_AGAIN_NS);
}

static void begin_next(void)
{
    give_up_ns = fwp_now_ns() + LEDGER_TIMEOUT_NS;
    if (queue_head)
        ask_now();
    else
        fwp_cancel_timer();
}

static void finish_first(int reason)
{
    struct pending_request *pending = queue_head;
    queue_head = pending->next;
    act_on_verdict(pending, reason);
    free(pending);
    begin_next();
}

static void on_answer(const struct abi_ask *ask)
{
    struct abi_ask *expected = queue_head ? &queue_head->request.ask : NULL;
    if (!expected || ask->key != expected->key || ask->value != expected->value ||
        memcmp(ask->ids, expected->ids, sizeof expected->ids))
        return; /* a late answer, for a request that has timed out */
    if (ask->verdict != ABI_LEDGER_LATER)
        return finish_first((int)ask->verdict);
    expected->ticket = ask->ticket;
    awaits_answer = false;
    fwp_set_timer(ASK_AGAIN_NS);
}

static void on_timer(void)
{
    if (awaits_answer || fwp_now_ns() > give_up_ns)
        finish_first(ABI_TOKEN_UNAVAILABLE);
    else
        ask_now();
}

/* Queues a verified request for the ledger. Returns 0, or the reason for refusing it. */
static int enqueue(uint32_t conn, const struct request *request)
{
    struct bytes name = request->procedure, body = request->body;
    bool is_revocation =
        request->type != HELLO && name.len == strlen(REVOKE) && !memcmp(name.at, REVOKE, name.len);
    if (is_revocation && body.len != sizeof request->ask.key)
        return ABI_TOKEN_DENIED;
    if (needs_hello && request->type == CALL && !is_revocation)
        return ABI_TOKEN_CONSTRAINED;

    const struct session *session = fwp_context(conn);
    if (session && session->token != request->ask.key && !is_revocation)
        return ABI_TOKEN_UNAVAILABLE; /* before its sequence number is spent */

    struct pending_request **last = &queue_head;
    int count = 0;
    for (; *last; last = &(*last)->next)
        count++;
    if (count == MAX_PENDING)
        return ABI_TOKEN_UNAVAILABLE;
    struct pending_request *pending = calloc_evicting(sizeof *pending + name.len + 1 + body.len);
    if (!pending)
        return ABI_TOKEN_UNAVAILABLE;
    *pending = (struct pending_request){.conn = conn,
                                        .token = request->ask.key,
                                        .sequence = request->ask.value,
                                        .request = *request};
    *last = pending;
    memcpy(pending->message, name.at, name.len);
    pending->message[name.len] = '\n';
    pending->request.body.at = memcpy(pending->message + name.len + 1, body.at, body.len);
    if (is_revocation) { /* a replayed revocation does no harm, so it spends no sequence number */
        memcpy(&pending->request.ask.key, body.at, body.len);
        pending->request.ask.value = REVOKED;
    }
    if (!count)
        begin_next();
    return 0;
}

static void on_message(struct fwp_msg *msg)
{
    const struct session *session = fwp_context(msg->conn);
    const uint8_t *shared = session && session->has_shared ? session->shared : NULL;
    struct verifier verifier = {key, shared, fwp_peer(msg->conn), fwp_wall_ns() / 1000};
    struct request request = {};
    int reason = key.len ? verify(&verifier, (struct bytes){msg->data, msg->len}, &request)
                         : ABI_TOKEN_FORGED;
    if (!reason)
        reason = enqueue(msg->conn, &request);
    if (reason)
        refuse(msg->conn, &request, reason);
}

/* The later stages hear of a connection only with its first admitted request. */
static void on_open(uint32_t conn)
{
    (void)conn;
    fwp_hold_open();
}

static void on_close(uint32_t conn)
{
    struct session *session = fwp_context(conn);
    forget_reply(session);
    free(session);
}

FWP_STAGE(.on_init = on_init, .on_message = on_message, .on_reply = on_reply, .on_timer = on_timer,
          .on_open = on_open, .on_close = on_close);
