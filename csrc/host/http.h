/* Parses the replies of Firecracker's HTTP server. No I/O. */
#pragma once

#include <stddef.h>
#include <sys/types.h>

struct http_reply {
    int status;
    const char *body; /* points into the parsed bytes */
    size_t body_length;
};

/* Returns the length of the first reply, 0 if it is not whole yet, or -EPROTO. */
ssize_t http_parse(const char *bytes, size_t length, struct http_reply *reply);
