/* Firecracker's two Unix sockets: its API, and the host's end of vsock.
 * Connecting ends with -ESRCH if the process behind `pidfd` exits; after -EINTR, call again. */
#pragma once

#include <stddef.h>

struct firecracker_request {
    const char *method, *path, *body;
};

struct firecracker_reply {
    size_t request; /* which one this answers: the first that failed, or else the last */
    int status;
    char body[4096];
};

int firecracker_connect(const char *path, int pidfd, int timeout_ms);

/* Sends all the requests at once, and reads every reply. */
int firecracker_call(int fd, const struct firecracker_request *requests, size_t count,
                     struct firecracker_reply *reply, int timeout_ms);

/* Returns a channel on which the guest agent has answered link_handshake. */
int firecracker_connect_guest(const char *path, int pidfd, int renew, int timeout_ms,
                              char *error_text, size_t error_text_size);
