/* Preloaded into the policy's bash, so that it says "Segmentation fault" or "Killed".
 *
 * An interactive bash reports a crash only with job control, and that would also put a notice into
 * some later output for each background job that ends. This makes the one report without the other.
 */
#include <errno.h>
#include <signal.h>
#include <stdbool.h>
#include <string.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bash.h"

/* bash's own rule: the last process of a foreground pipeline, and not for these two signals. */
static bool lacks_report(pid_t child, int signal)
{
    if (!&interactive_shell || !&job_control || !&last_made_pid || !&last_asynchronous_pid)
        return false;
    return interactive_shell && !job_control && child == last_made_pid &&
           child != last_asynchronous_pid && signal != SIGINT && signal != SIGPIPE;
}

pid_t waitpid(pid_t pid, int *status, int options)
{
    pid_t child = wait4(pid, status, options, NULL);
    if (child > 0 && status && WIFSIGNALED(*status) && lacks_report(child, WTERMSIG(*status))) {
        char *words = strsignal(WTERMSIG(*status));
        struct iovec line[] = {{words, strlen(words)}, {"\n", 1}};
        if (writev(STDERR_FILENO, line, 2) < 0)
            errno = 0;
    }
    return child;
}
