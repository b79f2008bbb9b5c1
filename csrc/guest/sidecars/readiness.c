/* Waits until a sidecar is ready, or has completed.
 *
 * Docker checks health every few seconds. We look whenever the sidecar has nothing to do, which is
 * sooner and takes no CPU from its start. With no health check, that pause is all we go by: tasks
 * that have none count on the time that Docker takes to start their other containers. */
#include <stdio.h>

#include "base/channel.h"
#include "base/clock.h"
#include "rootfs/paths.h"
#include "sidecars/readiness.h"
#include "sidecars/sidecar.h"

enum { LOOK_MS = 4, QUIET_LOOKS = 3, LONGEST_PAUSE_MS = 1000, NEVER_QUIET_MS = 10000 };

static struct log probes;

struct wait {
    struct wire_await request;
    const char *script; /* that initialises it, or empty */
    char *probe;
    size_t probe_length;
    int64_t deadline, probed_at, cpu_ms;
    unsigned quiet_looks;
};

static bool goes_on(int64_t deadline)
{
    return clock_now() < deadline && !channel_is_interrupted();
}

/* Between looks, each of which reads all of /proc. */
static int64_t pause_of(const struct sidecar *sidecar)
{
    return MIN(MAX((clock_now() - sidecar->started_at) / 32, LOOK_MS), LONGEST_PAUSE_MS);
}

/* A database's script runs a server of its own for a while, which passes most health checks. */
static bool runs_script(pid_t root, const char *script)
{
    scoped_processes struct process_list tree = processes_tree(root, 0);
    for (size_t i = 0; i < tree.count; i++) {
        char words[512] = "", path[32];
        snprintf(path, sizeof path, "/proc/%d/cmdline", tree.items[i].pid);
        read_text(path, words, sizeof words);
        if (strcmp(words, INIT_PATH) && memmem(words, sizeof words, script, strlen(script)))
            return true;
    }
    return false;
}

static int probe(uint64_t number, struct wait *wait, bool *passes)
{
    struct child check = {0};
    probes.capture.total = 0;
    if (sidecar_spawn_logged(number, &check, wait->probe, wait->probe_length, &probes))
        return errno == ESRCH || errno == ENOMEM ? 0 : -1; /* Its container is just ending. */
    int64_t deadline = MIN(clock_now() + wait->request.probe_timeout_ms, wait->deadline);
    while (check.pid && goes_on(deadline))
        events_wait(deadline);
    *passes = !check.pid && !check.wait_status;
    if (check.pid) {
        child_kill(&check, NULL);
        child_forget(&check);
    }
    wait->probed_at = clock_now();
    return 0;
}

static int look(uint64_t number, struct sidecar *sidecar, struct wait *wait)
{
    struct activity activity = processes_activity(sidecar->child.pid);
    bool is_quiet = !activity.wants_cpu && activity.cpu_ms == wait->cpu_ms;
    wait->quiet_looks = is_quiet ? wait->quiet_looks + 1 : 0;
    wait->cpu_ms = activity.cpu_ms;
    if (*wait->script && runs_script(sidecar->child.pid, wait->script)) {
        wait->quiet_looks = 0;
        return 0;
    }
    int64_t age = clock_now() - sidecar->started_at, pause = clock_now() - wait->probed_at;
    if (!wait->probe_length)
        sidecar->is_ready = wait->quiet_looks >= QUIET_LOOKS || age >= NEVER_QUIET_MS;
    else if (pause >= LONGEST_PAUSE_MS || (is_quiet && pause >= age / 8))
        return probe(number, wait, &sidecar->is_ready);
    return 0;
}

static void describe(struct sidecar *sidecar, struct call *call)
{
    capture_drain(&sidecar->log.capture, sidecar->log.watch.fd);
    char *text = capture_take(&sidecar->log.capture, &call->reply);
    if (probes.capture.total) {
        struct wire_reply said;
        const char *words = capture_take(&probes.capture, &said);
        call->reply.length += (uint32_t)sprintf(
            text + call->reply.length, "\nIts health check said:\n%.*s", (int)said.length, words);
    }
    call->reply.length = (uint32_t)MIN(call->reply.length, call->request.reply_limit);
    call->output = text;
    if (sidecar_is_up(sidecar))
        call->reply.flags |= WIRE_TIMED_OUT;
    else
        child_describe_exit(&sidecar->child, &call->reply);
}

int readiness_await(struct call *call)
{
    struct sidecar *sidecar = sidecar_find(call->request.arg);
    struct wait wait = {.probed_at = clock_now(),
                        .deadline = clock_now() + call->request.timeout_ms};
    if (!sidecar || call_read_header(call, &wait.request, sizeof wait.request))
        return -1;
    wait.script = call->payload + sizeof wait.request;
    size_t skipped = MIN(sizeof wait.request + strlen(wait.script) + 1, call->request.length);
    wait.probe = call->payload + skipped;
    wait.probe_length = call->request.length - skipped;

    bool until_exit = wait.request.until_exit;
    probes.capture.total = 0;
    while (sidecar_is_up(sidecar) && (until_exit || !sidecar->is_ready) && goes_on(wait.deadline)) {
        /* Output wakes us too, and must not count as a look. */
        for (int64_t next = clock_now() + pause_of(sidecar); clock_now() < next;)
            events_wait(next);
        if (!until_exit && sidecar->child.pid && look(call->request.arg, sidecar, &wait))
            return -1;
    }
    bool has_completed = !sidecar_is_up(sidecar) && !sidecar->child.wait_status;
    bool may_exit = wait.request.may_exit && !wait.probe_length;
    if (until_exit ? has_completed : sidecar->is_ready || (has_completed && may_exit))
        return 0;
    describe(sidecar, call);
    call->reply.flags |= WIRE_EXITED * has_completed;
    return 0;
}
