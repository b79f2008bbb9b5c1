/* The command `untrusted [--timeout SECONDS] COMMAND...`, with which a verifier runs the policy's
 * code inside the policy's container, away from the seed and the reward file. */
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "base/account.h"
#include "base/clock.h"
#include "base/machine.h"
#include "base/processes.h"
#include "commands/untrusted.h"
#include "container/container.h"
#include "container/profile.h"
#include "rootfs/paths.h"
#include "verifier/pristine.h"

enum { MAX_SECONDS = 7 * 24 * 3600 };

/* From the agent, since test runners close what they inherit. The policy's /proc has no agent. */
static int borrow(int number, int flags)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/1/fd/%d", number);
    return open(path, flags | O_CLOEXEC);
}

static int borrow_in_place(int number, int flags)
{
    return place_fd(borrow(number, flags), number);
}

static int inherit(void)
{
    if (borrow_in_place(CONTAINER_PIDS_FD, O_RDONLY) ||
        borrow_in_place(CONTAINER_MOUNTS_FD, O_RDONLY) || borrow_in_place(PROFILE_FD, O_RDONLY) ||
        profile_inherit())
        return -1;
    machine.policy_cgroup =
        borrow_in_place(CONTAINER_CGROUP_FD, O_WRONLY) ? -1 : CONTAINER_CGROUP_FD;
    machine.disks = machine.disks ? "" : NULL; /* It points into the agent. */
    borrow_in_place(SERVICES_MOUNTS_FD, O_RDONLY);
    borrow_in_place(CPU_USAGE_FD, O_RDONLY);
    borrow_in_place(PRISTINE_FD, O_PATH);
    for (size_t i = 0; i < machine.change_count; i++)
        machine.changes[i] = borrow(machine.changes[i], O_PATH);
    return 0;
}

static _Noreturn void exec_inside(char **command, const char *directory)
{
    static char *environment[MAX_ENVIRONMENT];
    profile_environment(environment);
    environ = environment;
    if (!prctl(PR_SET_PDEATHSIG, SIGKILL) && !container_enter(WITH_POLICY, directory, NULL, 0)) {
        if (*profile_user()) {
            *--command = (char *)profile_user(); /* over the word before it */
            as_user_main(command);
        } else {
            execvp(command[0], command);
            fail("%s", command[0]);
        }
    }
    fprintf(stderr, "untrusted: %s\n", failure());
    _exit(1);
}

/* By the machine's clock, where `timeout` would count a busy host's time too. */
static bool ends_by(pid_t pid, int64_t deadline)
{
    scoped_fd int process = open_pidfd(pid);
    while (clock_now() < deadline) {
        if (poll(&(struct pollfd){.fd = process, .events = POLLIN}, 1, clock_sleep_ms(deadline)) >
            0)
            return true;
        clock_update(false);
    }
    processes_kill_below(pid, 0, &(struct process_list){0});
    kill(-pid, SIGKILL);
    kill(pid, SIGKILL);
    return false;
}

/* Never above 125: a verifier that passed that on would report a fault of its own. */
static int run(char **command, double seconds)
{
    scoped_memory char *directory = getcwd(NULL, 0);
    const char *here = directory ? directory : profile_directory();
    if (!strncmp(here, LIVE_DIR "/", sizeof LIVE_DIR)) /* where we were when the root changed */
        here += strlen(LIVE_DIR);
    scoped_fd int outside = open_pidfd(getpid());
    pid_t pid = container_aim_children(WITH_POLICY) ? -1 : fork();
    if (pid == 0)
        exec_inside(command, here);
    int status;
    bool is_late = pid > 0 && seconds && !ends_by(pid, clock_now() + (int64_t)(seconds * 1000));
    if (pid < 0 || waitpid(pid, &status, 0) < 0 || setns(outside, CLONE_NEWPID))
        return fail("run %s", command[0]);
    return is_late ? STATUS_TIMED_OUT : WIFEXITED(status) ? MIN(WEXITSTATUS(status), 125) : 125;
}

int untrusted_main(char **command)
{
    double seconds = 0;
    bool is_valid = command[0];
    if (is_valid && !strcmp(command[0], "--timeout")) {
        char *end = "?";
        seconds = command[1] ? strtod(command[1], &end) : 0;
        is_valid = !*end && seconds > 0 && seconds <= MAX_SECONDS && *(command += 2);
    }
    if (!is_valid)
        return fail_with(0, "usage: untrusted [--timeout SECONDS] COMMAND [ARGUMENT...]");
    if (inherit())
        return fail_with(0, "only a task's verifier can use this command, as root");
    /* The command may change the verifier's tools, and the verifier is to see all else it does. */
    bool is_guarded = pristine_open();
    if (is_guarded && (pristine_separate() || pristine_hand_over()))
        return -1;
    int status = run(command, seconds);
    return is_guarded && pristine_refresh() ? -1 : status;
}
