/* The guest agent's channel to the host, which carries one request at a time. */
#include "base/channel.h"
#include "base/clock.h"
#include "base/connection.h"
#include "base/events.h"
#include "base/vsock.h"

/* The host allows a request many times this long past its time-out. */
enum { WORTH_TELLING_MS = 1000 };

static struct connection host;
static int listener = -1;
static struct call *running;
static int64_t told_ms; /* of the clock's wait */
static bool is_interrupted;

/* A cancellation can arrive in the same read as its request. */
bool channel_is_interrupted(void)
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

static void replace_host(int fd)
{
    events_forget(&host.fd);
    host = (struct connection){.fd = fd, .await = host.await};
}

/* A snapshot kills the connection without always telling us, so the newest one wins. */
static void accept_host(void)
{
    scoped_fd int fd = vsock_accept_host(listener);
    if (fd >= 0 && !events_watch(fd, EVENT_REQUEST))
        replace_host(steal_fd(&fd));
}

int channel_open(int fd, int vsock_listener, void (*await)(int fd, short event))
{
    host = (struct connection){.fd = fd, .await = await};
    listener = vsock_listener;
    events_subscribe(EVENT_REQUEST | EVENT_CONNECTION, on_host_event);
    clock_subscribe(on_wait);
    return watch_host() ? -1 : 0;
}

bool channel_receive(struct call *call)
{
    while (host.fd >= 0 || listener >= 0) {
        unsigned events = connection_has_buffered(&host) ? EVENT_REQUEST : events_wait(NEVER);
        if (events & EVENT_CONNECTION) {
            accept_host();
        } else if (events & EVENT_REQUEST && connection_receive(&host, call)) {
            replace_host(-1);
        } else if (events & EVENT_REQUEST && call->request.op != WIRE_CANCEL) {
            /* A cancellation has done its work by interrupting the action's wait. */
            connection_take_mailbox(&host);
            running = call;
            told_ms = clock_waited();
            return true;
        }
    }
    return false;
}

void channel_reply(struct call *call, int result)
{
    tell_wait(1);
    running = NULL;
    if ((is_interrupted && watch_host()) || connection_reply(&host, call, result))
        replace_host(-1);
}

bool channel_is_busy(void)
{
    return running;
}
