#pragma once

#include "base/system.h"

/* What the boot code found or made. A descriptor is -1 where there is none. */
extern struct machine {
    bool owns_kernel;
    bool single_id;
    unsigned vcpus;
    unsigned max_processes;
    unsigned memory_mib;
    unsigned disk_mib; /* 0 keeps the changes in memory */
    const char *disks; /* the host's folder for namespace machines' changes */
    bool building;     /* the changes will become an image */
    char *trees;       /* NUL-ended: the host's folders with a namespace machine's images */
    size_t trees_length;
    bool has_sidecars;
    uint64_t restrictions; /* from WIRE_RESTRICT */
    unsigned pmem_layers;  /* how many of a VM's pmem devices hold layers */
    bool lacks_cgroup;
    bool may_seal;
    bool has_plain_sys; /* /sys is an ordinary folder */
    bool has_cgroup2;   /* of its own, on a host whose kernel it shares */
    int policy_cgroup;  /* a cgroup.procs file */
    int policy_cgroup_folder;
    int scratch; /* the file system that holds every change */
    bool has_pristine;
    int changes[1 + WIRE_MAX_LAYERS]; /* the overlay's layers above the image */
    size_t change_count;
    int framebuffer;
    uint64_t framebuffer_offset;
    uint64_t framebuffer_bytes;
} machine;

/* Its verifier may call a sidecar or a host, to whose name the policy must not answer. */
bool machine_has_fixed_names(void);
bool machine_read_settings(char **arguments);
