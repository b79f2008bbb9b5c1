/* Tells whose a connection is. It is a script's only if a process of that script, outside every
 * container, holds its socket while the script runs. So the policy has nothing to learn or copy. */
#include <stdio.h>
#include <sys/stat.h>

#include "base/folders.h"
#include "network/origin.h"

static const struct child *script;
static enum wire_origin scripts_origin;

void origin_note_script(const struct child *running, enum wire_origin origin)
{
    script = running;
    scripts_origin = origin;
}

/* As /proc/net prints one. IPv6 sockets reach us by a mapped address, which ends in IPv4's. */
static bool is_endpoint(const char *text, const struct sockaddr_in *address, bool may_be_any)
{
    unsigned host, port;
    const char *colon = strchr(text, ':');
    return colon && colon - text >= 8 && sscanf(colon - 8, "%8X:%X", &host, &port) == 2 &&
           port == ntohs(address->sin_port) &&
           (host == address->sin_addr.s_addr || (may_be_any && !host));
}

static ino_t find_socket(const char *table, const struct sockaddr_in *client,
                         const struct sockaddr_in *server)
{
    FILE *file = fopen(table, "re");
    unsigned long inode, found = 0;
    for (char line[256], local[48], remote[48]; file && !found && fgets(line, sizeof line, file);)
        if (sscanf(line, "%*s %47s %47s %*s %*s %*s %*s %*s %*s %lu", local, remote, &inode) == 3 &&
            is_endpoint(local, client, !server) && (!server || is_endpoint(remote, server, false)))
            found = inode;
    if (file)
        fclose(file);
    return found;
}

static bool is_outside(pid_t pid)
{
    char path[32];
    struct stat ours, its;
    snprintf(path, sizeof path, "/proc/%d/ns/pid", pid);
    return !stat("/proc/self/ns/pid", &ours) && !stat(path, &its) && ours.st_ino == its.st_ino;
}

static bool holds(pid_t pid, ino_t socket)
{
    char path[32], wanted[48];
    snprintf(path, sizeof path, "/proc/%d/fd", pid);
    snprintf(wanted, sizeof wanted, "socket:[%lu]", (unsigned long)socket);
    scoped_listing DIR *descriptors = opendir(path);
    for (struct dirent *entry; (entry = next_entry(descriptors));) {
        char target[sizeof wanted] = "";
        if (readlinkat(dirfd(descriptors), entry->d_name, target, sizeof target - 1) > 0 &&
            !strcmp(target, wanted))
            return true;
    }
    return false;
}

char origin_of(unsigned network, const struct sockaddr_in *client, const struct sockaddr_in *server)
{
    if (network || !script || !script->pid || !script->mark) /* A service has no mark of its own. */
        return WIRE_FROM_POLICY;
    ino_t socket = find_socket(server ? "/proc/net/tcp" : "/proc/net/udp", client, server);
    if (!socket)
        socket = find_socket(server ? "/proc/net/tcp6" : "/proc/net/udp6", client, server);
    scoped_processes struct process_list its = processes_tree(script->pid, script->mark);
    for (size_t i = 0; socket && i < its.count; i++)
        if (is_outside(its.items[i].pid) && holds(its.items[i].pid, socket))
            return (char)scripts_origin;
    return WIRE_FROM_POLICY;
}

/* Scripts' connections, from their SYN until they are accepted. */
static struct connecting {
    struct sockaddr_in client, server;
    char origin;
} connecting[256];

void origin_remember(unsigned network, const struct sockaddr_in *client,
                     const struct sockaddr_in *server)
{
    static size_t oldest;
    origin_recall(network, client, server);
    char origin = origin_of(network, client, server);
    if (origin != WIRE_FROM_POLICY)
        connecting[oldest++ % COUNT(connecting)] = (struct connecting){*client, *server, origin};
}

static bool are_equal(const struct sockaddr_in *one, const struct sockaddr_in *other)
{
    return one->sin_port == other->sin_port && one->sin_addr.s_addr == other->sin_addr.s_addr;
}

char origin_recall(unsigned network, const struct sockaddr_in *client,
                   const struct sockaddr_in *server)
{
    for (struct connecting *each = connecting; each < connecting + COUNT(connecting); each++)
        if (!network && are_equal(&each->client, client) && are_equal(&each->server, server)) {
            char origin = each->origin;
            *each = (struct connecting){0};
            return origin ?: WIRE_FROM_POLICY;
        }
    return WIRE_FROM_POLICY;
}
