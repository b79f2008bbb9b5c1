/* The main loop: answers the host's requests, one at a time. */

#include "agent.h"
#include "base/vsock.h"

static int (*const handlers[])(struct call *) = {
    [WIRE_HELLO] = identity_renew,
    [WIRE_START] = action_restart,
    [WIRE_RUN] = action_run,
    [WIRE_SCRIPT] = script_run,
    [WIRE_VERIFY] = script_verify,
    [WIRE_WRITE] = file_write,
    [WIRE_READ] = file_read,
    [WIRE_PACK] = archive_pack,
    [WIRE_UNPACK] = archive_unpack,
    [WIRE_FRAME] = frame_read,
    [WIRE_THAW] = processes_thaw,
    [WIRE_FREEZE] = processes_freeze,
    [WIRE_QUERY] = action_query,
    [WIRE_PROFILE] = profile_set,
    [WIRE_SERVICE] = script_run,
    [WIRE_STAGE] = verifier_stage,
    [WIRE_ANSWER] = submission_read,
    [WIRE_LISTEN] = relay_hand_over,
    [WIRE_CLOCK] = clock_take,
    [WIRE_DRIVER] = driver_start,
    [WIRE_DRIVE] = driver_drive,
    [WIRE_READ_DIRECT] = file_read,
    [WIRE_SOCKETS] = relay_offer_sockets,
    [WIRE_SPLIT] = archive_split,
    [WIRE_SEAL] = layer_seal,
    [WIRE_RECORD] = pristine_record,
    [WIRE_REVIEW] = pristine_review,
    [WIRE_REWARD] = verifier_read_reward,
    [WIRE_DISK] = disk_limit_report,
};

/* The host allows a request many times this long past its time-out. */
enum { WORTH_TELLING_MS = 1000 };

static struct connection host;
static int listener = -1;
static struct call *running;
static int64_t told_ms; /* of the clock's wait */
static bool is_interrupted;

/* A cancellation can arrive in the same read as its request. */
bool server_is_interrupted(void)
{
    return is_interrupted || connection_has_buffered(&host);
}

/* What the host sent stays unread until the request is over, and must not wake every wait. */
static void on_host_event(void)
{
    if (!running)
        return;
    is_interrupted = true;
    events_ignore(host.fd);
    events_ignore(listener);
}

static void on_memory_check(void)
{
    memory_limit_check(running);
}

static void on_disk_check(void)
{
    disk_limit_check(running);
}

static void tell_wait(int64_t least_ms)
{
    int64_t ms = clock_waited() - told_ms;
    if (running && ms >= least_ms && connection_postpone(&host, running, ms))
        told_ms += ms;
}

static void on_wait(void)
{
    tell_wait(WORTH_TELLING_MS);
}

static int watch_host(void)
{
    is_interrupted = false;
    return (host.fd >= 0 && events_watch(host.fd, EVENT_REQUEST)) ||
           (listener >= 0 && events_watch(listener, EVENT_CONNECTION));
}

static int answer_request(void)
{
    struct call call;
    if (connection_receive(&host, &call))
        return -1;
    uint32_t op = call.request.op;
    if (op == WIRE_CANCEL) /* It has done its work by interrupting the action's wait. */
        return 0;
    if (op >= COUNT(handlers) || !handlers[op]) {
        errno = ENOSYS;
        return connection_reply(&host, &call, fail("request %u", op));
    }
    connection_take_mailbox(&host);
    memory_limit_on_request();
    disk_limit_on_request();
    running = &call;
    told_ms = clock_waited();
    int result = handlers[op](&call);
    tell_wait(1);
    running = NULL;
    if (is_interrupted && watch_host())
        return -1;
    return connection_reply(&host, &call, result);
}

/* A trainer that has sent a step may use the streams before it turns to that step again. */
static void take_host(int fd)
{
    host = (struct connection){.fd = fd, .await = streams_serve_until};
}

/* A snapshot kills the connection without always telling us, so the newest one wins. */
static void accept_host(void)
{
    scoped_fd int fd = vsock_accept_host(listener);
    if (fd < 0 || events_watch(fd, EVENT_REQUEST))
        return;
    events_forget(&host.fd);
    take_host(steal_fd(&fd));
}

/* Serves on `channel` until it closes, or on whatever `vsock_listener` accepts, for ever. */
int serve(int channel, int vsock_listener, int stream_listener)
{
    take_host(channel);
    listener = vsock_listener;
    events_subscribe(EVENT_REQUEST | EVENT_CONNECTION, on_host_event);
    events_subscribe(EVENT_MEMORY_CHECK, on_memory_check);
    events_subscribe(EVENT_DISK_CHECK, on_disk_check);
    clock_subscribe(on_wait);
    discard_open();
    relay_open();
    script_open();
    if (events_open() || action_open() || submission_open() || memory_limit_open() ||
        disk_limit_open() || streams_open(stream_listener) || watch_host())
        return -1;

    while (host.fd >= 0 || listener >= 0) {
        unsigned events = connection_has_buffered(&host) ? EVENT_REQUEST : events_wait(NEVER);
        if (events & EVENT_CONNECTION) {
            accept_host();
        } else if (events & EVENT_REQUEST && answer_request()) {
            events_forget(&host.fd);
            take_host(-1);
        }
    }
    return 0;
}
