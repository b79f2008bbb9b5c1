#include "mux.h"

#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>

#include "../common.h"
#include "../mailbox.h"
#include "kernel.h"

#define WAKER UINT32_MAX

enum { NOTICEABLE_ABSENCE_MS = 100, WORTH_SLEEPING = 8, LONGEST_SLEEP_NS = 1000000 };

/* Making one costs as much as it saves in a few steps. */
enum { STEPS_UNTIL_MAILBOX = 4 };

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
        !(mux->open = calloc(size, sizeof *mux->open)) ||
        (mux->poller = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
        (mux->waker = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
        return -errno;
    for (size_t slot = 0; slot < size; slot++)
        mux->slots[slot].link = (struct link){.fd = -1, .state = LINK_BROKEN, .error = ENOTCONN};
    return watch(mux, EPOLL_CTL_ADD, mux->waker, EPOLLIN, WAKER);
}

static void drop_mailbox(struct mux_slot *slot)
{
    if (slot->mailbox)
        munmap(slot->mailbox, sizeof *slot->mailbox);
    slot->mailbox = NULL;
}

void mux_close(struct mux *mux)
{
    for (size_t slot = 0; mux->slots && slot < mux->size; slot++)
        drop_mailbox(&mux->slots[slot]);
    close_and_clear(&mux->poller);
    close_and_clear(&mux->waker);
    free(mux->slots);
    free(mux->finished);
    free(mux->open);
    *mux = (struct mux){.poller = -1, .waker = -1};
}

static void unwatch(struct mux *mux, struct link *link)
{
    if (link->fd >= 0)
        watch(mux, EPOLL_CTL_DEL, link->fd, 0, 0);
    link->fd = -1;
}

int mux_attach(struct mux *mux, uint32_t slot, int fd, bool shares_memory)
{
    mux_detach(mux, slot);
    int result = watch(mux, EPOLL_CTL_ADD, fd, EPOLLIN, slot);
    if (!result)
        mux->slots[slot] =
            (struct mux_slot){.link = {.fd = fd},
                              .steps_until_mailbox = shares_memory ? STEPS_UNTIL_MAILBOX : 0,
                              .is_listed = mux->slots[slot].is_listed};
    return result;
}

void mux_detach(struct mux *mux, uint32_t slot)
{
    unwatch(mux, &mux->slots[slot].link);
    link_break(&mux->slots[slot].link, ENOTCONN);
    mux->slots[slot].in_flight = false;
    drop_mailbox(&mux->slots[slot]);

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

/* Returns the page's file, for the guest. Without one, replies just go on using the socket. */
static int make_mailbox(struct mux_slot *slot)
{
    scoped_fd int fd = memfd_open("mailbox");
    if (fd < 0 || memfd_seal(fd, sizeof *slot->mailbox))
        return -1;
    void *page = mmap(NULL, sizeof *slot->mailbox, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (page == MAP_FAILED)
        return -1;
    slot->mailbox = page;
    return steal_fd(&fd);
}

static void open_mailbox(struct mux *mux, uint32_t index)
{
    struct mux_slot *slot = &mux->slots[index];
    atomic_store(&slot->mailbox->state, MAILBOX_OPEN);
    if (!slot->is_listed)
        mux->open[mux->open_count++] = index;
    slot->is_listed = true;
}

/* Returns whether the slot's reply may yet come to its mailbox. */
static bool check_mailbox(struct mux *mux, uint32_t index, bool closes_it)
{
    struct mux_slot *slot = &mux->slots[index];
    struct mailbox *mailbox = slot->mailbox;
    if (!slot->in_flight || !mailbox || (closes_it && mailbox_settle(mailbox, MAILBOX_CLOSED)))
        return false;
    if (atomic_load(&mailbox->state) != MAILBOX_FULL)
        return !closes_it;
    /* The guest can change the page at any time, so the header is read just once. */
    struct wire_reply reply = *(volatile struct wire_reply *)&mailbox->reply;
    link_accept(&slot->link, reply, mailbox->output, sizeof mailbox->output);
    advance(mux, index);
    return false;
}

static void collect_replies(struct mux *mux)
{
    size_t kept = 0;
    for (size_t i = 0; i < mux->open_count; i++)
        if ((mux->slots[mux->open[i]].is_listed = check_mailbox(mux, mux->open[i], false)))
            mux->open[kept++] = mux->open[i];
    mux->open_count = kept;
}

/* So many that `count` slots cannot finish without waking us. In lockstep that is only the last. */
static void close_mailboxes(struct mux *mux, size_t count)
{
    while (mux->open_count && mux->finished_count < count &&
           mux->finished_count + mux->open_count >= count) {
        uint32_t index = mux->open[--mux->open_count];
        mux->slots[index].is_listed = check_mailbox(mux, index, true);
    }
}

void mux_close_mailboxes(struct mux *mux)
{
    while (mux->open_count) {
        uint32_t index = mux->open[--mux->open_count];
        mux->slots[index].is_listed = check_mailbox(mux, index, true);
    }
    if (mux->finished_count)
        mux_wake(mux);
}

void mux_submit(struct mux *mux, uint32_t index, const char *payload, char *output, int timeout_ms)
{
    struct mux_slot *slot = &mux->slots[index];
    slot->submitted = now_ms();
    slot->deadline = slot->submitted + timeout_ms;
    slot->in_flight = true;
    mux->earliest_deadline = MIN(mux->earliest_deadline, slot->deadline);

    bool is_due = slot->steps_until_mailbox && !--slot->steps_until_mailbox;
    scoped_fd int page = is_due ? make_mailbox(slot) : -1;
    slot->link.request.arg = slot->mailbox ? WIRE_RUN_MAILBOX : 0;
    if (slot->mailbox)
        open_mailbox(mux, index);
    link_begin(&slot->link, payload, output);
    slot->link.descriptors = &page;
    slot->link.descriptor_count = page >= 0;
    advance(mux, index);
    slot->link.descriptors = NULL;
    slot->link.descriptor_count = 0;
}

/* Scans the slots only when a deadline may have passed, which keeps a step's cost flat. */
static void expire(struct mux *mux, int64_t now)
{
    if (now < mux->earliest_deadline)
        return;
    mux->earliest_deadline = NEVER;
    for (uint32_t index = 0; index < mux->size; index++) {
        struct mux_slot *slot = &mux->slots[index];
        int64_t deadline = slot->deadline + slot->link.postponed_ms;
        if (slot->in_flight && deadline <= now) {
            link_break(&slot->link, ETIMEDOUT);
            advance(mux, index);
        } else if (slot->in_flight) {
            mux->earliest_deadline = MIN(mux->earliest_deadline, deadline);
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
    collect_replies(mux);
    for (;;) {
        close_mailboxes(mux, count);
        bool satisfied = mux->urgent || mux->finished_count >= count;
        struct epoll_event events[256];
        int ready = epoll_wait(mux->poller, events, COUNT(events),
                               satisfied ? 0 : ms_until(MIN(deadline, mux->earliest_deadline)));
        if (ready < 0) { /* after a signal, or a stop, whose time past the deadline is an absence */
            int error = errno;
            int64_t now = now_ms();
            mux->last_seen = MIN(now, deadline);
            collect_replies(mux);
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
        bool all_were_whole = mux->finished_count == if_all_whole;
        collect_replies(mux);
        int64_t now = mux->last_seen = now_ms();
        expire(mux, now);
        if (mux->urgent || mux->finished_count >= count || now >= deadline)
            return 0;
        if (all_were_whole && !mux->open_count) /* A long reply needs us to keep reading. */
            let_replies_gather(mux->finished_count, count, now_ns() - start_ns);
    }
}

void mux_wake(struct mux *mux)
{
    eventfd_write(mux->waker, 1);
}
