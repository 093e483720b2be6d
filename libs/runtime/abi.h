/* The binary interface between host and guest. This is its one definition: Rust and Python read the
 * ABI_ numbers from here, and C and Rust both assert their structures against them. */
#ifndef ABI_H
#define ABI_H

#define ABI_VERSION 1
#define ABI_CALLS_VERSION 2 /* adds ABI_EVENT_CALL and ABI_EVENT_RESPONSE */

/* Addresses in a sandbox. Everything not named here is unmapped. */
#define ABI_PAGE 0x1000
#define ABI_YIELD 0x401000 /* the host's trampoline: jump here to yield */
#define ABI_IMAGE 0x403000 /* code, entered at its first byte; then constants */
#define ABI_IMAGE_END 0x10000000
#define ABI_STACK 0x20000000 /* writable from here on; the gap below guards the stack */
#define ABI_CONTROL 0x20100000
#define ABI_INBOX 0x20100200 /* in the control block's page, so a reset has one page less */
#define ABI_OUTBOX 0x20140200
#define ABI_FAULT_STACK 0x20181000
#define ABI_DATA 0x20190000 /* globals; then settings and the heap */
#define ABI_DATA_END 0x24190000

/* A ring is an array of slots. A message fills consecutive slots: its header, then its bytes. */
#define ABI_SLOT 64
#define ABI_RING_SLOTS 4096
#define ABI_MAX_LEN 66000
#define ABI_MAX_LOG 512

/* Connections open at once: in a client's own instance, and in a shared one. */
#define ABI_CLIENT_CONNS 256
#define ABI_SHARED_CONNS 16384
#define ABI_CLIENT_CONNS_WITH_CHILDREN 1024 /* in a group's own table, if the chain has HTTP/2 */

/* A board's limits on connections, and its longest message. */
#define ABI_BOARD_CLIENT_CONNS 4
#define ABI_BOARD_SHARED_CONNS 16
#define ABI_BOARD_MTU 1500

/* The events of struct abi_header. "In" is from the host to the guest, and "out" the other way.
 *
 * The header's `more` is a flag whose meaning depends on the event. On ABI_EVENT_DATA with a
 * request or response, it says that another part follows. On ABI_EVENT_DATA with a TCP SYN, it says
 * that the host has already answered with a SYN cookie, and has put the cookie in the SYN's unused
 * acknowledgement field. On ABI_EVENT_CLOSE it makes the close an abort, and on ABI_EVENT_EXIT it
 * puts the exit off.
 *
 * Before ABI_EVENT_INIT comes ABI_EVENT_DATA on connection 0, with ABI_SEED_SIZE bytes of entropy
 * for init. A host of release 0.1.0 does not send that, and a guest of that release ignores it.
 *
 * A program's init may take many entries: it goes on while the guest asks for a timer, and fails
 * with ABI_EVENT_EXIT, whose body is the cause. ABI_EVENT_OPEN to a backend may have `more`, which
 * asks for an ABI_EVENT_CREDIT of 0 once the connection is made. `more` on ABI_EVENT_END says that
 * the sender will read no more either, so that the host may close the connection. */
