/* The first process of a sidecar with Compose's `init`: it passes signals on, and reaps orphans. */
#include <sys/wait.h>

#include "base/processes.h"
#include "commands/init.h"

int init_main(char **words)
{
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    pid_t command = words[0] ? fork() : -1;
    if (command == 0) {
        processes_reset_signals();
        execvp(words[0], words);
    }
    if (command <= 0)
        return fail("%s", words[0] ?: "no command");
    for (int number, status;;) {
        if ((number = sigwaitinfo(&all, NULL)) > 0 && number != SIGCHLD)
            kill(command, number);
        for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;)
            if (pid == command)
                return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    }
}
