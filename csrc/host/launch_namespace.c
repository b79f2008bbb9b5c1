#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>

#include "../common.h"
#include "../syscalls.h"
#include "launch.h"
#include "link.h"

enum { LAUNCH_TIMEOUT_MS = 60000 };

/* A launcher takes one request at a time. Those that share a lock lose only a little time. */
static pthread_mutex_t launcher_locks[61];

static void reset_locks(void)
{
    for (size_t i = 0; i < COUNT(launcher_locks); i++)
        pthread_mutex_init(&launcher_locks[i], NULL);
}

__attribute__((constructor)) static void prepare_for_forks(void)
{
    reset_locks();
    pthread_atfork(NULL, NULL, reset_locks);
}

/* What WIRE_LAUNCH passes, in its order. */
struct descriptors {
    int items[WIRE_MAX_DESCRIPTORS];
    size_t count;
};

static void close_descriptors(struct descriptors *passed)
{
    while (passed->count)
        close_and_clear(&passed->items[--passed->count]);
}

static int add(struct descriptors *passed, int fd)
{
    if (fd < 0)
        return -errno;
    passed->items[passed->count++] = fd;
    return 0;
}

static int open_cgroup(const char *folder, bool is_version_2)
{
    char tasks[PATH_MAX];
    snprintf(tasks, sizeof tasks, "%s/tasks", folder);
    return is_version_2 ? open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC)
                        : open(tasks, O_WRONLY | O_CLOEXEC);
}

static int gather(const struct namespace_launch *launch, struct descriptors *passed, int *channel)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
        return -errno;
    *channel = ends[0];
    int result = add(passed, ends[1]);
    if (launch->framebuffer >= 0)
        result = add(passed, fcntl(launch->framebuffer, F_DUPFD_CLOEXEC, 0));
    for (size_t i = 0; !result && i < COUNT(launch->cgroups) && launch->cgroups[i]; i++)
        result = add(passed, open_cgroup(launch->cgroups[i], launch->has_cgroup2));
    return result;
}

static int send_and_wait(struct link *link, const struct descriptors *passed)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof passed->items)];
    struct iovec header = {&link->request, sizeof link->request};
    struct msghdr message = {.msg_iov = &header, .msg_iovlen = 1};
    attach_descriptors(&message, control, passed->items, passed->count);
    if (sendmsg(link->fd, &message, MSG_NOSIGNAL) < 0)
        return -errno;
    link->state = LINK_RECEIVING;
    int result;
    while ((result = link_finish(link)) == -EINTR)
        continue;
    return result;
}

static int fork_machine(const struct namespace_launch *launch, struct launched *machine)
{
    __attribute__((cleanup(close_descriptors))) struct descriptors passed = {0};
    int result = gather(launch, &passed, &machine->channel);
    if (result)
        return result;
    uint64_t contents = (uint64_t)launch->disk << WIRE_LAUNCH_DISK_SHIFT |
                        (launch->framebuffer >= 0 ? WIRE_LAUNCH_WINDOW : 0) |
                        (launch->has_cgroup2 && launch->cgroups[0] ? WIRE_LAUNCH_CGROUP2 : 0);
    struct link link = {
        .fd = launch->launcher,
        .request = {.op = WIRE_LAUNCH, .reply_limit = sizeof machine->message - 1, .arg = contents},
        .time_left_ms = LAUNCH_TIMEOUT_MS,
    };
    link_begin(&link, NULL, machine->message);

    pthread_mutex_t *lock = &launcher_locks[(size_t)launch->launcher % COUNT(launcher_locks)];
    pthread_mutex_lock(lock);
    result = send_and_wait(&link, &passed);
    pthread_mutex_unlock(lock);
    machine->message[result ? 0 : link.reply.length] = '\0';
    if (result || link.reply.flags & WIRE_FAILED)
        return result ? result : -EREMOTEIO;

    /* The machine waits for our first request, so its pid is still its own. */
    machine->pid = link.reply.status;
    close_descriptors(&passed);
    return (machine->pidfd = open_pidfd(machine->pid)) < 0 ? -errno : 0;
}

/* Threads and children that it starts inherit the CPUs. */
static int pin(pid_t pid, const int *cpus, size_t count)
{
    cpu_set_t set;
    CPU_ZERO(&set);
    for (size_t i = 0; i < count; i++)
        CPU_SET((size_t)cpus[i], &set);
    return count && sched_setaffinity(pid, sizeof set, &set) ? -errno : 0;
}

int launch_namespace(const void *namespace_launch, struct launched *machine)
{
    const struct namespace_launch *launch = namespace_launch;
    int result = fork_machine(launch, machine);
    if (result || (result = pin(machine->pid, launch->cpus, launch->cpu_count)))
        return result;
    return link_handshake(machine->channel, true, LAUNCH_TIMEOUT_MS, machine->message,
                          sizeof machine->message);
}