#define ABI_EVENT_DATA 1
#define ABI_EVENT_OPEN 2 /* struct fwp_peer, then facts; for a backend, its name */
/* Toward the client, a request to close; away from it, the news of a close. `more`: an abort. */
#define ABI_EVENT_CLOSE 3
#define ABI_EVENT_INIT 4  /* in: struct abi_init, then settings */
#define ABI_EVENT_START 5 /* in: ABI_SEED_SIZE bytes of entropy */
#define ABI_EVENT_TIMER 6 /* out: the 64-bit time to wake at, all ones for never; in: it is due */
#define ABI_EVENT_LOG 7   /* out: text; conn is the stage. `more`: why a program is crashing */
#define ABI_EVENT_EXIT 8  /* out: end the instance; with `more`, after its streams have closed */
#define ABI_EVENT_PAD 9   /* the next message is in the ring's first slot */
#define ABI_EVENT_END 10  /* a half-close: the stream has ended in this direction */
/* 32 bits: the cost (see ABI_WINDOW) of the consumed messages that went the other way. */
#define ABI_EVENT_CREDIT 11
#define ABI_EVENT_SETTINGS 12 /* in: a subscriber's settings, which replace any earlier ones */
#define ABI_EVENT_COUNT 13    /* out: struct abi_count; conn is the stage */
#define ABI_EVENT_DROPPED 14  /* out: conn is how many messages were refused; kind is why, or 0 */
#define ABI_EVENT_LEDGER 15   /* ABI_CALL_LEDGER as version 1 has it: struct abi_ask, both ways */
#define ABI_EVENT_CALL 16     /* out: a host call; in: its answer */
#define ABI_EVENT_RESPONSE 17 /* out: struct abi_response; conn is the client's connection */
#define ABI_EVENT_CAPTURE 18  /* out: a copy of a stream's bytes; see ABI_CAPTURE */
#define ABI_EVENT_KEY 19      /* in, before ABI_EVENT_START: a key's text; kind is an ABI_KEY_ */
/* In, on a connection that was opened with ABI_KEY_SESSION: the cookie that the client is to keep
 * from now on, after its 32-bit lifetime in seconds. It comes before the connection's data. */
#define ABI_EVENT_COOKIE 20
/* Out: the instance wants notice before it is ended for being idle. In, to every group: that
 * notice. The host then ends the instance after the chain's `stop_grace`, or as soon as it exits.
 * It ends stages sooner, once they are idle and have no connection and no unanswered host call. */
#define ABI_EVENT_IDLE 21

/* The `more` of an ABI_EVENT_RESPONSE whose request is not over. Its body is ignored. A host that
 * is stopping waits for each request that has begun, unless it has become a tunnel. */
#define ABI_REQUEST_BEGINS 1
#define ABI_REQUEST_TUNNELS 2

/* The kinds of key, each a namespace of its own. An instance's key is a name, which is public; a
 * session, of which it sees only a hash in hexadecimal; or an account, which only a session that
 * has been bound to it reaches. A name or an account is 1 to ABI_MAX_KEY bytes of UTF-8, without
 * control characters.
 *
 * The body of an ABI_EVENT_OPEN to a chain:// backend may go on after the backend's name: a zero,
 * the 32-bit number of the client's connection for which the call is made or 0, and then a key
 * whose kind is the header's. With ABI_KEY_SESSION, that is the client's cookie or nothing. With
 * ABI_KEY_NONE, the call has the caller's own key, if any. A guest cannot name an ABI_KEY_ACCOUNT.
 */
#define ABI_KEY_NONE 0
#define ABI_KEY_NAME 1
#define ABI_KEY_SESSION 2
#define ABI_KEY_ACCOUNT 3
#define ABI_MAX_KEY 256
#define ABI_MAX_COOKIE 640   /* characters, each a letter or a digit */
#define ABI_MAX_CALL_DEPTH 8 /* chains that a client's request may pass after the first */

/* A host call is a request to a service that the manifest grants to the group. In its header,
 * `kind` is one of these, and `conn` is the caller's own tag. Its one answer has the same two, and
 * a status in `more`. Answers may come in any order, and each body may be as long as a message.
 *
 * In the calls of `sign` and `tickets`, the tag is a client's TCP connection. The host signs or
 * resumes once for each, and then seals one ticket if that was for TLS 1.3. The request is a list
 * of fields, each after a byte with its length. A key is an index in the `tls` stage's
 * certificates, and a name is the client's server name. Schemes and cipher suites are TLS's two
 * bytes. */
#define ABI_CALL_LEDGER 0       /* struct abi_ask; answer: the same, with its verdict */
#define ABI_CALL_SIGN_1_2 1     /* key, scheme, both randoms, ServerECDHParams; answer: signature */
#define ABI_CALL_SIGN_1_3 2     /* key, scheme, the transcript's hash; answer: signature */
#define ABI_CALL_SEAL_TICKET 3  /* name, suite, pre-shared key; answer: ticket */
#define ABI_CALL_CHECK_TICKET 4 /* name, ticket; answer: suite */
/* Name, ticket, the hash that the binder covers, the binder, the key exchange's shared secret.
 * Answer: the handshake secret. */
