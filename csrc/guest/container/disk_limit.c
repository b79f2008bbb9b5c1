/* Holds a machine to its disk_mib where its changes are a folder of the host, which has no quota.
 *
 * Measuring the folder is slow. So the host's free space is polled, ever more often as the room
 * runs out, and the folder is measured once the host has lost as much as the machine had left.
 * While it is full, the containers' processes may write to no file. */
#include <fts.h>
#include <glob.h>
#include <linux/magic.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/timerfd.h>
#include <sys/vfs.h>

#include "base/events.h"
#include "base/machine.h"
#include "base/processes.h"
#include "container/disk_limit.h"

enum {
    FASTEST_BYTES_PER_MS = 4 << 20,
    SHORTEST_INTERVAL_MS = 2,
    FULL_INTERVAL_MS = 20,
    LONGEST_INTERVAL_MS = 500,
    REMEASURE_MS = 5000, /* What other machines free can hide what this one writes. */
    HOST_RESERVE = 32 << 20,
    MAX_OVERRUN = 64 << 20,
    ENTRY_BYTES = 4096,
};

static int timer = -1;
static bool is_polling, has_host_been_full, was_overrun;
static int64_t used, used_when_full; /* 0 while there is room */
static int64_t host_free = -1, host_lost, remeasure_at;

static int64_t limit(void)
{
    return (int64_t)machine.disk_mib << 20;
}

static void check_in(int64_t ms)
{
    is_polling = ms;
    timerfd_settime(timer, 0, &(struct itimerspec){.it_value = {ms / 1000, ms % 1000 * 1000000}},
                    NULL);
}

/* Those that are deleted, but still open. */
static int64_t nameless_bytes(void)
{
    glob_t descriptors;
    ino_t seen[256];
    size_t count = 0;
    int64_t total = 0;
    if (glob("/proc/[0-9]*/fd/*", GLOB_NOSORT, NULL, &descriptors))
        return 0;
    for (char **path = descriptors.gl_pathv; *path && count < COUNT(seen); path++) {
        struct stat file;
        struct statfs system;
        if (stat(*path, &file) || file.st_nlink || !file.st_blocks || statfs(*path, &system) ||
            system.f_type != OVERLAYFS_SUPER_MAGIC)
            continue;
        size_t at = 0;
        for (seen[count] = file.st_ino; seen[at] != file.st_ino;)
            at++;
        total += at == count ? file.st_blocks * 512 : 0;
        count += at == count;
    }
    globfree(&descriptors);
    return total;
}

/* A tree that is too deep to measure counts as full. */
int64_t disk_limit_measure(void)
{
    FTS *walk =
        fchdir(machine.scratch) ? NULL : fts_open((char *[]){".", NULL}, FTS_PHYSICAL, NULL);
    int64_t total = 0;
    for (FTSENT *entry; walk && (entry = fts_read(walk));) {
        const struct stat *file = entry->fts_statp;
        if (entry->fts_info == FTS_F)
            total += MAX(file->st_blocks * 512 / (int64_t)MAX(file->st_nlink, 1), ENTRY_BYTES);
        else if (entry->fts_info != FTS_DP)
            total += ENTRY_BYTES;
    }
    total += errno == ENAMETOOLONG ? limit() : 0;
    if (walk)
        fts_close(walk);
    return chdir("/") ? limit() : total;
}

void disk_limit_apply(pid_t pid)
{
    struct rlimit file = {used_when_full ? 0 : (rlim_t)limit(), (rlim_t)limit()};
    if (machine.disks)
        prlimit(pid, RLIMIT_FSIZE, &file, NULL);
}

/* A killed container admits new processes until its init gets a CPU. */
int disk_limit_admit(void)
{
    return was_overrun ? fail_with(0, "go on, since a process kept writing past disk_mib") : 0;
}

/* Scripts have no limit, and stay so. */
static void apply_to_all(void)
{
    scoped_processes struct process_list all = processes_list();
    for (size_t i = 0; i < all.count; i++) {
        struct rlimit file;
        if (!prlimit(all.items[i].pid, RLIMIT_FSIZE, NULL, &file) &&
            file.rlim_max == (rlim_t)limit())
            disk_limit_apply(all.items[i].pid);
    }
}

/* Returns how long that took. */
static int64_t measure(void)
{
    int64_t start = now_ms(), was_full = used_when_full;
    used = disk_limit_measure() + nameless_bytes();
    used_when_full = used < limit() ? 0 : was_full ? was_full : used;
    if (was_full || used_when_full)
        apply_to_all();
    /* A process can raise that limit again. This ends the containers, and so the episode. */
    if (was_full && used > was_full + MAX_OVERRUN) {
        kill(-1, SIGKILL);
        was_overrun = true;
        used_when_full = used; /* Or the next measurement would kill the verifier. */
    }
    int64_t took = now_ms() - start;
    host_lost = 0;
    remeasure_at = now_ms() + MAX(REMEASURE_MS, 50 * took);
    return took;
}

static void poll_host(void)
{
    struct statfs host;
    if (fstatfs(machine.scratch, &host))
        return;
    int64_t now_free = (int64_t)host.f_bavail * host.f_bsize;
    host_lost += MAX(host_free - now_free, 0);
    host_free = now_free;
    has_host_been_full |= now_free < HOST_RESERVE || (host.f_files && !host.f_ffree);
}

static int64_t safe_interval(void)
{
    int64_t ms = (limit() - used - host_lost) / FASTEST_BYTES_PER_MS;
    return used_when_full ? FULL_INTERVAL_MS
                          : MIN(MAX(ms, SHORTEST_INTERVAL_MS), LONGEST_INTERVAL_MS);
}

int disk_limit_open(void)
{
    if (!machine.disks)
        return 0;
    poll_host();
    remeasure_at = now_ms() + REMEASURE_MS;
    timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    return events_watch(timer, EVENT_DISK_CHECK);
}

/* Only a request can set an idle machine going. The last one may have made room. */
void disk_limit_on_request(void)
{
    if (used_when_full)
        measure();
    if (timer >= 0 && !is_polling)
        check_in(safe_interval());
}

void disk_limit_check(bool may_write)
{
    poll_host();
    bool is_due = used + host_lost >= limit() || (host_lost && now_ms() >= remeasure_at);
    int64_t took = is_due ? measure() : 0;
    check_in(may_write ? MAX(safe_interval(), took) : 0);
}

int disk_limit_report(struct call *call)
{
    if (machine.disks)
        poll_host();
    call->reply.status = has_host_been_full ? ENOSPC : 0;
    return 0;
}
