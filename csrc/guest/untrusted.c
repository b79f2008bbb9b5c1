/* The command `untrusted COMMAND...`, with which a verifier runs the policy's code inside the
 * policy's container, away from the seed and the reward file. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "agent.h"

/* From the agent, since test runners close what they inherit. The policy's /proc has no agent. */
static int borrow(int number, int flags)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/1/fd/%d", number);
    return place_fd(open(path, flags | O_CLOEXEC), number);
}

static _Noreturn void exec_inside(char **command, const char *directory)
{
    static char *environment[MAX_ENVIRONMENT];
    profile_environment(environment);
    environ = environment;
    if (!prctl(PR_SET_PDEATHSIG, SIGKILL) && !container_enter(directory, NULL, 0)) {
        if (*profile_user()) {
            *--command = (char *)profile_user(); /* over our own name */
            as_user_main(command);
        } else {
            execvp(command[0], command);
            fail("%s", command[0]);
        }
    }
    fprintf(stderr, "untrusted: %s\n", failure());
    _exit(1);
}

/* Exits with the command's status, but never above 125: a verifier that passed that on would
 * report a fault of its own. */
int untrusted_main(char **command)
{
    errno = 0;
    if (!command[0])
        return fail("usage: untrusted COMMAND [ARGUMENT...]");
    if (borrow(CONTAINER_PIDS_FD, O_RDONLY) || borrow(CONTAINER_MOUNTS_FD, O_RDONLY) ||
        borrow(PROFILE_FD, O_RDONLY) || container_aim_children(true) || profile_inherit()) {
        errno = 0;
        return fail("only a task's verifier can use this command, as root");
    }
    if (!borrow(CONTAINER_CGROUP_FD, O_WRONLY))
        machine.policy_cgroup = CONTAINER_CGROUP_FD;

    scoped_memory char *directory = getcwd(NULL, 0);
    pid_t pid = fork();
    if (pid == 0)
        exec_inside(command, directory ? directory : profile_directory());
    int status;
    if (pid < 0 || waitpid(pid, &status, 0) < 0)
        return fail("run %s", command[0]);
    return WIFEXITED(status) ? MIN(WEXITSTATUS(status), 125) : 125;
}