#define ABI_CALL_RESUME 5
/* The calls of `storage`, on the store of the instance's own key: a sorted map from names to
 * values. Each *entry* in a request or an answer is a struct abi_entry, the name, and then the
 * value. An instance's calls take effect, and are answered, in the order in which it made them.
 *
 * Read: struct abi_read, a prefix, and then the name after which to go on. Answer: struct
 * abi_listing, and as many of the entries with that prefix as fit, in order.
 *
 * Write: a byte, which is 1 if the transaction has further parts, and then entries. The last part
 * is answered once the whole transaction is on disk, with struct abi_listing and no entries. If any
 * part fails, so do the later ones, and none has any effect.
 *
 * ABI_ANSWER_BUSY is no such failure, and may overtake earlier answers. After it, each call of
 * `storage` is busy too, until the instance repeats the first busy call's tag. So a guest gives the
 * calls that it has in flight different tags, and makes the busy ones again in order. */
#define ABI_CALL_READ 6
#define ABI_CALL_WRITE 7
#define ABI_CALL_KINDS 8

#define ABI_MAX_NAME 1100   /* bytes in a name, which is not empty */
#define ABI_MAX_VALUE 61440 /* bytes in a value */
#define ABI_ENTRY_COST 32   /* an entry takes this much of `storage`, plus its name and value */
#define ABI_PENDING_CALLS 8 /* unanswered, for one instance; a further one is ABI_ANSWER_BUSY */
#define ABI_WRITE_PUT 0
#define ABI_WRITE_DELETE 1
#define ABI_WRITE_DELETE_PREFIX 2 /* the name is a prefix, and may be empty */
#define ABI_READ_EXACT 1          /* a flag: the prefix is a whole name */
#define ABI_READ_NAMES_ONLY 2     /* a flag: leave the values out */

#define ABI_ANSWER_OK 0
#define ABI_ANSWER_REFUSED 1 /* the call is malformed, or the group may not make it */
#define ABI_ANSWER_BUSY 2    /* nothing was done, and the call may be made again later */
#define ABI_ANSWER_FAILED 3
#define ABI_ANSWER_FULL 4 /* a write would pass `storage`, the quota, or the disk's size */
/* A call stays in the outbox until the inbox has room for an answer of this many bytes. A longer
 * answer comes in a later turn. */
#define ABI_QUICK_ANSWER 512
#define ABI_TICKET_SIZE 83
#define ABI_TICKET_LIFETIME 43200 /* seconds */

/* Why `caplets` refused a request. Its replies carry the same numbers. */
#define ABI_TOKEN_MALFORMED 1
#define ABI_TOKEN_OVERSIZE 2
#define ABI_TOKEN_FORGED 3
#define ABI_TOKEN_DENIED 4
#define ABI_TOKEN_EXPIRED 5
#define ABI_TOKEN_CONSTRAINED 6
#define ABI_TOKEN_EARLY 7
#define ABI_TOKEN_REPLAYED 8
#define ABI_TOKEN_REVOKED 9
#define ABI_TOKEN_UNAVAILABLE 10
#define ABI_LEDGER_LATER 255 /* no verdict yet: send the answer back as the next ask */
#define ABI_LEDGER_IDS 16
#define ABI_ASK_SIZE 160

/* A kind of ABI_EVENT_DROPPED: a stage ended a connection whose client was too slow. */
#define ABI_DROP_TIMEOUT 11
/* A kind of ABI_EVENT_DROPPED: `proxy` refused a client whose address already has its share of a
 * backend's connections. */
#define ABI_DROP_BACKEND_FULL 12
/* A kind of ABI_EVENT_DROPPED: TLS with a backend failed. */
#define ABI_DROP_BACKEND_FAILED 17

/* The flow-control window of a stream, in each direction. A message costs its length plus ABI_SLOT,
 * and may cross a ring only while the earlier messages that the receiver has not yet credited cost
 * less than the window. So the last message may overshoot it. */
#define ABI_WINDOW 0x10000

