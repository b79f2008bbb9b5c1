/* Serves the stream connections, side by side, whatever else the agent is waiting for.
 *
 *   RECEIVING -> PENDING -> SENDING -> RECEIVING
 *
 * Nothing here blocks. A pending call is made again whenever its handle has news. */
#include <poll.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>

#include "base/connection.h"
#include "base/events.h"
#include "base/machine.h"
#include "base/vsock.h"
#include "streams/stream_server.h"

/* An event's data is one of these, a peer's index, or else a handle, whose highest bit is set. */
enum { LISTENER = WIRE_MAX_STREAM_CONNECTIONS, TIMER };

static struct peer {
    enum { ABSENT, RECEIVING, PENDING, SENDING } state;
    int fd;
    struct wire_request request;
    char *bytes; /* the request's payload, or what remains of the reply */
    size_t length, done;
    int64_t deadline;
} peers[WIRE_MAX_STREAM_CONNECTIONS];
static size_t peer_count; /* None beyond that many is in use. */

static int (*answer)(struct call *call);
static int listener = -1, poller = -1, timer = -1;
static int64_t timer_deadline = NEVER;

static int watch(int fd, uint32_t events, uint64_t data)
{
    return epoll_ctl(poller, EPOLL_CTL_ADD, fd, &(struct epoll_event){events, {.u64 = data}});
}

/* It is reported once, so a stream that no one asks for never wakes us. */
int streams_await(int fd, short event, uint64_t handle)
{
    struct epoll_event interest = {(uint32_t)event | EPOLLONESHOT, {.u64 = handle}};
    if (epoll_ctl(poller, EPOLL_CTL_MOD, fd, &interest) && watch(fd, interest.events, handle))
        return fail("watch a stream");
    return CALL_PENDING;
}

void streams_ignore(int fd)
{
    if (fd >= 0)
        epoll_ctl(poller, EPOLL_CTL_DEL, fd, NULL);
}

static void set_timer_by(int64_t deadline)
{
    if (deadline >= timer_deadline)
        return;
    timer_deadline = deadline;
    struct itimerspec time = {.it_value = {deadline / 1000, deadline % 1000 * 1000000}};
    timerfd_settime(timer, TFD_TIMER_ABSTIME, &time, NULL);
}

static void begin(struct peer *peer, int state, char *bytes, size_t length)
{
    free(peer->bytes);
    *peer = (struct peer){state, peer->fd, peer->request, bytes, length, 0, 0};
}

static void hang_up(struct peer *peer)
{
    streams_ignore(peer->fd);
    close(peer->fd);
    begin(peer, ABSENT, NULL, 0);
}

void streams_hang_up(void)
{
    for (; peer_count; peer_count--)
        if (peers[peer_count - 1].state != ABSENT)
            hang_up(&peers[peer_count - 1]);
}

/* Room to send is waited for only when it has run out, or each read of the host's would wake us. */
static void set_events(struct peer *peer, uint32_t events)
{
    struct epoll_event interest = {events, {.u64 = (uint64_t)(peer - peers)}};
    epoll_ctl(poller, EPOLL_CTL_MOD, peer->fd, &interest);
}

static void send_rest(struct peer *peer)
{
    ssize_t sent =
        send(peer->fd, peer->bytes + peer->done, peer->length - peer->done, MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN) {
        hang_up(peer);
    } else if (sent > 0 && (peer->done += (size_t)sent) == peer->length) {
        begin(peer, RECEIVING, NULL, 0);
        set_events(peer, EPOLLIN);
    }
}

static void send_reply(struct peer *peer, struct call *call)
{
    struct iovec parts[] = {{&call->reply, sizeof call->reply},
                            {(void *)call->output, call->reply.length}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = COUNT(parts)};
    size_t length = sizeof call->reply + call->reply.length;
    ssize_t sent = sendmsg(peer->fd, &message, MSG_NOSIGNAL);
    if (sent == (ssize_t)length) {
        begin(peer, RECEIVING, NULL, 0);
        return;
    }
    /* The handle may be gone before the rest is sent. */
    char *copy = sent >= 0 || errno == EAGAIN ? malloc(length) : NULL;
    if (!copy) {
        hang_up(peer);
        return;
    }
    memcpy(copy, &call->reply, sizeof call->reply);
    if (call->reply.length)
        memcpy(copy + sizeof call->reply, call->output, call->reply.length);
    begin(peer, SENDING, copy, length);
    peer->done = (size_t)MAX(sent, 0);
    set_events(peer, EPOLLOUT);
}

static void make_call(struct peer *peer)
{
    struct call call = {.request = peer->request, .payload = peer->bytes, .descriptor = -1};
    peer->state = SENDING; /* so that news of its own making does not call it again */
    int result = answer(&call);
    if (result == CALL_PENDING && now_ms() < peer->deadline) {
        peer->state = PENDING;
        set_timer_by(peer->deadline);
        return;
    }
    if (result == CALL_PENDING && call.request.op != WIRE_EXCHANGE)
        result = fail_with(ETIMEDOUT, "it did not start");
    connection_complete_reply(&call, result);
    send_reply(peer, &call);
}

