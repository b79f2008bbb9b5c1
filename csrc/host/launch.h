/* Launches a machine, as far as its guest agent's answer to the handshake. These calls block. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "../wire.h"

/* The caller sets the descriptors to -1, and owns those that are open afterwards, also after a
 * failure. -EREMOTEIO leaves the guest's words in `message`, and -EBADMSG Firecracker's. */
struct launched {
    int pid, pidfd, channel;
    char message[4096];
};

struct namespace_launch {
    int launcher;    /* the channel to the helper that forks machines */
    int framebuffer; /* or -1 */
    uint32_t disk;
    bool has_cgroup2;
    const char *cgroups[WIRE_MAX_DESCRIPTORS - 2]; /* folders, up to the first NULL */
    const int *cpus;                               /* to pin it to, if there are any */
    size_t cpu_count;
};

/* Into a Firecracker process that has loaded nothing yet. */
struct firecracker_restore {
    int pidfd;
    const char *api, *vsock;  /* paths of sockets */
    const char *load_request; /* the JSON for /snapshot/load */
    const char *jail;         /* as for firecracker_connect_guest */
    bool renews_identity;
};

int launch_namespace(const void *namespace_launch, struct launched *machine);
int launch_firecracker(const void *firecracker_restore, struct launched *machine);
