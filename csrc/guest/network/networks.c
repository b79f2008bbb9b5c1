/* The machine's network namespaces. Two containers that may talk get a link of their own, so there
 * is no bridge and no forwarding, and no third container sees their traffic. */
#include <sched.h>
#include <stdio.h>

#include "network/netlink.h"
#include "network/networks.h"
#include "rootfs/network.h"

static int namespaces[MAX_NETWORKS]; /* 0 until it is made */

static int keep_current(uint64_t number)
{
    /* Its links would each spend a second on router discovery. Loopback keeps IPv6. */
    write_file("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
    /* Or else a sidecar that starts again could not take its port for a minute. */
    if (number)
        write_file("/proc/sys/net/ipv4/tcp_max_tw_buckets", "0");
    int fd = move_to_spare_fd(open_namespace("net"));
    namespaces[number] = MAX(fd, 0);
    return fd < 0 ? fail("keep a network namespace") : 0;
}

int networks_enter(uint64_t number)
{
    if (number >= MAX_NETWORKS)
        return fail_with(EBADMSG, "find a network");
    if (!namespaces[0] && keep_current(0))
        return -1;
    if (namespaces[number] ? setns(namespaces[number], CLONE_NEWNET) : unshare(CLONE_NEWNET))
        return fail("enter a network namespace");
    return !namespaces[number] && (loopback_raise() || keep_current(number)) ? -1 : 0;
}

int networks_leave(int result)
{
    if (namespaces[0] && setns(namespaces[0], CLONE_NEWNET))
        _exit(1);
    return result;
}

int networks_socket(unsigned number, int type, int protocol)
{
    type |= SOCK_CLOEXEC | SOCK_NONBLOCK;
    return networks_leave(networks_enter(number) ? -1 : socket(AF_INET, type, protocol));
}

int networks_add_pair(unsigned one, const char *name, unsigned other, const char *other_name)
{
    bool has_failed = networks_enter(other) || networks_enter(one) ||
                      netlink_add_pair(name, other_name, namespaces[other]);
    return networks_leave(has_failed ? -1 : 0);
}

int networks_link(struct call *call)
{
    static unsigned link_counts[MAX_NETWORKS];
    struct wire_link_end ends[2];
    char names[2][16];
    in_addr_t addresses[2];
    if (call_read_header(call, ends, sizeof ends))
        return -1;
    for (int i = 0; i < 2; i++) {
        sprintf(names[i], "eth%u", link_counts[ends[i].network % MAX_NETWORKS]++);
        memcpy(&addresses[i], ends[i].address, sizeof addresses[i]);
    }
    bool has_failed = networks_add_pair(ends[0].network, names[0], ends[1].network, names[1]);
    for (int i = 0; i < 2 && !has_failed; i++)
        has_failed =
            networks_enter(ends[i].network) || netlink_raise(names[i], addresses[i], addresses[!i]);
    return networks_leave(has_failed ? -1 : 0);
}
