#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>

#include "../common.h"
#include "../syscalls.h"
#include "launch.h"
#include "link.h"
#include "wait.h"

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

/* What a request passes, in its order. The first `owned` are ours to close. */
struct descriptors {
    int items[WIRE_MAX_PASSED];
    size_t count, owned;
};

#define scoped_descriptors __attribute__((cleanup(close_descriptors)))

static void close_descriptors(struct descriptors *passed)
{
    while (passed->owned)
        close_and_clear(&passed->items[--passed->owned]);
}

static int add_owned(struct descriptors *passed, int fd)
{
    if (fd < 0)
        return -errno;
    passed->items[passed->count++] = fd;
    passed->owned++;
    return 0;
}

static int add_channel(struct descriptors *passed, int *our_end)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
        return -errno;
    *our_end = ends[0];
    return add_owned(passed, ends[1]);
}

/* The new process waits for our first request, so its pid is still its own. */
static int ask_launcher(int launcher, uint32_t op, uint64_t arg, struct descriptors *passed,
                        struct launched *machine)
{
    struct link link = {
        .fd = launcher,
        .request = {.op = op, .reply_limit = sizeof machine->message - 1, .arg = arg},
        .descriptors = passed->items,
        .descriptor_count = passed->count,
        .time_left_ms = LAUNCH_TIMEOUT_MS,
    };
    link_begin(&link, NULL, machine->message);

    pthread_mutex_t *lock = &launcher_locks[(size_t)launcher % COUNT(launcher_locks)];
    pthread_mutex_lock(lock);
    int result;
    while ((result = link_finish(&link)) == -EINTR)
        continue;
    pthread_mutex_unlock(lock);
    machine->message[result ? 0 : link.reply.length] = '\0';
    if (result || link.reply.flags & WIRE_FAILED)
        return result ? result : -EREMOTEIO;
    machine->pid = link.reply.status;
    close_descriptors(passed);
    return (machine->pidfd = open_pidfd(machine->pid)) < 0 ? -errno : 0;
}

static int open_cgroup(const char *folder, bool is_version_2)
{
    char tasks[PATH_MAX];
    snprintf(tasks, sizeof tasks, "%s/tasks", folder);
    return is_version_2 ? open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC)
                        : open(tasks, O_WRONLY | O_CLOEXEC);
}

static int open_cpu_usage(const struct namespace_launch *launch)
{
    int fd = -1;
    for (size_t i = 0; fd < 0 && i < COUNT(launch->cgroups) && launch->cgroups[i]; i++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/%s", launch->cgroups[i],
                 launch->has_cgroup2 ? "cpu.stat" : "cpuacct.usage");
        fd = open(path, O_RDONLY | O_CLOEXEC);
    }
    return fd;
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

static int start_supervisor(const struct namespace_launch *launch, struct launched *machine)
{
    scoped_descriptors struct descriptors passed = {0};
    int result = add_channel(&passed, &machine->supervisor);
    for (size_t i = 0; !result && i < COUNT(launch->cgroups) && launch->cgroups[i]; i++)
        result = add_owned(&passed, open_cgroup(launch->cgroups[i], launch->has_cgroup2));
    uint64_t arg = (uint64_t)launch->disk << WIRE_LAUNCH_DISK_SHIFT |
                   (launch->has_cgroup2 && launch->cgroups[0] ? WIRE_LAUNCH_CGROUP2 : 0);
    int usage = result ? -1 : open_cpu_usage(launch);
    if (usage >= 0) {
        result = add_owned(&passed, usage);
        arg |= WIRE_LAUNCH_CPU_USAGE;
    }
    if (result || (result = ask_launcher(launch->launcher, WIRE_LAUNCH, arg, &passed, machine)))
        return result;
    return pin(machine->pid, launch->cpus, launch->cpu_count);
}

/* It has no reply: the guest agent's first one tells how it went. */
static int start_agent(const struct namespace_launch *launch, int supervisor,
                       struct launched *machine)
{
    scoped_descriptors struct descriptors passed = {0};
    int result = add_channel(&passed, &machine->channel);
    if (result || (result = add_channel(&passed, &machine->streams)))
        return result;
    if (launch->framebuffer >= 0)
        passed.items[passed.count++] = launch->framebuffer;
    for (size_t i = 0; i < launch->layer_count; i++)
        passed.items[passed.count++] = launch->layers[i];
    struct link link = {
        .fd = supervisor,
        .request = {.op = WIRE_LAUNCH,
                    .length = launch->zygote_profile_length,
                    .arg = launch->flags | (launch->framebuffer >= 0 ? WIRE_LAUNCH_WINDOW : 0)},
        .descriptors = passed.items,
        .descriptor_count = passed.count,
        .time_left_ms = LAUNCH_TIMEOUT_MS,
    };
    link_begin(&link, launch->zygote_profile, NULL);
    while ((result = link_send(&link)) == -EINTR)
        continue;
    return result;
}

static int handshake(struct launched *machine)
{
    return link_handshake(machine->channel, true, LAUNCH_TIMEOUT_MS, machine->message,
                          sizeof machine->message);
}

int launch_namespace(const void *namespace_launch, struct launched *machine)
{
    const struct namespace_launch *launch = namespace_launch;
    bool is_new = launch->supervisor < 0;
    int result = is_new ? start_supervisor(launch, machine) : 0;
    if (!result)
        result = start_agent(launch, is_new ? machine->supervisor : launch->supervisor, machine);
    return result ? result : handshake(machine);
}

int launch_layer(const void *layer_launch, struct launched *layer)
{
    const struct layer_launch *launch = layer_launch;
    scoped_descriptors struct descriptors passed = {0};
    int result = add_channel(&passed, &layer->channel);
    passed.items[passed.count++] = launch->scratch;
    if (result || (result = ask_launcher(launch->launcher, WIRE_KEEP, 0, &passed, layer)))
        return result;
    return handshake(layer);
}

int end_episode(int supervisor, int channel)
{
    struct wire_request cancel = {.op = WIRE_CANCEL};
    int result = send_all(supervisor, &cancel, sizeof cancel, 0);
    close(channel);
    return result;
}
