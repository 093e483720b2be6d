/* Makes the response for a file: chooses its coding and status, and sends its headers and body. */
#include "sending.h"
#include "../http_date.h"
#include "conditions.h"
#include "response_headers.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The bytes of a file in one message. Large parts cost the host fewer writes. But a slow download
 * keeps a part waiting on the heap, so an instance that has many downloads sends small ones. */
#define LARGE_PART (32 << 10)
#define SMALL_PART (16 << 10)
#define MANY_DOWNLOADS 8

/* What is left to send of a long file. It is the connection's context while that lasts. */
struct download {
    const uint8_t *at, *end;
};

struct headers {
    const char *pairs[2 * MAX_OWN_HEADERS + 1]; /* as FWP_PAIRS */
    size_t len;
};

static unsigned download_count;

/* A bundle holds no dates, so every file counts as modified when on_init ran; or 0, for no date. */
static int64_t modified;
static char modified_text[HTTP_DATE_SIZE];

void sending_init(bool is_dated)
{
    if (is_dated)
        modified = (int64_t)(fwp_wall_ns() / 1000000000);
    http_date_write(modified_text, (uint64_t)modified);
}

static size_t part_size(void)
{
    return download_count < MANY_DOWNLOADS ? LARGE_PART : SMALL_PART;
}

void end_download(uint32_t conn)
{
    if (fwp_context(conn))
        download_count--;
    free(fwp_context(conn));
    fwp_set_context(conn, NULL);
}

/* Sends the parts of a download until the client stops keeping up. */
void continue_download(uint32_t conn)
{
    struct download *download;
    while ((download = fwp_context(conn)) && !fwp_is_blocked(conn, FWP_REPLY)) {
        const uint8_t *at = download->at;
        size_t left = (size_t)(download->end - at);
        bool more = left > part_size();
        size_t len = more ? part_size() : left;
        download->at += len;
        if (!more)
            end_download(conn);
        if (fwp_respond_part(conn, at, len, more) != FWP_OK)
            end_download(conn);
    }
}

static void respond(uint32_t conn, int status, const struct headers *headers,
                    const uint8_t *content, size_t len, bool is_head)
{
    const char *const *pairs = with_response_headers(headers->pairs);
    if (len <= part_size()) {
        fwp_respond(conn, status, pairs, content, len);
        return;
    }
    struct download *download = malloc(sizeof *download);
    if (!download) {
        fwp_abort(conn);
        return;
    }
    *download = (struct download){content, is_head ? content : content + len};
    fwp_set_context(conn, download);
    download_count++;
    fwp_respond_start(conn, status, pairs, (int64_t)len);
    continue_download(conn);
}

static void add_header(struct headers *headers, const char *name, const char *value)
{
    headers->pairs[headers->len++] = name;
    headers->pairs[headers->len++] = value;
}

static bool header_has(const struct fwp_msg *request, const char *name, const char *text)
{
    const char *value = fwp_header(request, name);
    return value && strstr(value, text);
}

/* A bit for each coding in which the file is stored. */
static unsigned codings_of(const struct file *file)
{
    unsigned codings = 0;
    for (enum coding coding = IDENTITY; coding < CODINGS; coding++)
        if (file->bodies[coding].tag)
            codings |= 1u << coding;
    return codings;
}

/* A piece of a compressed body cannot be decoded by itself, and many clients accept gzip whatever
 * they ask for. So a range is of the plain file, unless the client refuses that, or shows by an
 * entity tag that it has the rest of the compressed body. */
static enum coding choose_coding(const struct fwp_msg *request, const struct file *file)
{
    const char *accepted = fwp_header(request, "Accept-Encoding");
    enum coding coding = negotiation_coding(accepted, codings_of(file));
    if (!fwp_header(request, "Range") || !negotiation_accepts_identity(accepted))
        return coding;
    const char *tag = archive_at(file->bodies[coding].tag);
    bool resumes = header_has(request, "If-Range", tag) || header_has(request, "If-Match", tag);
    return resumes ? coding : IDENTITY;
}

void send_answer(const struct fwp_msg *request, struct answer answer)
{
    const struct file *file = answer.file;
    bool has_codings = codings_of(file) != 1u << IDENTITY;
    enum coding coding = has_codings ? choose_coding(request, file) : IDENTITY;
    const struct body *body = &file->bodies[coding];
    struct version version = {archive_at(body->tag), modified, body->len};
    struct range range;
    int status =
        answer.is_not_found ? 404 : conditions_status(request, answer.is_head, version, &range);
    if (status != 206)
        range = (struct range){0, body->len};

    struct headers headers = {0};
    char content_range[64];
    if (answer.varies_by_accept)
        add_header(&headers, "Vary", has_codings ? "Accept, Accept-Encoding" : "Accept");
    else if (has_codings)
        add_header(&headers, "Vary", "Accept-Encoding");
    if (status != 404)
        add_header(&headers, "ETag", version.tag);
    if (status < 400 && file->cache_control) /* an error must not be kept for as long as the file */
        add_header(&headers, "Cache-Control", archive_at(file->cache_control));
    if (status == 416) {
        sprintf(content_range, "bytes */%u", body->len);
        add_header(&headers, "Content-Range", content_range);
    }
    if (status == 304 || status == 412 || status == 416) {
        fwp_respond(request->conn, status, with_response_headers(headers.pairs), NULL, 0);
        return;
    }

    add_header(&headers, "Content-Type", archive_at(file->type));
    if (coding != IDENTITY)
        add_header(&headers, "Content-Encoding", coding_names[coding]);
    if (status != 404)
        add_header(&headers, "Accept-Ranges", "bytes");
    if (status != 404 && modified)
        add_header(&headers, "Last-Modified", modified_text);
    if (status == 206) {
        sprintf(content_range, "bytes %u-%u/%u", (unsigned)range.first, (unsigned)range.end - 1,
                body->len);
        add_header(&headers, "Content-Range", content_range);
    }
    const uint8_t *content = (const uint8_t *)archive_at(body->start) + range.first;
    respond(request->conn, status, &headers, content, range.end - range.first, answer.is_head);
}
