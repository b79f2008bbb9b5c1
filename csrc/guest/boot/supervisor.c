/* The part of a namespace machine that outlasts an episode. For each WIRE_LAUNCH it kills the last
 * episode, and forks a new guest agent into new namespaces, on a new root and a new channel.
 *
 * It only deletes what an episode wrote, and no episode can name it. Scripts keep every
 * capability, but in the episode's own user namespace, and so have power over nothing of ours. */
#include <grp.h>
#include <sched.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "base/call.h"
#include "base/connection.h"
#include "base/folders.h"
#include "base/machine.h"
#include "boot/server.h"
#include "boot/supervisor.h"
#include "rootfs/network.h"
#include "rootfs/root.h"
#include "shell/zygote.h"

static const char *const on_disk[] = {"disk/upper",         "disk/work-upper", "disk/pristine",
                                      "disk/work-pristine", "disk/shm",        "disk/sidecars"};

static pid_t agent;

/* What a WIRE_LAUNCH brought, and what we add. A descriptor is -1 where there is none. */
struct episode {
    uint64_t flags;
    int channel, streams, framebuffer, layers[WIRE_MAX_LAYERS];
    size_t layer_count;
    int zygote, ids_mapped;
};

int map_ids(pid_t pid)
{
    /* Two lines, because each must lie within one line of our own map. */
    const char *map = machine.single_id ? "0 0 1" : "0 0 1\n1 1 65535";
    char users[32], groups[32];
    snprintf(users, sizeof users, "/proc/%d/uid_map", pid);
    snprintf(groups, sizeof groups, "/proc/%d/gid_map", pid);
    return write_file(users, map) || write_file(groups, map) ? -1 : 0;
}

static int become_root(void)
{
    if (!machine.single_id && (setgroups(0, NULL) || setresgid(0, 0, 0) || setresuid(0, 0, 0)))
        return fail("become the guest's root");
    /* A change of id clears both. */
    if (prctl(PR_SET_DUMPABLE, 1) || prctl(PR_SET_PDEATHSIG, SIGKILL))
        return fail("tie the machine to its launcher");
    return 0;
}

static int boot(const int *cgroup_tasks, size_t cgroup_count, const char *disk)
{
    /* A thread that moves itself is spared the kernel's global migration lock. */
    for (size_t i = 0; i < cgroup_count; i++)
        if (write_all(cgroup_tasks[i], "0", 1) || close(cgroup_tasks[i]))
            return fail("join a cgroup");
    if (unshare(CLONE_NEWNS | CLONE_NEWCGROUP))
        return fail("create namespaces");
    signal(SIGCHLD, SIG_DFL);
    return become_root() || root_leave_host(disk) ? -1 : 0;
}

static void refuse(int channel)
{
    struct connection host = {.fd = channel};
    struct call hello;
    if (!connection_receive(&host, &hello))
        connection_reply(&host, &hello, -1);
}

static void close_supervisors_descriptors(const struct episode *episode)
{
    int kept[WIRE_MAX_LAYERS + 6] = {episode->channel, episode->streams,    episode->framebuffer,
                                     episode->zygote,  episode->ids_mapped, CPU_USAGE_FD};
    memcpy(kept + 6, episode->layers, episode->layer_count * sizeof(int));
    close_all_but(kept, 6 + episode->layer_count);
}

static int boot_agent(struct episode *episode)
{
    close_supervisors_descriptors(episode);
    setsid(); /* A session has a scheduling group, whose priority /proc lets anyone lower. */
    machine.framebuffer = episode->framebuffer;
    machine.may_seal = episode->flags & WIRE_LAUNCH_MAY_SEAL;
    if (read(episode->ids_mapped, &(char){0}, 1) < 0 || loopback_raise())
        return -1;
    close_and_clear(&episode->ids_mapped);
    for (size_t i = 0; i < episode->layer_count; i++)
        zygote_note_changes(episode->layers[i]);
    if (root_enter(machine.disks ? "disk" : NULL, episode->layers, episode->layer_count))
        return -1;
    zygote_open(episode->zygote);
    return 0;
}

static int fork_agent(struct episode *episode)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC))
        return fail("pipe");
    scoped_fd int ids_mapped = episode->ids_mapped = ends[0], mapping_ids = ends[1];
    scoped_fd int zygotes_end = -1, zygote = episode->zygote = zygote_connect(&zygotes_end);

    int namespaces = CLONE_NEWIPC | CLONE_NEWUTS | CLONE_NEWCGROUP | CLONE_NEWUSER | CLONE_NEWNET;
    agent =
        (pid_t)syscall(SYS_clone, namespaces | CLONE_NEWPID | CLONE_NEWNS | SIGCHLD, 0, 0, 0, 0);
    if (agent == 0) {
        if (boot_agent(episode) || serve(episode->channel, -1, episode->streams))
            refuse(episode->channel);
        _exit(0);
    }
    if (agent < 0)
        return fail("create namespaces");
    if (map_ids(agent)) {
        kill(agent, SIGKILL);
        return -1;
    }
    if (zygote >= 0)
        zygote_announce(zygotes_end, agent, namespaces);
    return 0;
}

/* The agent is its PID namespace's init, so it is the last of the episode's processes to go. */
static void end_episode(void)
{
    if (agent <= 0)
        return;
    kill(agent, SIGKILL);
    for (pid_t pid; (pid = waitpid(-1, NULL, __WALL)) != agent && pid > 0;)
        zygote_on_exit(pid);
    agent = 0;
    for (size_t i = 0; machine.disks && i < COUNT(on_disk); i++)
        if (remove_tree(on_disk[i]))
            _exit(1);
}

static int launch(const struct connection *host, const struct call *call)
{
    const int *next = host->descriptors, *end = next + host->descriptor_count;
    struct episode episode = {.flags = call->request.arg, .channel = *next++};
    episode.streams = next < end ? *next++ : -1;
    episode.framebuffer = episode.flags & WIRE_LAUNCH_WINDOW && next < end ? *next++ : -1;
    while (next < end && episode.layer_count < COUNT(episode.layers))
        episode.layers[episode.layer_count++] = *next++;
    if (call->request.length)
        zygote_start(call->payload, call->request.length);
    return fork_agent(&episode);
}

_Noreturn void supervise(int control, const int *cgroup_tasks, size_t cgroup_count,
                         const char *disk)
{
    struct connection host = {.fd = control, .reads_exactly = true};
    struct call call;
    /* The host speaks first, and only after our ids are mapped. */
    int ended = connection_receive(&host, &call);
    bool has_booted = !ended && !boot(cgroup_tasks, cgroup_count, disk);
    for (; !ended; ended = connection_receive(&host, &call)) {
        end_episode();
        if (call.request.op != WIRE_LAUNCH)
            continue;
        if (!host.descriptor_count)
            break;
        if (!has_booted || launch(&host, &call))
            refuse(host.descriptors[0]);
        connection_close_descriptors(&host);
    }
    _exit(0);
}
