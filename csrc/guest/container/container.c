/* The policy's container: its own PID and mount namespaces, few capabilities, and limits.
 * The agent, set-up and the verifier stay outside, where the policy cannot see or signal them.
 *
 * The policy can often make a service run its code, so the services share another such container.
 */
#include <sched.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "../../capabilities.h"
#include "base/machine.h"
#include "base/processes.h"
#include "container/container.h"
#include "container/disk_limit.h"
#include "container/pids.h"
#include "container/profile.h"
#include "rootfs/kernel_files.h"
#include "rootfs/read_only.h"

static struct container {
    int pids, mounts; /* the descriptors of its namespaces */
    int socket;       /* to its init */
    pid_t init;
} policy = {CONTAINER_PIDS_FD, CONTAINER_MOUNTS_FD, -1, 0},
  services = {SERVICES_PIDS_FD, SERVICES_MOUNTS_FD, -1, 0};

static int own_pidfd = -1, sidecar = -1;
static pid_t shell;
static enum { NONE, UNKNOWN, SOME } outsiders; /* processes that scripts have left running */

struct init_start {
    const char *read_only;
    size_t length;
    int agent;
};

struct init_failure {
    bool has_bad_path;
    char text[400];
};

static _Noreturn void report_failure(int agent, bool has_bad_path)
{
    struct init_failure report = {.has_bad_path = has_bad_path};
    snprintf(report.text, sizeof report.text, "%.399s", failure());
    write_all(agent, &report, sizeof report);
    _exit(1);
}

/* PID 1 inside a container. It keeps every capability, which puts it beyond the policy's
 * ptrace. Its first message is an init_failure, or else a pid. */
static int run_init(void *argument)
{
    const struct init_start *start = argument;
    int agent = start->agent;
    if (kernel_files_mount_proc("/proc") || kernel_files_hide_host() ||
        kernel_files_seal_settings())
        report_failure(agent, false);
    if (make_read_only(start->read_only, start->length))
        report_failure(agent, true);
    signal(SIGCHLD, SIG_IGN); /* The kernel then reaps orphans for us. */
    pids_serve(agent);
}

/* Whatever ran inside the old one dies with it. */
static int build(struct container *container, const char *read_only, size_t length,
                 bool *has_bad_path)
{
    if (container->init > 0)
        kill(container->init, SIGKILL);

    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
        return fail("connect to a container's init");
    close_and_clear(&container->socket);
    container->socket = ends[0];
    if (waitid(P_ALL, 0, &(siginfo_t){0}, WEXITED | WNOHANG | WNOWAIT) && errno == ECHILD)
        outsiders = NONE;
    pids_prepare();
    /* Sharing our memory spares a fork, and it runs only while we wait for it. But the policy can
     * mark it for the OOM killer, which in a VM must never take us along. */
    static _Alignas(16) char stacks[2][1 << 20];
    char *stack = stacks[container == &services];
    int flags = CLONE_NEWPID | CLONE_NEWNS | SIGCHLD | (machine.owns_kernel ? 0 : CLONE_VM);
    struct init_start start = {read_only, length, ends[1]};
    container->init = clone(run_init, stack + sizeof stacks[0], flags, &start);
    close_and_clear(&ends[1]);
    if (container->init < 0)
        return fail("create a container's namespaces");

    struct init_failure report;
    if (read(container->socket, &report, sizeof report) == sizeof report) {
        container->init = 0;
        *has_bad_path = report.has_bad_path;
        return fail_with(0, "%s", report.text);
    }
    /* Its pidfd stands for both namespaces, and costs less than their files. */
    return place_fd(open_pidfd(container->init), container->pids) ||
                   place_fd(dup(container->pids), container->mounts)
               ? -1
               : 0;
}

int container_build(const char *read_only, size_t length, bool *has_bad_path)
{
    return build(&policy, read_only, length, has_bad_path);
}

int container_open_for_services(void)
{
    if (services.init <= 0)
        return build(&services, NULL, 0, &(bool){false});
    pids_align_now(services.socket);
    return 0;
}

void container_choose_sidecar(int pidfd)
{
    sidecar = pidfd;
}

void container_end_all(void)
{
    for (struct container **each = (struct container *[]){&policy, &services, NULL}; *each;
         each++) {
        if ((*each)->init > 0)
            kill((*each)->init, SIGKILL);
        (*each)->init = 0;
    }
}

static int hold_namespace(pid_t init, const char *kind, int number)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/ns/%s", init, kind);
    return init > 0 ? place_fd(open(path, O_RDONLY | O_CLOEXEC), number) : -1;
}

/* For `untrusted`, which opens our descriptors again by /proc, as it cannot do with a pidfd. */
void container_share_namespaces(void)
{
    if (!hold_namespace(policy.init, "pid", policy.pids))
        hold_namespace(policy.init, "mnt", policy.mounts);
    hold_namespace(services.init, "mnt", services.mounts);
}

bool container_is_init(pid_t pid)
{
    return pid == policy.init || pid == services.init;
}

