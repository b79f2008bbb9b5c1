/* The network namespace of episodes that run no script. Making one costs more than all the rest of
 * a reset, so it is kept until an episode uses it.
 *
 * A policy lacks NET_ADMIN. All that it can leave there is a socket, a flow label, or the effects
 * of a packet that was sent or refused, and the kernel counts each of those. */
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>

#include "agent.h"

/* The last ones are missing without IPv6. The first goes on with the whole host's figures. */
static const char *const counter_files[] = {"sockstat", "dev", "snmp", "snmp6", "ip6_flowlabel"};
enum { REQUIRED_FILES = 3, MAX_COUNTERS_BYTES = 16384 };

static int namespace = -1, files[COUNT(counter_files)];
static char when_new[MAX_COUNTERS_BYTES];
static ssize_t length_when_new;

static ssize_t read_counters(char *text)
{
    size_t length = 0;
    for (size_t i = 0; i < COUNT(files); i++) {
        if (files[i] < 0)
            continue;
        /* One read gives a page at most. */
        size_t start = length;
        for (ssize_t got = 1; got; length += (size_t)got)
            if (length == MAX_COUNTERS_BYTES ||
                (got = pread(files[i], text + length, MAX_COUNTERS_BYTES - length,
                             (off_t)(length - start))) < 0)
                return -1;
        char *line_end = i ? NULL : memchr(text, '\n', length);
        if (line_end)
            length = (size_t)(line_end - text);
    }
    return (ssize_t)length;
}

/* In a child that shares our descriptors, since we could never come back from that namespace. */
static int open_namespace(void)
{
    char path[64];
    for (size_t i = 0; i < COUNT(files); i++) {
        snprintf(path, sizeof path, "/proc/self/net/%s", counter_files[i]);
        if ((files[i] = open(path, O_RDONLY | O_CLOEXEC)) < 0 && i < REQUIRED_FILES)
            return -1;
    }
    return loopback_raise() ? -1 : (namespace = open("/proc/self/ns/net", O_RDONLY | O_CLOEXEC));
}

static int run_child(void *unused)
{
    (void)unused;
    _exit(open_namespace() < 0);
}

static int renew(void)
{
    for (size_t i = 0; length_when_new && i < COUNT(files); i++)
        close_and_clear(&files[i]);
    close_and_clear(&namespace);
    memset(files, -1, sizeof files);
    length_when_new = -1;

    static _Alignas(16) char stack[1 << 16];
    int flags = CLONE_VM | CLONE_VFORK | CLONE_FILES | CLONE_NEWNET | SIGCHLD;
    pid_t child = clone(run_child, stack + sizeof stack, flags, NULL);
    if (child < 0 || waitpid(child, NULL, 0) < 0 || namespace < 0)
        return fail("create namespaces");
    length_when_new = read_counters(when_new);
    return namespace;
}

int network_unused(void)
{
    static char now[MAX_COUNTERS_BYTES];
    bool is_unused = length_when_new > 0 && read_counters(now) == length_when_new &&
                     !memcmp(now, when_new, (size_t)length_when_new);
    if (is_unused)
        return namespace;
    memset(now, 0, sizeof now); /* The next agent inherits our memory. */
    return renew();
}
