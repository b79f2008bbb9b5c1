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
    int supervisor; /* the channel to a namespace machine's new one, whose pid that is */
    int streams;    /* passes stream connections to a namespace machine's guest agent */
    char message[4096];
};

enum { MAX_CGROUPS = WIRE_MAX_DESCRIPTORS - 1 };

struct namespace_launch {
    int supervisor;  /* the channel to a machine that is recycled, or -1 */
    uint32_t flags;  /* of wire_launch */
    int framebuffer; /* or -1 */
    int layers[WIRE_MAX_LAYERS];
    size_t layer_count;
    const char *zygote_profile;
    uint32_t zygote_profile_length;

    /* The rest is for a new supervisor. */
    int launcher; /* the channel to the helper that forks them */
    uint32_t disk;
    bool has_cgroup2;
    const char *cgroups[MAX_CGROUPS]; /* folders, up to the first NULL */
    const int *cpus;                  /* to pin it to, if there are any */
    size_t cpu_count;
};

struct layer_launch {
    int launcher;
    int scratch; /* the mount that a WIRE_SEAL gave */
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
int launch_layer(const void *layer_launch, struct launched *layer);
int launch_firecracker(const void *firecracker_restore, struct launched *machine);

/* Has a supervisor kill its episode, and closes that one's channel. This call does not block. */
int end_episode(int supervisor, int channel);
