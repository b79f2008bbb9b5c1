#include "mux.h"

#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "../common.h"

#define WAKER UINT32_MAX

enum { NOTICEABLE_ABSENCE_MS = 100, WORTH_SLEEPING = 8, LONGEST_SLEEP_NS = 1000000 };

static int watch(struct mux *mux, int operation, int fd, uint32_t events, uint32_t tag)
{
    struct epoll_event interest = {.events = events, .data.u32 = tag};
    return epoll_ctl(mux->poller, operation, fd, &interest) ? -errno : 0;
}

int mux_open(struct mux *mux, size_t size)
{
    *mux = (struct mux){.poller = -1, .waker = -1, .size = size, .earliest_deadline = NEVER};
    mux->last_seen = now_ms();
    if (!(mux->slots = calloc(size, sizeof *mux->slots)) ||
        !(mux->finished = calloc(size, sizeof *mux->finished)) ||
        (mux->poller = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
        (mux->waker = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
        return -errno;
    for (size_t slot = 0; slot < size; slot++)
        mux->slots[slot].link = (struct link){.fd = -1, .state = LINK_BROKEN, .error = ENOTCONN};
    return watch(mux, EPOLL_CTL_ADD, mux->waker, EPOLLIN, WAKER);
}

void mux_close(struct mux *mux)
{
    close_and_clear(&mux->poller);
    close_and_clear(&mux->waker);
    free(mux->slots);
    free(mux->finished);
    *mux = (struct mux){.poller = -1, .waker = -1};
}

static void unwatch(struct mux *mux, struct link *link)
{
    if (link->fd >= 0)
        watch(mux, EPOLL_CTL_DEL, link->fd, 0, 0);
    link->fd = -1;
}

int mux_attach(struct mux *mux, uint32_t slot, int fd)
{
    mux_detach(mux, slot);
    int result = watch(mux, EPOLL_CTL_ADD, fd, EPOLLIN, slot);
    if (!result)
        mux->slots[slot] = (struct mux_slot){.link = {.fd = fd}};
    return result;
}

void mux_detach(struct mux *mux, uint32_t slot)
{
    unwatch(mux, &mux->slots[slot].link);
    link_break(&mux->slots[slot].link, ENOTCONN);
    mux->slots[slot].in_flight = false;

    size_t kept = 0;
    for (size_t i = 0; i < mux->finished_count; i++)
        if (mux->finished[i] != slot)
            mux->finished[kept++] = mux->finished[i];
    mux->finished_count = kept;
}

static void advance(struct mux *mux, uint32_t index)
{
    struct mux_slot *slot = &mux->slots[index];
    struct link *link = &slot->link;
    if (!slot->in_flight) /* A machine that speaks unasked has died, or lies. */
        link_break(link, ECONNRESET);
    int result = link_advance(link);

    bool wants_to_send = link->state == LINK_SENDING;
    if (link->state == LINK_BROKEN)
        unwatch(mux, link);
    else if (wants_to_send != slot->wants_to_send)
        watch(mux, EPOLL_CTL_MOD, link->fd, wants_to_send ? EPOLLOUT : EPOLLIN, index);
    slot->wants_to_send = wants_to_send;

    if (slot->in_flight && result != -EAGAIN) {
        slot->in_flight = false;
        mux->finished[mux->finished_count++] = index;
        mux->urgent |= result || link->reply.flags;
    }
}

void mux_submit(struct mux *mux, uint32_t slot, const char *payload, char *output, int timeout_ms)
{
    int64_t now = now_ms(), deadline = now + timeout_ms;
    mux->slots[slot].submitted = now;
    mux->slots[slot].in_flight = true;
    mux->slots[slot].deadline = deadline;
    mux->earliest_deadline = MIN(mux->earliest_deadline, deadline);
    link_begin(&mux->slots[slot].link, payload, output);
    advance(mux, slot);
}

/* Scans the slots only when a deadline may have passed, which keeps a step's cost flat. */
static void expire(struct mux *mux, int64_t now)
{
    if (now < mux->earliest_deadline)
        return;
    mux->earliest_deadline = NEVER;
    for (uint32_t index = 0; index < mux->size; index++) {
        struct mux_slot *slot = &mux->slots[index];
        if (slot->in_flight && slot->deadline <= now) {
            link_break(&slot->link, ETIMEDOUT);
            advance(mux, index);
        } else if (slot->in_flight) {
            mux->earliest_deadline = MIN(mux->earliest_deadline, slot->deadline);
        }
    }
}

/* A long action or reply cannot move while the trainer is away, which is not the guest's fault. */
static void excuse_absence(struct mux *mux, int64_t now)
{
    if (now - mux->last_seen < NOTICEABLE_ABSENCE_MS)
        return;
    for (size_t index = 0; index < mux->size; index++) {
        struct mux_slot *slot = &mux->slots[index];
        if (slot->in_flight)
            slot->deadline += now - MAX(mux->last_seen, slot->submitted);
    }
}

/* Waking for each reply costs both ends more than the reply does. So while many are lacking, this
 * sleeps for half the time that they should take, at the pace of those so far. */
static void let_replies_gather(size_t finished, size_t count, int64_t waited_ns)
{
    if (finished < WORTH_SLEEPING || count - finished < WORTH_SLEEPING)
        return;
    int64_t sleep_ns = waited_ns / (int64_t)finished * (int64_t)(count - finished) / 2;
    if (sleep_ns > LONGEST_SLEEP_NS / 20) /* A timer is no finer. */
        nanosleep(&(struct timespec){.tv_nsec = MIN(sleep_ns, LONGEST_SLEEP_NS)}, NULL);
}

int mux_wait(struct mux *mux, size_t count, int64_t deadline)
{
    int64_t start_ns = now_ns();
    excuse_absence(mux, start_ns / 1000000);
    for (;;) {
        bool satisfied = mux->urgent || mux->finished_count >= count;
        struct epoll_event events[256];
        int ready = epoll_wait(mux->poller, events, COUNT(events),
                               satisfied ? 0 : ms_until(MIN(deadline, mux->earliest_deadline)));
        if (ready < 0) { /* after a signal, or a stop, whose time past the deadline is an absence */
            int error = errno;
            int64_t now = now_ms();
            mux->last_seen = MIN(now, deadline);
            if (now <= deadline)
                expire(mux, now);
            return -error;
        }

        size_t if_all_whole = mux->finished_count + (size_t)ready;
        for (int i = 0; i < ready; i++) {
            eventfd_t wakes;
            if (events[i].data.u32 == WAKER)
                mux->urgent |= !eventfd_read(mux->waker, &wakes);
            else
                advance(mux, events[i].data.u32);
        }
        int64_t now = mux->last_seen = now_ms();
        expire(mux, now);
        if (mux->urgent || mux->finished_count >= count || now >= deadline)
            return 0;
        if (mux->finished_count == if_all_whole) /* A long reply needs us to keep reading. */
            let_replies_gather(mux->finished_count, count, now_ns() - start_ns);
    }
}

void mux_wake(struct mux *mux)
{
    eventfd_write(mux->waker, 1);
}
