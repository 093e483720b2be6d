/* Chooses the status of a response of the `static` stage, from the request's conditions and
 * range. */
#ifndef CONDITIONS_H
#define CONDITIONS_H

#include <fwp.h>

/* The version of a file, with which a request's conditions are compared. */
struct version {
    const char *tag;  /* a strong entity tag, with its quotes */
    int64_t modified; /* seconds since 1970, or 0 if there is no such date */
    uint64_t len;
};

/* The bytes from `first` to before `end`. */
struct range {
    uint64_t first, end;
};

/* The status for a GET or HEAD of this version: 200, 304, 412, 416, or 206 with `range` set. */
int conditions_status(const struct fwp_msg *request, bool is_head, struct version version,
                      struct range *range);

#endif
