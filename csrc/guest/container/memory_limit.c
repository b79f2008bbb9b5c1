/* Holds a machine to its memory where the host gives it no cgroup, by polling. Like the kernel's
 * OOM killer, it kills the policy's largest process, and another only when the policy has none. */
#include <sys/timerfd.h>

#include "base/events.h"
#include "base/machine.h"
#include "base/processes.h"
#include "container/container.h"
#include "container/memory_limit.h"

enum { SHORTEST_INTERVAL_MS = 50, LONGEST_INTERVAL_MS = 800 };

static int timer = -1, interval_ms; /* 0 while it is stopped */
static uint64_t last_resident_kib;

static void check_in(int ms)
{
    interval_ms = ms;
    timerfd_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = ms * 1000000L}, NULL);
}

int memory_limit_open(void)
{
    if (!machine.lacks_cgroup)
        return 0;
    timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    return events_watch(timer, EVENT_MEMORY_CHECK);
}

/* Only a request can set an idle machine going. */
void memory_limit_on_request(void)
{
    if (timer >= 0 && interval_ms != SHORTEST_INTERVAL_MS)
        check_in(SHORTEST_INTERVAL_MS);
}

/* Its share of the pages that cannot be dropped, so that forked workers count theirs once. */
static uint64_t proportional_kib(pid_t pid)
{
    return processes_field(pid, "smaps_rollup", "Pss_Anon:", 10) +
           processes_field(pid, "smaps_rollup", "Pss_Shmem:", 10);
}

static void kill_if_over(const struct process_list *all, uint64_t limit_kib)
{
    uint64_t total = 0, highest = 0;
    pid_t victim = 0;
    for (size_t i = 0; i < all->count; i++) {
        pid_t pid = all->items[i].pid;
        uint64_t size = container_is_init(pid) ? 0 : proportional_kib(pid);
        uint64_t rank = size ? processes_field(pid, "oom_score_adj", "", 10) << 40 | size : 0;
        total += size;
        if (rank > highest) {
            highest = rank;
            victim = pid;
        }
    }
    if (total > limit_kib)
        kill(victim, SIGKILL);
}

void memory_limit_check(bool request_is_running)
{
    scoped_processes struct process_list all = processes_list();
    uint64_t resident_kib = 0, limit_kib = (uint64_t)machine.memory_mib << 10;
    bool has_work = request_is_running;
    for (size_t i = 0; i < all.count; i++) {
        resident_kib += all.items[i].resident_kib;
        has_work |= !container_is_init_or_shell(all.items[i].pid);
    }
    if (resident_kib > limit_kib) /* That sum is too high, but far cheaper to get. */
        kill_if_over(&all, limit_kib);

    int later_ms = MIN(2 * interval_ms, LONGEST_INTERVAL_MS);
    check_in(!has_work ? 0 : resident_kib > last_resident_kib ? SHORTEST_INTERVAL_MS : later_ms);
    last_resident_kib = resident_kib;
}
