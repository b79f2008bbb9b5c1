/* The agent's one place to sleep. Whatever it waits for, output is drained and children reaped. */
#include <assert.h>
#include <sys/epoll.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "base/events.h"

enum { MAX_SUBSCRIBERS = 16 };

#define IS_WATCH (1ULL << 63)

static int poller = -1;

static struct subscriber {
    unsigned events;
    void (*on_event)(void);
} subscribers[MAX_SUBSCRIBERS];
static size_t subscriber_count;

int events_open(void)
{
    signal(SIGPIPE, SIG_IGN);
    poller = epoll_create1(EPOLL_CLOEXEC);
    return poller < 0 ? fail("watch a descriptor") : 0;
}

void events_subscribe(unsigned events, void (*on_event)(void))
{
    assert(subscriber_count < MAX_SUBSCRIBERS);
    subscribers[subscriber_count++] = (struct subscriber){events, on_event};
}

int events_watch(int fd, enum event event)
{
    struct epoll_event interest = {.events = EPOLLIN, .data.u64 = event};
    return epoll_ctl(poller, EPOLL_CTL_ADD, fd, &interest) ? fail("watch a descriptor") : 0;
}

int events_add(struct watch *watch, int fd, void (*on_ready)(struct watch *))
{
    scoped_fd int spare = move_to_spare_fd(fd);
    struct epoll_event interest = {.events = EPOLLIN, .data.u64 = (uintptr_t)watch | IS_WATCH};
    if (spare < 0 || epoll_ctl(poller, EPOLL_CTL_ADD, spare, &interest))
        return fail("watch a descriptor");
    events_remove(watch);
    *watch = (struct watch){steal_fd(&spare), on_ready};
    return 0;
}

void events_remove(struct watch *watch)
{
    if (watch->on_ready)
        events_forget(&watch->fd);
    watch->on_ready = NULL;
}

int events_open_output(int ends[2], enum event event)
{
    if (pipe2(ends, O_CLOEXEC) || fcntl(ends[0], F_SETFL, O_NONBLOCK))
        return fail("pipe");
    fchmod(ends[1], 0622); /* so that any user can open /dev/stdout */
    return events_watch(ends[0], event);
}

void events_ignore(int fd)
{
    if (fd >= 0)
        epoll_ctl(poller, EPOLL_CTL_DEL, fd, NULL);
}

void events_forget(int *fd)
{
    events_ignore(*fd);
    close_and_clear(fd);
}

/* Sleeps once, at most until the machine's clock shows the deadline, and returns the events that it
 * saw. */
unsigned events_wait(int64_t deadline)
{
    struct epoll_event ready[16];
    int count = epoll_wait(poller, ready, COUNT(ready), clock_sleep_ms(deadline));
    unsigned events = 0;
    for (int i = 0; i < count; i++) {
        struct watch *watch = (struct watch *)(uintptr_t)(ready[i].data.u64 & ~IS_WATCH);
        if (!(ready[i].data.u64 & IS_WATCH))
            events |= (unsigned)ready[i].data.u64;
        else if (watch->on_ready)
            watch->on_ready(watch);
    }

    for (size_t i = 0; i < subscriber_count; i++)
        if (events & subscribers[i].events)
            subscribers[i].on_event();
    clock_update(count > 0);
    return events;
}
