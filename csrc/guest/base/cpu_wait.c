/* Estimates for how much of an interval the host kept the machine waiting for a CPU.
 *
 * A machine waits only while it has a runnable thread, which each look samples. A VM's kernel is
 * told how long that wait was, as steal time. On the host's kernel it is the part of the interval
 * that the machine's CPU time does not explain. Threads that wait for each other, or for the
 * machine's own quota, use all of that time, and so have not waited. */
#include <inttypes.h>
#include <sched.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/time.h>

#include "base/cpu_wait.h"
#include "base/machine.h"
#include "base/processes.h"

/* No other thread of the host is taken to have more than this many times our weight. */
enum { MAX_WEIGHT = 4, MAX_DEBT_MS = 2000 };

struct load {
    int64_t cpu_ms, runnable;
};

/* Unlike the processes' own counts, it includes children that no one has waited for. */
static void read_cgroups_cpu_ms(int64_t *cpu_ms)
{
    char text[64] = "";
    int64_t usage;
    if (pread(CPU_USAGE_FD, text, sizeof text - 1, 0) <= 0)
        return;
    if (sscanf(text, "usage_usec %" SCNd64, &usage) == 1)
        *cpu_ms = usage / 1000;
    else if (sscanf(text, "%" SCNd64, &usage) == 1)
        *cpu_ms = usage / 1000000;
}

static struct load look(void)
{
    struct rusage reaped;
    getrusage(RUSAGE_CHILDREN, &reaped);
    struct timeval used;
    timeradd(&reaped.ru_utime, &reaped.ru_stime, &used);
    struct load load = {.cpu_ms = used.tv_sec * 1000 + used.tv_usec / 1000};
    scoped_processes struct process_list all = processes_list();
    for (size_t i = 0; i < all.count; i++) {
        if (all.items[i].pid == getpid())
            continue;
        load.cpu_ms += (int64_t)all.items[i].cpu_ms;
        load.runnable += processes_runnable_threads(&all.items[i]);
    }
    read_cgroups_cpu_ms(&load.cpu_ms);
    return load;
}

/* Sums over all vCPUs. */
struct vm_times {
    int64_t used_ms, on_disk_ms, stolen_ms;
};

static struct vm_times vm_times_since_last_look(void)
{
    static int64_t last_used, last_on_disk, last_stolen;
    char text[256];
    int64_t user, nice, system, on_disk, stolen, tick_ms = 1000 / sysconf(_SC_CLK_TCK);
    if (sscanf(read_text("/proc/stat", text, sizeof text),
               "cpu %" SCNd64 " %" SCNd64 " %" SCNd64 " %*s %" SCNd64 " %*s %*s %" SCNd64, &user,
               &nice, &system, &on_disk, &stolen) != 5)
        return (struct vm_times){0};
    struct vm_times times = {.used_ms = (user + nice + system - last_used) * tick_ms,
                             .on_disk_ms = MAX(on_disk - last_on_disk, 0) * tick_ms,
                             .stolen_ms = (stolen - last_stolen) * tick_ms};
    last_used = user + nice + system;
    last_on_disk = on_disk;
    last_stolen = stolen;
    return times;
}

/* A thread of Firecracker's serves the disk, and is taken to wait for a CPU as the vCPUs do. */
static int64_t vm_wait_ms(struct vm_times times, int64_t interval_ms)
{
    int64_t wanted = times.stolen_ms + times.used_ms;
    if (times.stolen_ms <= 0 || wanted <= 0 || interval_ms <= 0)
        return 0;
    int64_t wait = MIN(wanted, interval_ms) * times.stolen_ms / wanted;
    int64_t on_disk = MIN(times.on_disk_ms, interval_ms - wait);
    return wait + on_disk * wait / interval_ms;
}

/* How many CPUs it would get on an idle host. */
static int64_t own_cpus(void)
{
    cpu_set_t allowed;
    int64_t count = sched_getaffinity(0, sizeof allowed, &allowed) ? 1 : CPU_COUNT(&allowed);
    return machine.lacks_cgroup ? count : MIN(count, (int64_t)MAX(machine.vcpus, 1));
}

/* A policy can make its own threads wait, but it cannot make the host look busy. */
static int64_t most_that_others_explain(int64_t interval_ms, int64_t runnable)
{
    static int64_t last_others;
    char text[128];
    int64_t running = 0;
    sscanf(read_text("/proc/loadavg", text, sizeof text), "%*s %*s %*s %" SCNd64, &running);
    int64_t others = MAX(running - runnable - 1, 0), weight = MAX_WEIGHT * MAX(others, last_others);
    last_others = others;
    return interval_ms - interval_ms / (1 + weight);
}

int64_t cpu_wait_ms(const struct interval *interval)
{
    static struct load last;
    static int64_t debt_ms; /* Samples err both ways, and only the sum is right. */
    /* First, since steal time that passes during the look belongs to the next interval. */
    struct vm_times times = machine.owns_kernel ? vm_times_since_last_look() : (struct vm_times){0};
    struct load load = look();
    bool was_runnable = interval->is_first || last.runnable;
    int64_t used_ms = MAX(load.cpu_ms - last.cpu_ms, 0);
    int64_t threads = MAX(MAX(load.runnable, last.runnable), 1);
    last = load;
    if (machine.owns_kernel) {
        bool has_worked = load.runnable || was_runnable || times.on_disk_ms;
        return has_worked ? vm_wait_ms(times, interval->ms) : 0;
    }

    int64_t wanted_ms = load.runnable ? interval->ms : was_runnable ? interval->overdue_ms : 0;
    int64_t wait = wanted_ms - used_ms / MIN(threads, own_cpus());
    if (interval->is_first) { /* Its CPU time counts from an earlier look. */
        wait = MAX(wait, 0);
        debt_ms = 0;
    }
    wait = MIN(wait, most_that_others_explain(interval->ms, load.runnable)) - debt_ms;
    debt_ms = MIN(MAX(-wait, 0), MAX_DEBT_MS);
    return MAX(wait, 0);
}
