/* Stops a machine for a snapshot, and lets it go on. A clone is made its own machine before any of
 * the user's code runs in it. */
#include <linux/random.h>
#include <stdio.h>
#include <sys/ioctl.h>

#include "base/machine.h"
#include "base/processes.h"
#include "boot/snapshot.h"
#include "container/children.h"
#include "container/container.h"
#include "rootfs/network.h"
#include "shell/action.h"
#include "shell/shell.h"
#include "streams/handles.h"
#include "streams/stream_server.h"

static struct process_list stopped_before_freeze;
static bool is_frozen;

/* sudo resets the mark, so ancestry counts too. */
static bool is_service(struct process process, const struct process_list *services)
{
    return process_has_mark(process.pid, SERVICE_MARK) || child_is_service(process.pid) ||
           process_list_has(services, process.parent);
}

int snapshot_count_processes(struct call *call)
{
    scoped_processes struct process_list all = processes_list();
    call->reply.arg = handles_count();
    for (size_t i = 0; i < all.count; i++)
        call->reply.arg += !container_is_init_or_shell(all.items[i].pid);
    return 0;
}

int snapshot_freeze(struct call *call)
{
    static char names[WIRE_MIN_OUTPUT];
    size_t length = 0;
    children_await_killed();
    scoped_processes struct process_list all = processes_list(), services = {0};
    for (size_t i = 0; i < all.count; i++) {
        struct process process = all.items[i];
        if (process.state == 'T' && !is_frozen)
            process_list_add(&stopped_before_freeze, process);
        if (container_is_init_or_shell(process.pid))
            continue;
        call->reply.arg++;
        if (is_service(process, &services))
            process_list_add(&services, process);
        else if (length + sizeof process.name + 1 <= sizeof names)
            length += (size_t)sprintf(names + length, "%s\n", process.name);
    }

    kill(-1, SIGSTOP);
    streams_hang_up();
    handles_pause_timeouts();
    is_frozen = true;
    call->reply.arg += handles_count();
    call->output = names;
    call->reply.length = (uint32_t)length;
    return 0;
}

int snapshot_thaw(struct call *call)
{
    (void)call;
    scoped_processes struct process_list all = processes_list();
    for (size_t i = 0; i < all.count; i++)
        if (!process_list_has(&stopped_before_freeze, all.items[i].pid))
            kill(all.items[i].pid, SIGCONT);
    stopped_before_freeze.count = 0;
    is_frozen = false;
    handles_resume_timeouts();
    return 0;
}

static int reseed_kernel(const struct wire_hello *hello)
{
    struct {
        int bits, size;
        uint8_t bytes[sizeof hello->entropy];
    } pool = {8 * sizeof pool.bytes, sizeof pool.bytes, {0}};
    memcpy(pool.bytes, hello->entropy, sizeof pool.bytes);

    /* Adding alone would take effect only at the kernel's next reseed. */
    scoped_fd int device = open("/dev/urandom", O_RDONLY | O_CLOEXEC);
    if (device < 0 || ioctl(device, RNDADDENTROPY, &pool) || ioctl(device, RNDRESEEDCRNG))
        return fail("reseed the kernel");
    return 0;
}

static int set_clock(int64_t realtime_ns)
{
    struct timespec now = {realtime_ns / 1000000000, realtime_ns % 1000000000};
    return clock_settime(CLOCK_REALTIME, &now) ? fail("set the clock") : 0;
}

int snapshot_renew_identity(struct call *call)
{
    struct wire_hello hello = {0};
    memcpy(&hello, call->payload, MIN(sizeof hello, call->request.length));
    call->reply.status = WIRE_VERSION;
    if (machine.owns_kernel && (set_clock(hello.realtime_ns) || reseed_kernel(&hello)))
        return -1;
    streams_hang_up();   /* A snapshot cuts them without always telling us. */
    if (!hello.identity) /* The same machine, back from a pause. */
        return 0;

    handles_abandon();
    if (host_name_set(hello.identity))
        return -1;
    char assignments[256];
    snprintf(assignments, sizeof assignments,
             "RANDOM=%u; case ${HOSTNAME-} in " HOST_PREFIX "* | '') HOSTNAME=%s; esac",
             hello.shell_seed, host_name());
    /* A shell that does not take them must not live on as a twin of its parent's. */
    if (shell_pid() && action_run_quietly(assignments))
        shell_kill();
    return 0;
}
