/* Names the machine, and makes that name resolve. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#include "agent.h"

#define OUR_LINE HOST_ADDRESS "\t"
#define PREFIX "agentenv-"

enum { NAME_LENGTH = sizeof PREFIX - 1 + 8, MAX_ALIASES = 7, MAX_HOSTS_BYTES = 1 << 20 };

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
    const char *line = strstr(text, OUR_LINE PREFIX);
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
        snprintf(name, sizeof name, PREFIX "%08x", identity);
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
