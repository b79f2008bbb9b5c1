/* Runs sidecars: containers with a root, a network and a PID namespace of their own. As in Docker,
 * the command is that namespace's first process, and all others end with it. */
#include <sys/stat.h>
#include <sys/timerfd.h>

#include "base/channel.h"
#include "base/clock.h"
#include "network/networks.h"
#include "shell/shell.h"
#include "sidecars/roots.h"
#include "sidecars/sidecar.h"

enum { LOG_BYTES = 2048 };
/* Docker's */
enum { FIRST_DELAY_MS = 100, LONGEST_DELAY_MS = 60000, STEADY_AFTER_MS = 10000 };

static struct sidecar sidecars[1 + WIRE_MAX_SIDECARS], *entered;

static void on_output(struct watch *watch)
{
    capture_drain(&((struct log *)watch)->capture, watch->fd);
}

int log_open(struct log *log)
{
    int ends[2];
    if (log->watch.on_ready)
        return 0;
    if (pipe2(ends, O_CLOEXEC) || fcntl(ends[0], F_SETFL, O_NONBLOCK) ||
        (log->writer = move_to_spare_fd(ends[1])) < 0)
        return fail("pipe");
    fchmod(log->writer, 0666); /* so that any user can open /dev/stdout */
    return capture_resize(&log->capture, LOG_BYTES) || events_add(&log->watch, ends[0], on_output)
               ? -1
               : 0;
}

struct sidecar *sidecar_find(uint64_t number)
{
    if (!roots_has(number))
        fail_with(EBADMSG, "find the sidecar");
    return roots_has(number) ? &sidecars[number] : NULL;
}

static int restrict_powers(char **environment)
{
    (void)environment;
    return container_apply_restrictions(entered->settings.restrictions);
}

static int build_container(char **environment)
{
    if (networks_enter(entered->settings.network) ||
        roots_enter((unsigned)(entered - sidecars), &entered->settings,
                    entered->request + sizeof entered->settings))
        return -1;
    return restrict_powers(environment);
}

int sidecar_spawn(uint64_t number, struct child *child, struct program *program)
{
    if (!(entered = sidecar_find(number)))
        return -1;
    bool is_first = child == &entered->child;
    if (!is_first && !entered->child.pid)
        return fail_with(ESRCH, "the service is not running");
    static char *environment[] = {"HOME=/root", NULL}; /* Another user gets their own. */
    program->environment = environment;
    program->directory = "/";
    program->place = WITH_SIDECAR;
    program->is_forked = true;
    program->prepare = is_first ? build_container : restrict_powers;
    container_choose_sidecar(is_first ? -1 : entered->pidfd);
    container_note_script();
    return child_spawn(child, program);
}

int sidecar_spawn_logged(uint64_t number, struct child *child, char *command, size_t length,
                         struct log *log)
{
    scoped_fd int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (length < sizeof(struct wire_spawn))
        return fail_with(EBADMSG, "read a sidecar's command");
    if (log_open(log))
        return -1;
    struct call call = {.request.length = (uint32_t)length, .payload = command};
    struct program program = {
        .call = &call,
        .descriptors = {{nothing, STDIN_FILENO},
                        {log->writer, STDOUT_FILENO},
                        {log->writer, STDERR_FILENO}},
        .mark = MARK_SERVICE,
    };
    return sidecar_spawn(number, child, &program);
}

static int launch(struct sidecar *sidecar)
{
    size_t skipped = sizeof sidecar->settings + sidecar->settings.settings_length;
    sidecar->started_at = clock_now();
    sidecar->is_ready = false;
    if (sidecar_spawn_logged((uint64_t)(sidecar - sidecars), &sidecar->child,
                             sidecar->request + skipped, sidecar->request_length - skipped,
                             &sidecar->log))
        return -1;
    sidecar->pidfd = move_to_spare_fd(open_pidfd(sidecar->child.pid));
    if (sidecar->pidfd >= 0)
        return 0;
    kill(sidecar->child.pid, SIGKILL);
    child_forget(&sidecar->child);
    return fail("watch a sidecar");
}

