/* The `static` stage: serves the files of an archive that the build has put in the image. This file
 * decides which file answers a request. A request that has none goes on to the next stage. */
#include "../../http/hosts.h"
#include "archive.h"
#include "response_headers.h"
#include "sending.h"
#include <ctype.h>
#include <fwp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct bytes hosts; /* joined by spaces; empty for any */
static const char *prefix; /* without a final slash, so "" for the whole site */
static const char *index_name;
static const struct file *fallback, *not_found_page; /* or NULL */
static bool merges_slashes;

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
    fwp_respond(conn, 301, with_response_headers(FWP_PAIRS("Location", location)), NULL, 0);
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

/* The rest of a path after the prefix, or NULL if the path is not under the prefix. */
static const char *after_prefix(const char *path)
{
    size_t len = strlen(prefix);
    return !strncmp(path, prefix, len) && (!path[len] || path[len] == '/') ? path + len : NULL;
}

/* Whether a path has an extension or a hidden segment, and so is probably not a page of an app. */
static bool looks_like_file(const char *path)
{
    const char *last_segment = strrchr(path, '/');
    return last_segment && (strchr(last_segment, '.') || strstr(path, "/."));
}

/* Chooses the page for a path that has no file. A missing script must get an error rather than the
 * app's HTML, yet a browser may open a page such as /users/j.doe. */
static void choose_page(const struct fwp_msg *msg, const char *path, struct answer *answer)
{
    answer->varies_by_accept = fallback && looks_like_file(path);
    answer->is_not_found = !fallback || (answer->varies_by_accept &&
                                         !negotiation_wants_html(fwp_header(msg, "Accept")));
    answer->file = answer->is_not_found ? not_found_page : fallback;
}

static bool is_for_our_host(const struct fwp_msg *msg)
{
    return !hosts.len || has_host(hosts, host_name_in(bytes_of(fwp_header(msg, "Host") ?: "")));
}

static void on_message(struct fwp_msg *msg)
{
    struct fwp_request request = fwp_request(msg);
    char merged[strlen(request.path) + 1];
    if (merges_slashes)
        request.path = copy_with_single_slashes(merged, request.path);
    const char *path = after_prefix(request.path);
    if (!path || !is_for_our_host(msg)) {
        fwp_forward(msg);
        return;
    }

    struct answer answer = {.is_head = !strcmp(request.method, "HEAD")};
    bool is_get_or_head = answer.is_head || !strcmp(request.method, "GET");
    bool is_folder = *path && path[strlen(path) - 1] == '/';
    bool lacks_slash = false;
    answer.file = is_folder ? find_in(path, "", index_name) : find(path);
    if (!answer.file && is_get_or_head) {
        lacks_slash = find_in(path, "/", index_name) || (fallback && *prefix && !*path);
        if (!lacks_slash)
            choose_page(msg, path, &answer);
    }

    if (!answer.file && !lacks_slash)
        fwp_forward(msg);
    else if (msg->more)
        return; /* answer only the request's last part */
    else if (lacks_slash)
        redirect_to_folder(msg->conn, &request);
    else if (!is_get_or_head)
        fwp_respond(msg->conn, 405, with_response_headers(FWP_PAIRS("Allow", "GET, HEAD")), NULL,
                    0);
    else
        send_answer(msg, answer);
}

static const struct file *file_in_setting(const char *name)
{
    const char *path = fwp_setting(name);
    return path ? find(path) : NULL;
}

static void on_init(void)
{
    hosts = bytes_of(fwp_setting("hosts") ?: "");
    prefix = fwp_setting("prefix") ? fwp_setting("prefix") : "";
    index_name = fwp_setting("index");
    fallback = file_in_setting("fallback");
    not_found_page = file_in_setting("not_found");
    merges_slashes = fwp_setting("merges_slashes");
    const char *is_dated = fwp_setting("last_modified");
    sending_init(!is_dated || !strcmp(is_dated, "true"));
    response_headers_init();
}

FWP_STAGE(.on_init = on_init, .on_message = on_message, .on_drain = continue_download,
          .on_close = end_download);