/* A bit that marks a connection to a backend. The rest of the connection's number is chosen by the
 * group that opened it, and is below ABI_BACKEND_CONNS. Its messages pass straight between that
 * group and the host. */
#define ABI_BACKEND 0x80000000
#define ABI_BACKEND_CONNS 0x1000000

/* A bit that marks a child connection: one that a stage opens toward the later stages, for a stream
 * of HTTP/2. The host's own numbers are below it, and the host only copies a child's messages
 * between groups. */
#define ABI_CHILD 0x40000000
/* The kind of a backend's ABI_EVENT_CLOSE if connecting timed out, or if the host refused the open,
 * so that no byte can have arrived. It is 0 for any other cause. */
#define ABI_CLOSE_TIMED_OUT 1
#define ABI_CLOSE_REFUSED 2
/* The kind of a guest's ABI_EVENT_CLOSE for a call that it had kept for reuse, and that is idle.
 * The guest gets no close in return, and a key's instance may hear of it only with its next event.
 */
#define ABI_CLOSE_IDLE_CALL 3
/* The most URLs of a backend. The kind of the ABI_EVENT_CREDIT that announces a connection is the
 * index of the URL to which it was made. */
#define ABI_BACKEND_URLS 16

/* The directions and kinds of struct abi_header, with the same values as in fwp.h. */
#define ABI_FORWARD 0
#define ABI_REPLY 1
#define ABI_PACKET 1
#define ABI_DATAGRAM 2
#define ABI_STREAM 3

/* Sizes in bytes. */
#define ABI_SEED_SIZE 32
#define ABI_HEADER_SIZE 12
#define ABI_PEER_SIZE 40
#define ABI_INIT_SIZE 8
#define ABI_CLOCK_SIZE 24
#define ABI_COUNT_SIZE 56
#define ABI_RESPONSE_SIZE 48
#define ABI_MAX_ACCESS_TEXT 4096 /* the strings after struct abi_response */
#define ABI_CONTROL_SIZE 128
#define ABI_HEAP_SLACK 16 /* beyond the settings and the heap, so that the heap can be aligned */
#define ABI_MAX_SETTINGS 0x10000 /* bytes for one group */

/* Offsets in the control block. */
#define ABI_INBOX_HEAD 0
#define ABI_OUTBOX_TAIL 4
#define ABI_CLOCK 8
#define ABI_INBOX_TAIL 64
#define ABI_OUTBOX_HEAD 68
#define ABI_STAGE 72

/* The offset of a word in the control block, which says what `edgectl capture` wants copies of. Bit
 * n is for the clients' streams where they pass between the group's stages n - 1 and n. */
#define ABI_CAPTURE 32
#define ABI_CAPTURE_BACKENDS 0x80000000 /* the bit for the plain text of tls:// backends */

/* A microVM shares no memory with the host. Each side has its own copy of the rings, and they take
 * turns to send the slots that they filled, as UDP datagrams on a link with nothing else on it. */
#define ABI_LINK_HOST 0xc6130001 /* 198.19.0.1; a MAC address is 02:00 and then the IP address */
#define ABI_LINK_GUEST 0xc6130002
#define ABI_LINK_PORT 7777
#define ABI_LINK_SLOTS 22  /* in one datagram */
#define ABI_LINK_WINDOW 24 /* datagrams before the sender waits for ABI_LINK_GO_ON */
#define ABI_LINK_SIZE 56
#define ABI_LINK_FRAMES 16 /* in a backtrace */

/* The types of struct abi_link. */
#define ABI_LINK_MORE 1  /* slots, and more follow */
#define ABI_LINK_PAUSE 2 /* slots, and more follow after ABI_LINK_GO_ON */
#define ABI_LINK_LAST 3  /* slots, and the turn passes */
#define ABI_LINK_GO_ON 4
#define ABI_LINK_PING 5  /* answered by a ping that holds the program's 64-bit load address */
#define ABI_LINK_PROBE 6 /* asks a guest that is still running for ABI_LINK_FAULT */
#define ABI_LINK_FAULT 7 /* 64 bits each: the cause, an address, a backtrace */