static void on_restart(struct watch *timer)
{
    events_remove(timer);
    launch((struct sidecar *)((char *)timer - offsetof(struct sidecar, restart)));
}

static void on_sidecar_exit(struct child *child)
{
    struct sidecar *sidecar = (struct sidecar *)child;
    uint32_t policy = sidecar->settings.restart;
    close_and_clear(&sidecar->pidfd);
    if (policy != WIRE_RESTART_ALWAYS && !(policy == WIRE_RESTART_ON_FAILURE && child->wait_status))
        return;
    if (sidecar->settings.max_restarts && !--sidecar->settings.max_restarts)
        sidecar->settings.restart = WIRE_RESTART_NEVER;
    bool was_steady = clock_now() - sidecar->started_at >= STEADY_AFTER_MS;
    int64_t ms = was_steady ? 0 : MIN(2 * sidecar->delay_ms, LONGEST_DELAY_MS);
    sidecar->delay_ms = ms = MAX(ms, FIRST_DELAY_MS);
    int timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC);
    timerfd_settime(timer, 0, &(struct itimerspec){.it_value = {ms / 1000, ms % 1000 * 1000000}},
                    NULL);
    events_add(&sidecar->restart, timer, on_restart);
}

bool sidecar_is_up(const struct sidecar *sidecar)
{
    return sidecar->child.pid || sidecar->restart.on_ready;
}

int sidecar_start(struct call *call)
{
    struct sidecar *sidecar = sidecar_find(call->request.arg);
    size_t length = call->request.length;
    if (!sidecar || sidecar_is_up(sidecar))
        return sidecar ? 0 : -1;
    if (call_read_header(call, &sidecar->settings, sizeof sidecar->settings))
        return -1;
    free(sidecar->request);
    sidecar->request = sidecar->settings.settings_length <= length - sizeof sidecar->settings
                           ? malloc(length + 1)
                           : NULL;
    if (!sidecar->request)
        return fail("keep a sidecar's settings");
    memcpy(sidecar->request, call->payload, (sidecar->request_length = length) + 1);
    sidecar->child.on_exit = on_sidecar_exit;
    return launch(sidecar);
}

static void await_exit(const struct sidecar *sidecar, int64_t deadline)
{
    while (sidecar->child.pid && clock_now() < deadline && !channel_is_interrupted())
        events_wait(deadline);
}

/* A namespace's first process ignores a signal that it has no handler for. */
static bool takes_signal(pid_t pid, uint32_t number)
{
    uint64_t taken = processes_field(pid, "status", "\nSigCgt:", 16) |
                     processes_field(pid, "status", "\nSigBlk:", 16);
    return taken >> ((number - 1) % 64) & 1;
}

int sidecar_stop(struct call *call)
{
    if (!call->request.arg) {
        shell_kill();
        container_end_all();
        children_await_killed();
        return 0;
    }
    struct sidecar *sidecar = sidecar_find(call->request.arg);
    if (!sidecar)
        return -1;
    sidecar->settings.restart = WIRE_RESTART_NEVER;
    events_remove(&sidecar->restart);
    pid_t pid = sidecar->child.pid;
    /* With `init`, its command gets the signal, and need not have a handler. */
    if (pid && (sidecar->settings.has_init || takes_signal(pid, sidecar->settings.stop_signal)) &&
        !kill(pid, (int)sidecar->settings.stop_signal))
        await_exit(sidecar, clock_now() + call->request.timeout_ms);
    if (sidecar->child.pid && !kill(pid, SIGKILL))
        await_exit(sidecar, clock_now() + REPLY_SLACK_MS / 2);
    return 0;
}

int sidecar_list_running(struct call *call)
{
    for (size_t number = 1; number < COUNT(sidecars); number++)
        call->reply.arg |= (uint64_t)sidecar_is_up(&sidecars[number]) << number;
    return 0;
}
