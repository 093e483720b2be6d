/* Makes the calls of `storage` that its client dictates, as a stage that had been taken over could.
 *
 * A frame is a byte for the call's kind, a byte for its tag, the request's length in 32 bits, and
 * the request. An answer comes back likewise, with its status in place of the kind. A frame of kind
 * 0 holds further frames, whose calls are then all made in one turn.
 */
#include "calls.h"
#include <string.h>

#define HEAD_SIZE 6

static uint32_t client;
static uint8_t input[2 * ABI_MAX_LEN];
static size_t input_len;

static void on_answer(const struct rt_answer *answer)
{
    uint8_t head[HEAD_SIZE] = {answer->status, (uint8_t)answer->tag};
    memcpy(head + 2, &(uint32_t){(uint32_t)answer->len}, 4);
    fwp_send(client, FWP_REPLY, head, sizeof head);
    if (answer->len)
        fwp_send(client, FWP_REPLY, answer->data, answer->len);
}

/* Returns how many of the bytes were whole frames. */
static size_t run(const uint8_t *bytes, size_t len)
{
    size_t at = 0;
    for (uint32_t size; len - at >= HEAD_SIZE; at += HEAD_SIZE + size) {
        memcpy(&size, bytes + at + 2, 4);
        if (len - at - HEAD_SIZE < size)
            break;
        if (bytes[at])
            rt_call(bytes[at], bytes[at + 1], bytes + at + HEAD_SIZE, size, on_answer);
        else
            run(bytes + at + HEAD_SIZE, size);
    }
    return at;
}

static void on_message(struct fwp_msg *msg)
{
    client = msg->conn;
    memcpy(input + input_len, msg->data, msg->len);
    input_len += msg->len;
    size_t used = run(input, input_len);
    memmove(input, input + used, input_len -= used);
}

FWP_STAGE(.on_message = on_message);
