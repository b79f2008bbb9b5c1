/* How the policy's shell is started: its command, and what it must run first. */
#include <stdio.h>
#include <sys/stat.h>

#include "../../preload/protocol.h"
#include "container/children.h"
#include "rootfs/paths.h"
#include "shell/shell_start.h"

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

/* Those lines are much of a start's cost. They matter if there is a file to read, or a variable to
 * undo. */
static bool needs_startup(char **environment)
{
    char own[PATH_MAX];
    snprintf(own, sizeof own, "%s/.bashrc", environment_get(environment, "HOME"));
    static const char *const undone[] = {"PROMPT_COMMAND", "PS0",       "PS1",
                                         "TMOUT",          "SHELLOPTS", "BASHOPTS"};
    for (size_t i = 0; i < COUNT(undone); i++)
        if (*environment_get(environment, undone[i]))
            return true;
    return *profile_user() || !strstr(environment_get(environment, "PATH"), TOOLS_DIR ":") ||
           !access("/etc/bash.bashrc", F_OK) || !access("/etc/bash/bashrc", F_OK) ||
           !access(own, F_OK);
}

static bool is_busybox(const char *path)
{
    struct stat shell, busybox;
    return !stat(path, &shell) && !stat("/bin/busybox", &busybox) &&
           shell.st_dev == busybox.st_dev && shell.st_ino == busybox.st_ino;
}

void shell_describe(struct shell_start *start, struct shell_command *command)
{
    const char *path = command->path = profile_shell();
    start->is_bash = strstr(path, "bash");
    start->is_busybox = !start->is_bash && is_busybox(path);
    char *user = (char *)profile_user(), **environment = command->environment;
    char *bash[] = {"--norc",  "--noprofile", "--noediting", "+H", "+o",
                    "history", "+m",          "-i",          NULL};
    char *sh[] = {"+m", "-i", NULL}, **next = command->words;
    /* Changing user ourselves would mark the memory that we share with the agent as undumpable. */
    if (*user) {
        *next++ = "as-user";
        *next++ = user;
    }
    *next++ = *user ? (char *)path : basename(path);
    memcpy(next, start->is_bash ? bash : sh, start->is_bash ? sizeof bash : sizeof sh);

    profile_environment(environment);
    /* Without it, bash looks the user up. */
    snprintf(command->shell_variable, sizeof command->shell_variable, "SHELL=%s", path);
    environment_put(environment, command->shell_variable);
    snprintf(command->preload_variable, sizeof command->preload_variable,
             "LD_PRELOAD=" PRELOAD_PATH ":%s", environment_get(environment, "LD_PRELOAD"));
    if (start->is_bash)
        environment_put(environment, command->preload_variable);
    else if (!start->reads_startup_files)
        environment_put(environment, "ENV=");

    bool has_startup = start->is_bash && start->reads_startup_files && needs_startup(environment);
    start->prologue = start->is_bash ? bash_prologue : "";
    start->startup = has_startup ? bash_startup : "";
    start->setup = start->is_bash ? bash_setup : sh_setup;
}
