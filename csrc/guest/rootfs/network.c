/* The machine's network, as Docker sets up a container's: loopback, and a name that resolves. */
#include <arpa/inet.h>
#include <net/if.h>
#include <stdio.h>
#include <sys/ioctl.h>

#include "base/machine.h"
#include "rootfs/network.h"

#define OUR_LINE HOST_ADDRESS "\t"

enum { NAME_LENGTH = sizeof HOST_PREFIX - 1 + 8, MAX_ALIASES = 7, MAX_HOSTS_BYTES = 1 << 20 };

static int replace_text(int fd, const char *text, size_t length)
{
    return pwrite(fd, text, length, 0) == (ssize_t)length ? ftruncate(fd, (off_t)length) : -1;
}

/* A clone's programs may remember its ancestors' names, so those stay as aliases. */
static void add_to_hosts(const char *name)
{
    static char text[MAX_HOSTS_BYTES];
    scoped_fd int fd = file_open_regular("/etc/hosts", O_RDWR, NO_SYMLINKS);
    ssize_t length = read(fd, text, sizeof text - 1);
    if (length < 0 || length == sizeof text - 1)
        return;
    text[length] = '\0';
    if (strstr(text, name))
        return;

    scoped_memory char *updated = NULL;
    const char *line = strstr(text, OUR_LINE HOST_PREFIX);
    int size;
    if (line) {
        const char *aliases = line + strlen(OUR_LINE), *rest = strchrnul(aliases, '\n');
        size =
            asprintf(&updated, "%.*s%s %.*s%s", (int)(aliases - text), text, name,
                     (int)MIN(rest - aliases, MAX_ALIASES * (NAME_LENGTH + 1) - 1), aliases, rest);
    } else {
        const char *gap = length && text[length - 1] != '\n' ? "\n" : "";
        size = asprintf(&updated, "%s%s" OUR_LINE "%s\n", text, gap, name);
    }
    if (size > 0)
        replace_text(fd, updated, (size_t)size);
}

/* The files are the policy's to remove or fill up, so a failure to write them is no fault. A
 * build must not leave its name in the image. */
void host_name_publish(void)
{
    if (machine.building)
        return;
    if (!machine_has_fixed_names()) /* Then the file is one of the verifier's tools, and DNS
                                       answers. */
        add_to_hosts(host_name());
    scoped_fd int fd = file_open_regular("/etc/hostname", O_WRONLY, NO_SYMLINKS);
    char line[HOST_NAME_MAX + 2];
    if (fd >= 0)
        replace_text(fd, line, (size_t)sprintf(line, "%s\n", host_name()));
}

int host_name_set(uint32_t identity)
{
    char name[NAME_LENGTH + 1] = "localhost";
    if (!machine.building)
        snprintf(name, sizeof name, HOST_PREFIX "%08x", identity);
    if (sethostname(name, strlen(name)))
        return fail("set the host name");
    host_name_publish();
    return 0;
}

const char *host_name(void)
{
    static char name[HOST_NAME_MAX + 1];
    gethostname(name, sizeof name - 1);
    return name;
}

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
