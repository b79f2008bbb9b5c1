/* The guest's end of vsock. Older kernel headers compile only after the C library's own. */
#pragma once

#include <sys/socket.h>

#include <linux/vm_sockets.h>

#include "base/system.h"

static inline int vsock_listen(unsigned port)
{
    struct sockaddr_vm address = {
        .svm_family = AF_VSOCK, .svm_cid = VMADDR_CID_ANY, .svm_port = port};
    scoped_fd int fd = socket(AF_VSOCK, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof address) ||
        listen(fd, WIRE_MAX_STREAM_CONNECTIONS))
        return fail("listen on vsock, for which the guest kernel needs CONFIG_VIRTIO_VSOCKETS");
    return steal_fd(&fd);
}

/* Returns -1 for anyone but the host. */
static inline int vsock_accept_host(int listener)
{
    struct sockaddr_vm peer = {0};
    socklen_t length = sizeof peer;
    scoped_fd int fd = accept4(listener, (struct sockaddr *)&peer, &length, SOCK_CLOEXEC);
    return peer.svm_cid == VMADDR_CID_HOST ? steal_fd(&fd) : -1;
}
