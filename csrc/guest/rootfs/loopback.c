/* The machine's network, which is loopback alone, set up as Docker sets up a container's. */
#include <arpa/inet.h>
#include <net/if.h>
#include <sys/ioctl.h>

#include "agent.h"

int loopback_raise(void)
{
    scoped_fd int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    struct ifreq up = {.ifr_name = "lo", .ifr_flags = IFF_UP}, alias = {.ifr_name = "lo:host"};
    /* With no address but 127.0.0.1, glibc resolves nothing under AI_ADDRCONFIG. */
    struct sockaddr_in address = {.sin_family = AF_INET,
                                  .sin_addr.s_addr = inet_addr(HOST_ADDRESS)};
    memcpy(&alias.ifr_addr, &address, sizeof address);
    if (fd < 0 || ioctl(fd, SIOCSIFFLAGS, &up) || ioctl(fd, SIOCSIFADDR, &alias))
        return fail("bring up loopback");

    const char *groups = machine.owns_kernel ? "0 2147483647"
                         : machine.single_id ? "0 0"
                                             : "0 65535";
    if (write_file("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0") ||
        write_file("/proc/sys/net/ipv4/ping_group_range", groups))
        return -1;
    return 0;
}
