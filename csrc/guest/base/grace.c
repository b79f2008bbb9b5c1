/* A grace period that counts only the time that a process could use.
 *
 * Among its machine's other processes, one can wait for a CPU for seconds. A limit on the clock
 * would take that for a refusal to obey. */
#include "base/grace.h"
#include "base/clock.h"
#include "base/processes.h"

/* One that never gets a CPU, or never leaves the kernel, still ends after this many periods. */
enum { MAX_STRETCH = 30 };

struct grace grace_begin(pid_t pid, int ms)
{
    return (struct grace){.pid = pid,
                          .left_ms = ms,
                          .checks_left = MAX_STRETCH * ms / GRACE_CHECK_MS,
                          .next_check = clock_now() + GRACE_CHECK_MS,
                          .cpu_ms = -1};
}

bool grace_has_run_out(struct grace *grace)
{
    if (clock_now() < grace->next_check)
        return false;
    struct activity activity = processes_activity(grace->pid);
    /* Capped, because a VM that is not running can be charged CPU time too. */
    int64_t used_ms = grace->cpu_ms < 0 ? 0 : activity.cpu_ms - grace->cpu_ms;
    grace->left_ms -=
        activity.wants_cpu ? MIN(MAX(used_ms, 0), 2 * GRACE_CHECK_MS) : GRACE_CHECK_MS;
    grace->cpu_ms = activity.cpu_ms;
    grace->next_check = clock_now() + GRACE_CHECK_MS;
    return grace->left_ms <= 0 || --grace->checks_left <= 0;
}
