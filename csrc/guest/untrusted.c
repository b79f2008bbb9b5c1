/* The command `untrusted COMMAND...`, with which a verifier runs the policy's code inside the
 * wall, away from the seed and the reward file. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "agent.h"

static _Noreturn void exec_inside(char **command, const char *directory)
{
    static char *environment[MAX_ENVIRONMENT];
    profile_environment(environment);
    environ = environment;
    if (!prctl(PR_SET_PDEATHSIG, SIGKILL) && !wall_enter(directory)) {
        close_from(3);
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
    if (wall_aim_children(true) || profile_inherit()) {
        errno = 0;
        return fail("only a task's verifier can use this command");
    }
    if (fcntl(WALL_CGROUP_FD, F_GETFD) >= 0)
        machine.policy_cgroup = WALL_CGROUP_FD;

    scoped_memory char *directory = getcwd(NULL, 0);
    pid_t pid = fork();
    if (pid == 0)
        exec_inside(command, directory ? directory : profile_directory());
    int status;
    if (pid < 0 || waitpid(pid, &status, 0) < 0)
        return fail("run %s", command[0]);
    return WIFEXITED(status) ? MIN(WEXITSTATUS(status), 125) : 125;
}
