#include "link.h"

#include <poll.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>

#include "../common.h"
#include "wait.h"

enum { POLL_INTERVAL_MS = 1000, SLOW_HANDSHAKE_MS = 250, MAX_HANDSHAKES = 4 };

void link_begin(struct link *link, const char *payload, char *output)
{
    static atomic_uint last_id;
    if (link->state == LINK_BROKEN)
        return;
    link->request.id = ++last_id;
    link->payload = payload;
    link->output = output;
    link->sent = link->received = 0;
    link->postponed_ms = 0;
    link->state = LINK_SENDING;
}

int link_break(struct link *link, int error)
{
    if (link->state != LINK_BROKEN)
        link->error = error;
    link->state = LINK_BROKEN;
    return -link->error;
}

/* Points `parts` at what remains of a header and a body after `done` bytes. */
static struct msghdr remainder_of(struct iovec parts[2], size_t done)
{
    struct iovec *first = parts;
    if (done >= first->iov_len)
        done -= first++->iov_len;
    first->iov_base = (char *)first->iov_base + done;
    first->iov_len -= done;
    return (struct msghdr){.msg_iov = first, .msg_iovlen = (size_t)(parts + 2 - first)};
}

static int send_some(struct link *link)
{
    struct iovec parts[] = {{&link->request, sizeof link->request},
                            {(char *)link->payload, link->request.length}};
    struct msghdr message = remainder_of(parts, link->sent);
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(WIRE_MAX_PASSED * sizeof(int))];
    if (link->descriptor_count && !link->sent)
        attach_descriptors(&message, control, link->descriptors, link->descriptor_count);
    ssize_t sent = sendmsg(link->fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0)
        return errno == EAGAIN ? -EAGAIN : link_break(link, errno);
    link->sent += (size_t)sent;
    if (link->sent == sizeof link->request + link->request.length)
        link->state = LINK_RECEIVING;
    return -EAGAIN;
}

static bool has_postponement(const struct link *link)
{
    return link->received >= sizeof link->reply && link->reply.flags == WIRE_POSTPONED &&
           link->reply.id == link->request.id;
}

/* What was read behind it moves up into its place. */
static int take_postponement(struct link *link)
{
    int64_t most = (int64_t)link->request.timeout_ms * WIRE_MAX_STRETCH + WIRE_STRETCH_SLACK_MS;
    if (link->reply.arg > (uint64_t)(most - link->postponed_ms))
        return link_break(link, ETIME);
    link->postponed_ms += (int64_t)link->reply.arg;
    link->time_left_ms += (int64_t)link->reply.arg;

    size_t rest = link->received -= sizeof link->reply, header = MIN(rest, sizeof link->reply);
    if (rest) {
        memcpy(&link->reply, link->output, header);
        memmove(link->output, link->output + header, rest - header);
        memset(link->output + rest - header, 0, header);
    }
    return 0;
}

/* Only one reply can be on its way, so a single read takes header and body to their places. The
 * guest's length is only compared; our own limit bounds every write. */
static int receive_some(struct link *link)
{
    struct iovec parts[] = {{&link->reply, sizeof link->reply},
                            {link->output, link->request.reply_limit}};
    struct msghdr message = remainder_of(parts, link->received);
    ssize_t got = recvmsg(link->fd, &message, MSG_DONTWAIT);
    if (got < 0 && errno == EAGAIN)
        return -EAGAIN;
    if (got <= 0)
        return link_break(link, got ? errno : ECONNRESET);
    link->received += (size_t)got;
    while (has_postponement(link))
        if (take_postponement(link))
            return -link->error;
    if (link->received < sizeof link->reply)
        return -EAGAIN;

    size_t body = link->received - sizeof link->reply;
    if (link->reply.id != link->request.id || link->reply.length > link->request.reply_limit ||
        body > link->reply.length)
        return link_break(link, EPROTO);
    if (body < link->reply.length)
        return -EAGAIN;
    link->state = LINK_IDLE;
    return 0;
}

int link_accept(struct link *link, struct wire_reply reply, const char *output, size_t room)
{
    if (link->state != LINK_RECEIVING || link->received || reply.id != link->request.id ||
        reply.length > MIN(room, link->request.reply_limit))
        return link_break(link, EPROTO);
    link->reply = reply;
    memcpy(link->output, output, reply.length);
    link->state = LINK_IDLE;
    return 0;
}

int link_advance(struct link *link)
{
    switch (link->state) {
    case LINK_SENDING:
        return send_some(link);
    case LINK_RECEIVING:
        return receive_some(link);
    case LINK_BROKEN:
        return -link->error;
    default:
        return 0;
    }
}

/* A wait is charged no more than it asked for. So the time that this process is stopped, in which
 * a long message cannot move, hardly counts against the guest. */
static int block_while(struct link *link, enum link_state state)
{
    short event = state == LINK_SENDING ? POLLOUT : POLLIN;
    if (link->state == state && state == LINK_SENDING)
        link_advance(link);
    while (link->state == state) {
        int64_t start = now_ms(), interval = MIN(link->time_left_ms, POLL_INTERVAL_MS);
        int result = wait_for(link->fd, event, start + interval);
        link->time_left_ms -= MIN(now_ms() - start, interval);
        if (result == -EINTR)
            return result;
        if (!result)
            link_advance(link);
        else if (result != -ETIMEDOUT || !interval)
            link_break(link, -result);
    }
    return link->state == LINK_BROKEN ? -link->error : 0;
}

int link_send(struct link *link)
{
    return block_while(link, LINK_SENDING);
}

int link_finish(struct link *link)
{
    int result = link_send(link);
    return result ? result : block_while(link, LINK_RECEIVING);
}

int link_abandon(struct link *link)
{
    int result = link_send(link);
    if (result || link->state == LINK_IDLE)
        return result;
    struct wire_request cancel = {.op = WIRE_CANCEL};
    if ((result = send_all(link->fd, &cancel, sizeof cancel, now_ms() + link->time_left_ms)))
        return link_break(link, -result);
    return link_finish(link);
}

int link_make_hello(struct wire_hello *hello, int renew)
{
    struct timespec now;
    if (getrandom(hello, sizeof *hello, 0) < 0)
        return -errno;
    clock_gettime(CLOCK_REALTIME, &now);
    hello->realtime_ns = (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
    hello->identity = renew ? MAX(hello->identity, 1) : 0;
    return 0;
}

static int handshake_once(int fd, int renew, int timeout_ms, char *message, size_t message_size)
{
    struct wire_hello hello;
    if (link_make_hello(&hello, renew))
        return -errno;
    struct link link = {
        .fd = fd,
        .request = {.op = WIRE_HELLO, .length = sizeof hello, .reply_limit = message_size - 1},
        .time_left_ms = timeout_ms,
    };
    link_begin(&link, (const char *)&hello, message);
    int result;
    while ((result = link_finish(&link)) == -EINTR)
        continue;
    message[result ? 0 : link.reply.length] = '\0';
    if (result)
        return result;
    if (link.reply.flags & WIRE_FAILED)
        return -EREMOTEIO;
    return link.reply.status == WIRE_VERSION ? 0 : -EPROTONOSUPPORT;
}

int link_handshake(int fd, int renew, int timeout_ms, char *message, size_t message_size)
{
    /* The time that a slow handshake brings is stale on arrival, so it is sent again. */
    for (int round = 1;; round++, renew = 0) {
        int64_t start = now_ms();
        int result = handshake_once(fd, renew, timeout_ms, message, message_size);
        if (result || now_ms() - start < SLOW_HANDSHAKE_MS || round == MAX_HANDSHAKES)
            return result;
    }
}
