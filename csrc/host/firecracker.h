/* Firecracker's two Unix sockets: its API, and the host's end of vsock.
 * Connecting ends with -ESRCH if the process behind `pidfd` exits. Signals end no call. */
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

/* Returns a channel on which the guest agent has answered link_handshake. Unless `jail` is empty,
 * that folder first becomes root's, so that Firecracker cannot swap its sockets for symlinks. */
int firecracker_connect_guest(const char *path, const char *jail, int pidfd, int renew,
                              int timeout_ms, char *message, size_t message_size);
