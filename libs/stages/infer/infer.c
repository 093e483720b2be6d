/* The `infer` stage: gathers the body of a POST, runs the model on it, and answers with the scores
 * as JSON. The body is the model's input, as bytes or as 32-bit floats. */
#include "decimal.h"
#include <fwp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The build generates this function from the model. The weights are constants, which all instances
 * share. */
void model(const void *input, void *output);

static const char *path;
static size_t inputs, outputs; /* how many floats the model takes and gives */

struct upload {
    size_t len; /* of the body so far, which may be more than was kept */
    _Alignas(16) uint8_t body[];
};

/* The generated code calls this in place of malloc. */
void *model_malloc(size_t len)
{
    void *pointer = malloc(len);
    if (!pointer)
        fwp_fail("the model needs more `memory`");
    return pointer;
}

static void on_init(void)
{
    path = fwp_setting("path");
    inputs = strtoul(fwp_setting("inputs"), NULL, 10);
    outputs = strtoul(fwp_setting("outputs"), NULL, 10);
}

static void free_upload(uint32_t conn)
{
    free(fwp_context(conn));
    fwp_set_context(conn, NULL);
}

static void classify(uint32_t conn, struct upload *upload)
{
    float *input = (float *)upload->body, scores[outputs];
    /* Widen bytes to floats in place, from the end, so that none is overwritten before it is
     * read. */
    if (upload->len == inputs)
        for (size_t n = inputs; n--;)
            input[n] = upload->body[n] / 255.0f;
    model(input, scores);
    size_t best = 0;
    for (size_t n = 0; n < outputs; n++)
        best = scores[n] > scores[best] ? n : best;
    char text[40 + 17 * outputs], *to = text;
    to += sprintf(to, "{\"class\":%zu,\"scores\":[", best);
    for (size_t n = 0; n < outputs; n++) {
        to = decimal_put(to, scores[n]);
        *to++ = ',';
    }
    to = stpcpy(to - 1, "]}\n"); /* over the last comma */
    fwp_respond(conn, 200, FWP_PAIRS("Content-Type", "application/json"), text,
                (size_t)(to - text));
}

static void on_message(struct fwp_msg *msg)
{
    struct fwp_request request = fwp_request(msg);
    if (strcmp(request.path, path)) {
        fwp_forward(msg);
        return;
    }
    size_t size = inputs * sizeof(float);
    struct upload *upload = fwp_context(msg->conn);
    if (!upload && (upload = malloc(sizeof *upload + size)))
        upload->len = 0;
    if (!upload) {
        fwp_abort(msg->conn);
        return;
    }
    if (upload->len + request.body_len <= size)
        memcpy(upload->body + upload->len, request.body, request.body_len);
    upload->len += request.body_len;
    fwp_set_context(msg->conn, upload);
    if (msg->more)
        return;
    if (strcmp(request.method, "POST")) {
        fwp_respond(msg->conn, 405, FWP_PAIRS("Allow", "POST"), NULL, 0);
    } else if (upload->len == inputs || upload->len == size) {
        classify(msg->conn, upload);
    } else {
        char text[128];
        int len =
            sprintf(text, "Send %zu bytes, or as many little-endian 32-bit floats.\n", inputs);
        fwp_respond(msg->conn, 400, FWP_PAIRS("Content-Type", "text/plain"), text, (size_t)len);
    }
    free_upload(msg->conn);
}

FWP_STAGE(.on_init = on_init, .on_message = on_message, .on_close = free_upload);