/* A fault's cause is the number of the processor's exception, or one of these. */
#define ABI_CAUSE_ABORT 6
#define ABI_CAUSE_SYSTEM_CALL 32
#define ABI_CAUSE_PROBE 33

/* A program's sandbox, which is version 2 of the interface. Its image is the Linux layer. The stack
 * and the rings are where a stage's are, and the trampoline and the image have moved out of the way
 * of programs that load at a fixed address. Every address from ABI_WINDOW_SIZE to ABI_FILES is the
 * program's, but for those from ABI_LINUX_START to ABI_LINUX_END. */
#define ABI_LINUX_VERSION 2
#define ABI_LINUX_START 0x1f000000
#define ABI_LINUX_YIELD 0x1f001000
#define ABI_LINUX_CALL 0x1f001800 /* a function of the trampoline's; see ABI_DISCARD */
#define ABI_LINUX_IMAGE 0x1f003000
#define ABI_LINUX_END 0x20200000
/* Read-only: the 64-bit offsets of the tree of files and of each layer, and then those parts. */
#define ABI_FILES 0x700000000000
/* The host gives memory to a program's addresses a window at a time, when it is first touched. */
#define ABI_WINDOW_SIZE 0x200000

/* The layer's other entries, as offsets from ABI_LINUX_IMAGE. */
#define ABI_ENTRY_INTERRUPT 16 /* with the program's registers, and struct abi_trap filled in */
#define ABI_ENTRY_SIGNAL 32    /* as the handler of SIGSYS or SIGTRAP, on the fault stack */
#define ABI_ENTRY_SYSCALL 48   /* as after `syscall`, but with rcx in the trap's `instruction` */

/* The layer's table of protections: a 64-bit count, then that many entries in ascending order. An
 * entry is a page's address plus PROT_ bits, which hold from there up to the next entry. */
#define ABI_PROTECTIONS 0x201f0000
#define ABI_MAX_PROTECTIONS 8191

/* Further offsets in the control block. ABI_DISCARD is two 64-bit addresses. ABI_LINUX_CALL has the
 * host apply the table of protections, and zero some of the pages from the first address up to the
 * second. The host moves the first address past those. */
#define ABI_TRAP 128
#define ABI_TRAP_SIZE 32
#define ABI_DISCARD 160
#define ABI_LAYER_SCRATCH 384 /* 128 bytes that the host leaves alone */

#ifndef __ASSEMBLER__
#include <fwp.h>

/* Starts every message in a ring. `len` bytes follow. `conn` is the connection's number, unless the
 * event says otherwise. The list of events above explains `more`. */
struct abi_header {
    uint8_t kind, event, direction, more;
    uint32_t conn, len;
};

/* The body of ABI_EVENT_INIT. Each setting follows as a byte for the stage, then name and value,
 * each ending in a zero. */
struct abi_init {
    uint32_t heap_size;
    /* Leading stages whose work the host's sockets do. For a program: its start_timeout, in ms. */
    uint32_t skip;
};

struct abi_count {
    struct fwp_peer peer;
    uint64_t messages, bytes;
};

/* The `http` stage's record of a request that is over, for the host's counters. If the stage keeps
 * an access log, five strings follow, each ending in a zero: the method, the target, and the
 * headers Host, Referer and User-Agent. They are the client's bytes, and may have been cut short.
 */
struct abi_response {
    uint64_t duration_ns;    /* from the end of the request's head */
    uint64_t received, sent; /* bytes of the two bodies */
    uint8_t request_id[16];
    uint16_t status; /* 499 if the client left before the response began */
    uint8_t version; /* 10, 11 or 20, for HTTP/1.0, 1.1 and 2 */
    uint8_t is_tls;
    uint32_t unused;
};

/* A request to the ledger, which is a chain's durable counters. Counters only grow, and a counter
 * of all ones marks a revoked token. The request is to raise the counter `key` to `value`. It fails
 * if the counter has reached that value already, or if any of `ids` is revoked. */
struct abi_ask {
    uint64_t key, value;
    uint64_t ticket;  /* 0 in a new ask; then whatever the host put in its answer */
    uint32_t verdict; /* 0 once it is stored, ABI_LEDGER_LATER, or an ABI_TOKEN_ reason */
    uint32_t id_count;
    uint64_t ids[ABI_LEDGER_IDS];
};