void container_note_shell(pid_t pid)
{
    shell = pid;
}

bool container_is_init_or_shell(pid_t pid)
{
    return container_is_init(pid) || pid == shell;
}

bool container_exists(void)
{
    return policy.init > 0;
}

bool container_is_idle(void)
{
    return processes_count() <= (size_t)(policy.init > 0) + (services.init > 0) + (shell > 0);
}

void container_note_script(void)
{
    outsiders = UNKNOWN;
}

static bool has_outsiders(void)
{
    scoped_processes struct process_list children = processes_children(1);
    for (size_t i = 0; i < children.count; i++)
        if (!container_is_init_or_shell(children.items[i].pid))
            return true;
    return services.init > 0;
}

void container_align_pids(void)
{
    if (outsiders == NONE)
        return;
    if (outsiders == UNKNOWN)
        outsiders = has_outsiders() ? SOME : NONE;
    pids_align(policy.socket);
}

/* Chooses where the next children are born. */
int container_aim_children(enum place place)
{
    if (place != OUTSIDE && disk_limit_admit())
        return -1;
    if (own_pidfd < 0)
        own_pidfd = open_pidfd(getpid());
    const int pids[] = {[OUTSIDE] = own_pidfd,
                        [WITH_POLICY] = policy.pids,
                        [WITH_SERVICES] = services.pids,
                        [WITH_SIDECAR] = sidecar};
    bool is_new = place == WITH_SIDECAR && sidecar < 0;
    if (is_new ? unshare(CLONE_NEWPID) : setns(pids[place], CLONE_NEWPID))
        return fail("change PID namespace");
    return 0;
}

int container_limit(pid_t pid)
{
    if (disk_limit_admit())
        return -1;
    struct rlimit processes = {machine.max_processes, machine.max_processes};
    /* This fails only where the host's own limit is already lower. */
    if (machine.max_processes)
        prlimit(pid, RLIMIT_NPROC, &processes, NULL);
    disk_limit_apply(pid);
    char path[48] = "/proc/self/oom_score_adj";
    if (pid)
        snprintf(path, sizeof path, "/proc/%d/oom_score_adj", pid);
    return write_file(path, "1000");
}

/* Joining a cgroup later would get past its limit, and wait for the kernel's migration lock. */
pid_t container_fork(void)
{
    if (machine.policy_cgroup_folder >= 0) {
        pid_t pid = fork_into_cgroup(0, machine.policy_cgroup_folder);
        if (pid == 0)
            machine.policy_cgroup = -1;
        return pid;
    }
    struct rlimit own;
    getrlimit(RLIMIT_NPROC, &own);
    setrlimit(RLIMIT_NPROC,
              &(struct rlimit){MIN(machine.max_processes, own.rlim_cur), own.rlim_max});
    pid_t pid = fork();
    setrlimit(RLIMIT_NPROC, &own);
    return pid;
}

int container_restrict(struct call *call)
{
    machine.restrictions = call->request.arg;
    return 0;
}

int container_apply_restrictions(uint64_t restrictions)
{
    for (unsigned long number = 0; number < WIRE_FIXED_NAMES_BIT; number++)
        if (restrictions >> number & 1)
            prctl(PR_CAPBSET_DROP, number);
    return restrictions >> WIRE_NO_NEW_PRIVILEGES_BIT && prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
               ? fail("forbid new privileges")
               : 0;
}

/* A service has no limit on its processes, and the OOM killer takes the policy's first. */
static int take_limits(enum place place)
{
    if (place != WITH_POLICY) {
        disk_limit_apply(0);
        return write_file("/proc/self/oom_score_adj", "0");
    }
    if (machine.policy_cgroup >= 0 && write_all(machine.policy_cgroup, "0", 1))
        return fail("join the policy's cgroup");
    return container_limit(0);
}

/* A sidecar's first process has made its own. */
static int join_namespaces(enum place place)
{
    if (place != WITH_SIDECAR)
        return setns(place == WITH_POLICY ? policy.mounts : services.mounts, CLONE_NEWNS);
    return sidecar < 0 ? 0
                       : setns(sidecar, CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWUTS);
}

/* For a child born inside, just before it execs. Only the bounding set shrinks here: until exec
 * applies it, the child still holds our memory and must stay beyond the policy's ptrace.
 *
 * The policy chooses where every later path leads, /proc/self/fd included. So only the standard
 * descriptors and the `kept` ones stay open. */
int container_enter(enum place place, const char *directory, const int *kept, size_t kept_count)
{
    if (take_limits(place) || setsid() < 0)
        return -1;
    if (join_namespaces(place))
        return fail("enter a container's mounts");
    close_all_but(kept, kept_count);
    if (profile_enter(directory))
        return -1;
    if (shrink_bounding_set() ||
        (place != WITH_SIDECAR && container_apply_restrictions(machine.restrictions)))
        return fail("drop capabilities");
    processes_reset_signals();
    return 0;
}
