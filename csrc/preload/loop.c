/* A builtin that reads actions and runs them, at a third of the cost of a prompt and a `source`.
 *
 * It runs inside a sourced file, so `return`, an interrupt or a fatal error lead back to the
 * prompt, as they do from any action. It also returns there by itself whenever the prompt has work
 * to do, or the next action could tell the difference. */
#include <fcntl.h>
#include <signal.h>
#include <stdbool.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "bash.h"
#include "protocol.h"

/* bash numbers them after the signals. */
enum { DEBUG_TRAP = NSIG, ERR_TRAP, RETURN_TRAP };

enum { STATUS_MISUSE = 2, MAX_STATUS = 255 };

static bool bash_has_all_we_need(void)
{
    return parse_and_execute && return_builtin && signal_is_trapped && which_set_flags && xfree &&
           &last_command_exit_value && &last_asynchronous_pid && &subshell_environment &&
           &interrupt_state;
}

static bool is_pipe(int fd)
{
    return fcntl(fd, F_GETPIPE_SZ) > 0 && !fcntl(fd, F_SETFD, FD_CLOEXEC);
}

static bool keep_streams(void)
{
    return dup3(STDIN_FILENO, LOOP_STDIN_FD, O_CLOEXEC) >= 0 &&
           dup3(STDOUT_FILENO, LOOP_OUTPUT_FD, O_CLOEXEC) >= 0;
}

/* This undoes an action's `exec >&-`. */
static bool restore_streams(void)
{
    return dup2(LOOP_STDIN_FD, STDIN_FILENO) >= 0 && dup2(LOOP_OUTPUT_FD, STDOUT_FILENO) >= 0 &&
           dup2(LOOP_OUTPUT_FD, STDERR_FILENO) >= 0;
}

static bool needs_prompt(pid_t last_job)
{
    char *flags = which_set_flags();
    bool has_flag = strpbrk(flags, FLAGS_WITHOUT_LOOP);
    xfree(flags);
    struct rlimit descriptors;
    return has_flag || interrupt_state || last_job != last_asynchronous_pid ||
           subshell_environment || signal_is_trapped(DEBUG_TRAP) || signal_is_trapped(ERR_TRAP) ||
           signal_is_trapped(RETURN_TRAP) || getrlimit(RLIMIT_NOFILE, &descriptors) ||
           descriptors.rlim_cur <= LOOP_ACTIONS_FD;
}

static bool send_prompt(int status)
{
    char text[] = {'\036', '>', '0' + status / 100, '0' + status / 10 % 10, '0' + status % 10,
                   '\037'};
    return write(LOOP_PROMPTS_FD, text, sizeof text) == sizeof text;
}

static int run_actions(void *words)
{
    (void)words;
    if (!bash_has_all_we_need() || !is_pipe(LOOP_PROMPTS_FD) || !is_pipe(LOOP_ACTIONS_FD) ||
        !keep_streams() || !restore_streams())
        return 1;
    pid_t last_job = last_asynchronous_pid;
    char action[LOOP_MAX_MESSAGE];
    /* A signal ends the read, so that the prompt can run its trap. */
    for (ssize_t got;
         (got = read(LOOP_ACTIONS_FD, action, sizeof action)) > 0 && !action[got - 1];) {
        int flags = SEVAL_NONINT | SEVAL_NOHIST | SEVAL_NOFREE | SEVAL_RESETLINE;
        int status = parse_and_execute(action, ACTION_PATH, flags);
        last_command_exit_value = status > MAX_STATUS ? STATUS_MISUSE : status;
        if (needs_prompt(last_job) || !restore_streams() || !send_prompt(last_command_exit_value))
            break;
    }
    /* A plain return with that status would set off an ERR trap once more. */
    return return_builtin(NULL);
}

DEFINE_BUILTIN(agentenv_loop, run_actions, "Runs the actions that the guest agent sends.");