/* The headers in the calls of `storage`. None is aligned. */
struct abi_entry {
    uint16_t operation; /* in a write, an ABI_WRITE_ number; otherwise 0 */
    uint16_t name_len;
    uint32_t value_len;
};

struct abi_read {
    uint16_t flags, prefix_len;
    uint32_t limit; /* the most entries to answer with; 0 for as many as fit */
};

struct abi_listing {
    /* The bytes in the key's store, and how many it could have now: `storage`, or fewer if the
     * tenant's quota or the disk has less room. */
    uint64_t used, limit;
    uint32_t count;    /* of the entries that follow */
    uint32_t has_more; /* 1 if further entries have the prefix */
};

struct abi_clock {
    uint64_t now_ns, wall_ns; /* when the host entered the guest */
    uint64_t ns_per_tick;     /* of the processor's counter, times 2^32 */
};

/* Why the host has interrupted a program. */
struct abi_trap {
    uint64_t signal;      /* Linux's number for the fault, or 0 if the program has run for long */
    uint64_t address;     /* that a page fault tried to access */
    uint64_t access;      /* PROT_READ, PROT_WRITE or PROT_EXEC */
    uint64_t instruction; /* where the program was */
};

/* Starts every datagram on the link. The indices and the stage are the sender's. */
struct abi_link {
    uint32_t type, first_slot;
    uint32_t inbox_head, inbox_tail, outbox_head, outbox_tail, stage, capture;
    struct abi_clock clock;
};

/* Ring indices count slots, and wrap at 2^32. */
struct abi_control {
    _Atomic uint32_t inbox_head, outbox_tail; /* the host writes this cache line */
    struct abi_clock clock;
    uint32_t capture;
    _Alignas(64) _Atomic uint32_t inbox_tail; /* the guest writes this cache line */
    _Atomic uint32_t outbox_head;
    volatile uint32_t stage; /* the running stage, to name it in a crash report */
};

_Static_assert(sizeof(struct abi_header) == ABI_HEADER_SIZE, "");
_Static_assert(sizeof(struct fwp_peer) == ABI_PEER_SIZE, "");
_Static_assert(sizeof(struct abi_init) == ABI_INIT_SIZE, "");
_Static_assert(sizeof(struct abi_count) == ABI_COUNT_SIZE, "");
_Static_assert(sizeof(struct abi_response) == ABI_RESPONSE_SIZE, "");
_Static_assert(sizeof(struct abi_ask) == ABI_ASK_SIZE, "");
_Static_assert(sizeof(struct abi_trap) == ABI_TRAP_SIZE, "");
_Static_assert(sizeof(struct abi_link) == ABI_LINK_SIZE, "");
_Static_assert(sizeof(struct abi_clock) == ABI_CLOCK_SIZE, "");
_Static_assert(sizeof(struct abi_control) == ABI_CONTROL_SIZE, "");
_Static_assert(offsetof(struct abi_control, inbox_head) == ABI_INBOX_HEAD, "");
_Static_assert(offsetof(struct abi_control, outbox_tail) == ABI_OUTBOX_TAIL, "");
_Static_assert(offsetof(struct abi_control, clock) == ABI_CLOCK, "");
_Static_assert(offsetof(struct abi_control, capture) == ABI_CAPTURE, "");
_Static_assert(offsetof(struct abi_control, inbox_tail) == ABI_INBOX_TAIL, "");
_Static_assert(offsetof(struct abi_control, outbox_head) == ABI_OUTBOX_HEAD, "");
_Static_assert(offsetof(struct abi_control, stage) == ABI_STAGE, "");
_Static_assert(ABI_MAX_LEN == FWP_MAX_LEN, "");
_Static_assert(ABI_FORWARD == FWP_FORWARD && ABI_REPLY == FWP_REPLY, "");
_Static_assert(ABI_PACKET == FWP_PACKET && ABI_DATAGRAM == FWP_DATAGRAM, "");
_Static_assert(ABI_STREAM == FWP_STREAM, "");
#endif

#endif
