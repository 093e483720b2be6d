/* The `static` stage: serves the files of an archive that the build has put in the image. A request
 * for any other path goes on to the next stage. */
#include "../http_date.h"
#include "conditions.h"
#include <ctype.h>
#include <fwp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_PART (32 << 10) /* bytes of a file in one message */

/* The build makes the archive. Files are sorted by path, and each of their fields but `len` is an
 * offset from the archive's start. */
extern const struct archive {
    uint32_t count;
    struct file {
        uint32_t path, type, tag, start, len;
    } files[];
} archive __asm__("packed");

/* What is left to send of a long file. It is the connection's context while that lasts. */
struct download {
    const uint8_t *at, *end;
};

static const char *index_name;
static bool merges_slashes;

/* A bundle holds no dates, so every file counts as modified when on_init ran; or 0, for no date. */
static int64_t modified;
static char modified_text[HTTP_DATE_SIZE];

static const char *archive_at(uint32_t offset)
{
    return (const char *)&archive + offset;
}

static int compare_with_file(const void *path, const void *file)
{
    return strcmp(path, archive_at(((const struct file *)file)->path));
}

/* Only the exact names in the archive exist, so `..` leads nowhere. */
static const struct file *find(const char *path)
{
    return bsearch(path, archive.files, archive.count, sizeof *archive.files, compare_with_file);
}

static const struct file *find_in(const char *folder, const char *slash, const char *name)
{
    char path[strlen(folder) + strlen(slash) + strlen(name) + 1];
    return find(strcat(strcat(strcpy(path, folder), slash), name));
}

static void redirect_to_folder(uint32_t conn, const struct fwp_request *request)
{
    char location[3 * strlen(request->path) + strlen(request->query) + 3], *to = location;
    for (const uint8_t *at = (const uint8_t *)request->path; *at; at++)
        to += sprintf(to, isalnum(*at) || strchr("/-._~", *at) ? "%c" : "%%%02X", *at);
    sprintf(to, "/%s%s", *request->query ? "?" : "", request->query);
    fwp_respond(conn, 301, FWP_PAIRS("Location", location), NULL, 0);
}

static void end_download(uint32_t conn)
{
    free(fwp_context(conn));
    fwp_set_context(conn, NULL);
}

/* Sends the parts of a download until the client stops keeping up. */
static void on_drain(uint32_t conn)
{
    struct download *download;
    while ((download = fwp_context(conn)) && !fwp_is_blocked(conn, FWP_REPLY)) {
        const uint8_t *at = download->at;
        bool more = download->end - at > MAX_PART;
        size_t len = more ? MAX_PART : (size_t)(download->end - at);
        download->at += len;
        if (!more)
            end_download(conn);
        if (fwp_respond_part(conn, at, len, more) != FWP_OK)
            end_download(conn);
    }
}

static void send_file(const struct fwp_msg *msg, const struct file *file, bool is_head)
{
    struct version version = {archive_at(file->tag), modified, file->len};
    struct range range;
    int status = conditions_status(msg, is_head, version, &range);
    char content_range[64];
    if (status == 304 || status == 412 || status == 416) {
        sprintf(content_range, "bytes */%u", file->len);
        /* A NULL name ends the headers, so only a 416 has the second. */
        fwp_respond(
            msg->conn, status,
            FWP_PAIRS("ETag", version.tag, status == 416 ? "Content-Range" : NULL, content_range),
            NULL, 0);
        return;
    }
    uint64_t first = status == 206 ? range.first : 0;
    uint64_t end = status == 206 ? range.end : file->len;
    /* As FWP_PAIRS, with room for two more headers and the NULL. */
    const char *headers[11] = {"Content-Type", archive_at(file->type), "ETag",
                               version.tag,    "Accept-Ranges",        "bytes"};
    const char **next = headers + 6;
    if (modified) {
        *next++ = "Last-Modified";
        *next++ = modified_text;
    }
    if (status == 206) {
        sprintf(content_range, "bytes %u-%u/%u", (unsigned)first, (unsigned)end - 1, file->len);
        *next++ = "Content-Range";
        *next++ = content_range;
    }
    const uint8_t *content = (const uint8_t *)archive_at(file->start);
    if (end - first <= MAX_PART) {
        fwp_respond(msg->conn, status, headers, content + first, end - first);
        return;
    }
    struct download *download = malloc(sizeof *download);
    if (!download) {
        fwp_abort(msg->conn);
        return;
    }
    *download = (struct download){content + first, content + (is_head ? first : end)};
    fwp_set_context(msg->conn, download);
    fwp_respond_start(msg->conn, status, headers, (int64_t)(end - first));
    on_drain(msg->conn);
}

static const char *copy_with_single_slashes(char *copy, const char *path)
{
    char *to = copy;
    for (; *path; path++)
        if (path[0] != '/' || path[1] != '/')
            *to++ = *path;
    *to = 0;
    return copy;
}

static void on_message(struct fwp_msg *msg)
{
    struct fwp_request request = fwp_request(msg);
    char merged[strlen(request.path) + 1];
    if (merges_slashes)
        request.path = copy_with_single_slashes(merged, request.path);
    const char *path = request.path;
    bool is_head = !strcmp(request.method, "HEAD");
    bool is_get_or_head = is_head || !strcmp(request.method, "GET");
    bool is_folder = *path && path[strlen(path) - 1] == '/';
    const struct file *file = is_folder ? find_in(path, "", index_name) : find(path);
    if (!file && !(is_get_or_head && find_in(path, "/", index_name)))
        fwp_forward(msg);
    else if (msg->more)
        return; /* answer only the request's last part */
    else if (!file)
        redirect_to_folder(msg->conn, &request);
    else if (!is_get_or_head)
        fwp_respond(msg->conn, 405, FWP_PAIRS("Allow", "GET, HEAD"), NULL, 0);
    else
        send_file(msg, file, is_head);
}

static void on_init(void)
{
    index_name = fwp_setting("index");
    merges_slashes = fwp_setting("merges_slashes");
    const char *is_dated = fwp_setting("last_modified");
    if (!is_dated || !strcmp(is_dated, "true"))
        modified = (int64_t)(fwp_wall_ns() / 1000000000);
    http_date_write(modified_text, (uint64_t)modified);
}

FWP_STAGE(.on_init = on_init, .on_message = on_message, .on_drain = on_drain,
          .on_close = end_download);
