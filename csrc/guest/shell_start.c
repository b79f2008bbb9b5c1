/* Starts the policy's shell inside the policy's container, and says what it must run first. */
#include <stdio.h>
#include <string.h>

#include "agent.h"

#define PROMPT "'\036$? ${!:-0} $-\037'"

/* What an interactive bash reads in Docker. Then all is undone that would end the shell, or wait
 * for a terminal: Red Hat's images make `rm` ask first. Daemons that the files start are marked as
 * services, so that they do not stand in a snapshot's way. */
static const char bash_startup[] = "{ __start=$PWD; alias readonly='declare -g'; ulimit -Sx " QUOTE(
    SERVICE_MARK) ";"
                  " for __file in /etc/bash.bashrc /etc/bash/bashrc ~/.bashrc; do"
                  " [[ ! -r $__file ]] || \\. \"$__file\" || \\builtin :; done;"
                  " \\builtin set +emuvxH +o history +o emacs +o vi; \\builtin shopt -s promptvars;"
                  " \\builtin trap - DEBUG ERR INT RETURN; \\builtin unalias cp mv readonly rm;"
                  " \\builtin ulimit -Sx hard; [[ $PWD == \"$__start\" ]] || \\builtin cd "
                  "\"$__start\";"
                  " \\builtin unset __file __start PROMPT_COMMAND PS0 PS1 TMOUT || \\builtin exit;"
                  " [[ :$PATH: == *:" TOOLS_DIR ":* ]] || PATH=" TOOLS_DIR ":$PATH;"
                  " } </dev/null >/dev/null 2>&1\n";

/* Only the shell itself loads our library. */
static const char bash_prologue[] =
    "LD_PRELOAD=${LD_PRELOAD#" PRELOAD_PATH ":}; [[ $LD_PRELOAD ]] || unset LD_PRELOAD;"
    " enable -f " PRELOAD_PATH " " LOOP_BUILTIN "\n";

/* The trap waits until the foreground command has died. A SIGINT sent while it still ran would
 * make bash go on to the next command, unless that very signal had killed it. Outside an action the
 * trap does nothing: interrupted by one while it reads a command, bash runs stale input. */
static const char bash_setup[] =
    "\\builtin trap '[[ ! ${BASH_SOURCE-} ]] ||"
    " { \\builtin trap - INT; \\builtin kill -INT $$; }' 64; PS1=" PROMPT "; PS2=\n"
    "\\builtin readonly PROMPT_COMMAND=PS1=\\'" PROMPT "\\'\n"
    "\\builtin unset HISTFILE MAILCHECK\n";
static const char sh_setup[] = "PS1=" PROMPT "; PS2=\n";

_Static_assert(BASH_ABORT_SIGNAL == 64, "the trap above names it");

const char *shell_path(void)
{
    static const char *const candidates[] = {"/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash"};
    for (size_t i = 0; i < COUNT(candidates); i++)
        if (!access(candidates[i], X_OK))
            return candidates[i];
    return "/bin/sh";
}

static void exec_shell(const struct shell_start *start, const char *path)
{
    /* Changing user here would mark the memory that we share with the agent as undumpable. */
    char *user = (char *)profile_user(), *program = (char *)path;
    char *bash[] = {"as-user", user, program,   "--norc", "--noprofile", "--noediting",
                    "+H",      "+o", "history", "+m",     "-i",          NULL};
    char *sh[] = {"as-user", user, program, "+m", "-i", NULL};
    char **words = start->is_bash ? bash : sh, *environment[MAX_ENVIRONMENT];
    char shell_variable[32], preload_variable[PATH_MAX];
    profile_environment(environment);
    /* Without it, bash looks the user up. */
    snprintf(shell_variable, sizeof shell_variable, "SHELL=%s", path);
    environment_put(environment, shell_variable);
    snprintf(preload_variable, sizeof preload_variable, "LD_PRELOAD=" PRELOAD_PATH ":%s",
             environment_get(environment, "LD_PRELOAD"));
    if (start->is_bash)
        environment_put(environment, preload_variable);
    else if (!start->reads_startup_files)
        environment_put(environment, "ENV=");
    if (!*user)
        *(words += 2) = basename(program);
    if (container_enter(profile_directory()))
        return;
    if (start->is_bash) { /* Without them there is no loop, and no more. */
        dup2(start->prompts, LOOP_PROMPTS_FD);
        dup2(start->loop, LOOP_ACTIONS_FD);
    }
    if (dup2(start->commands, 0) >= 0 && dup2(start->output, 1) >= 0 &&
        dup2(start->prompts, 2) >= 0 && dup2(start->action_file, SCRIPT_FD) >= 0)
        execve(*user ? AS_USER_PATH : path, words, environment);
    fail("start the shell %s", path);
}

/* vfork shares our memory, so the child's fail() is our own. */
pid_t shell_spawn(struct shell_start *start)
{
    static volatile bool exec_failed;
    const char *volatile path = shell_path();
    exec_failed = false;
    start->is_bash = strstr(path, "bash");
    start->prologue = start->is_bash ? bash_prologue : "";
    start->startup = start->is_bash && start->reads_startup_files ? bash_startup : "";
    start->setup = start->is_bash ? bash_setup : sh_setup;
    if (container_aim_children(true))
        return -1;
    pid_t pid = vfork();
    if (pid == 0) {
        exec_shell(start, path);
        exec_failed = true;
        _exit(127);
    }
    if (pid < 0)
        fail("start the shell");
    return container_aim_children(false) || exec_failed ? -1 : pid;
}