void streams_notify(uint64_t handle)
{
    for (size_t i = 0; i < peer_count; i++)
        if (peers[i].state == PENDING && peers[i].request.arg == handle)
            make_call(&peers[i]);
}

/* Returns whether all `length` bytes are there. */
static bool receive_into(struct peer *peer, void *bytes, size_t length)
{
    ssize_t got = peer->done == length
                      ? 0
                      : recv(peer->fd, (char *)bytes + peer->done, length - peer->done, 0);
    peer->done += (size_t)MAX(got, 0);
    if (peer->done == length)
        return true;
    if (!got || (got < 0 && errno != EAGAIN))
        hang_up(peer);
    return false;
}

static void receive(struct peer *peer)
{
    if (!peer->bytes) {
        if (!receive_into(peer, &peer->request, sizeof peer->request))
            return;
        size_t length = peer->request.length;
        begin(peer, RECEIVING, length <= WIRE_MAX_PAYLOAD ? malloc(length + 1) : NULL, length);
    }
    if (!peer->bytes) {
        hang_up(peer);
    } else if (receive_into(peer, peer->bytes, peer->length)) {
        peer->bytes[peer->length] = '\0';
        peer->deadline = now_ms() + peer->request.timeout_ms;
        /* The host may have given this call up, and already released its handle. */
        bool creates = peer->request.op == WIRE_SPAWN || peer->request.op == WIRE_CONNECT;
        if (creates && !recv(peer->fd, &(char){0}, 1, MSG_PEEK))
            hang_up(peer);
        else
            make_call(peer);
    }
}

static void on_peer(struct peer *peer)
{
    if (peer->state == RECEIVING)
        receive(peer);
    else if (peer->state == SENDING)
        send_rest(peer);
    else if (peer->state == PENDING && (recv(peer->fd, &(char){0}, 1, 0) >= 0 || errno != EAGAIN))
        hang_up(peer); /* The host no longer waits. */
}

/* A namespace machine's host sends one end of a socket pair. */
static int accept_connection(void)
{
    if (machine.owns_kernel)
        return vsock_accept_host(listener);
    ssize_t got;
    int fd = receive_descriptor(listener, &(char){0}, 1, &got);
    if (!got || (got < 0 && errno != EAGAIN))
        streams_ignore(listener);
    return fd;
}

static void on_connection(void)
{
    scoped_fd int fd = move_to_spare_fd(accept_connection());
    size_t index = 0;
    while (index < peer_count && peers[index].state != ABSENT)
        index++;
    if (fd < 0 || index == COUNT(peers) || fcntl(fd, F_SETFL, O_NONBLOCK) ||
        watch(fd, EPOLLIN, index))
        return;
    setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){WIRE_STREAM_CHUNK}, sizeof(int));
    peers[index] = (struct peer){.state = RECEIVING, .fd = steal_fd(&fd)};
    peer_count = MAX(peer_count, index + 1);
}

static void on_timer(void)
{
    timer_deadline = NEVER;
    timerfd_settime(timer, 0, &(struct itimerspec){0}, NULL);
    for (size_t i = 0; i < peer_count; i++) {
        if (peers[i].state == PENDING && peers[i].deadline <= now_ms())
            make_call(&peers[i]);
        else if (peers[i].state == PENDING)
            set_timer_by(peers[i].deadline);
    }
}

/* Most episodes have no stream, so this waits for the first. */
static int open_poller(void)
{
    events_ignore(listener);
    poller = epoll_create1(EPOLL_CLOEXEC);
    timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    return watch(listener, EPOLLIN, LISTENER) || watch(timer, EPOLLIN, TIMER) ||
           events_watch(poller, EVENT_STREAM);
}

static void serve_ready(void)
{
    struct epoll_event ready[16];
    int count = poller < 0 && open_poller() ? 0 : epoll_wait(poller, ready, COUNT(ready), 0);
    for (int i = 0; i < count; i++) {
        uint64_t data = ready[i].data.u64;
        if (data == LISTENER)
            on_connection();
        else if (data == TIMER)
            on_timer();
        else if (data < COUNT(peers))
            on_peer(&peers[data]);
        else
            streams_notify(data);
    }
}

int streams_open(int its_listener, int (*its_answer)(struct call *call))
{
    answer = its_answer;
    events_subscribe(EVENT_STREAM, serve_ready);
    return events_watch(listener = its_listener, EVENT_STREAM);
}

bool streams_serve_once(int fd, short event, int timeout_ms)
{
    struct pollfd ready[] = {{fd, event, 0}, {poller < 0 ? listener : poller, POLLIN, 0}};
    poll(ready, COUNT(ready), timeout_ms);
    if (!ready[0].revents && ready[1].revents)
        serve_ready();
    return ready[0].revents;
}
