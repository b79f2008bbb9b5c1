/* The capabilities that the policy keeps. */
#pragma once

#include <errno.h>
#include <linux/capability.h>
#include <stdint.h>
#include <sys/prctl.h>

#define CAPABILITY(name) (1ULL << CAP_##name)

/* Enough for package managers and servers. */
static const uint64_t policy_capabilities =
    CAPABILITY(CHOWN) | CAPABILITY(DAC_OVERRIDE) | CAPABILITY(FOWNER) | CAPABILITY(FSETID) |
    CAPABILITY(KILL) | CAPABILITY(SETGID) | CAPABILITY(SETUID) | CAPABILITY(SETPCAP) |
    CAPABILITY(SETFCAP) | CAPABILITY(NET_BIND_SERVICE) | CAPABILITY(NET_RAW) |
    CAPABILITY(SYS_CHROOT) | CAPABILITY(AUDIT_WRITE);

/* It takes effect at the next exec. */
static inline int shrink_bounding_set(void)
{
    for (unsigned long number = 0; number < 64; number++)
        if (!(policy_capabilities >> number & 1) && prctl(PR_CAPBSET_DROP, number))
            return errno == EINVAL ? 0 : -1; /* past the kernel's last */
    return 0;
}
