/* Reads requests from the host and writes replies. */
#include <poll.h>
#include <sys/mman.h>

#include "../../mailbox.h"
#include "base/connection.h"

static char buffer[sizeof(struct wire_request) + WIRE_MAX_PAYLOAD + 1];

static int wait_flag(const struct connection *connection)
{
    return connection->await ? MSG_DONTWAIT : 0;
}

static bool awaited(const struct connection *connection, ssize_t result, short event)
{
    if (result >= 0 || errno != EAGAIN || !connection->await)
        return false;
    connection->await(connection->fd, event);
    return true;
}

static int fill(struct connection *connection, size_t wanted)
{
    while (connection->buffered < wanted) {
        _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof connection->descriptors)];
        struct iovec space = {buffer + connection->buffered,
                              (connection->reads_exactly ? wanted : sizeof buffer - 1) -
                                  connection->buffered};
        struct msghdr message = {.msg_iov = &space,
                                 .msg_iovlen = 1,
                                 .msg_control = control,
                                 .msg_controllen = sizeof control};
        ssize_t got = recvmsg(connection->fd, &message, MSG_CMSG_CLOEXEC | wait_flag(connection));
        if (awaited(connection, got, POLLIN))
            continue;
        if (got <= 0)
            return -1;
        connection->buffered += (size_t)got;

        size_t count = take_descriptors(&message, connection->descriptors);
        if (count)
            connection->descriptor_count = count;
    }
    return 0;
}

/* Blocks until a whole request is here. Returns -1 once the connection is useless. */
int connection_receive(struct connection *connection, struct call *call)
{
    connection->buffered -= connection->consumed;
    if (connection->buffered) {
        buffer[connection->consumed] = connection->displaced;
        memmove(buffer, buffer + connection->consumed, connection->buffered);
    }
    connection->consumed = connection->descriptor_count = 0;

    if (fill(connection, sizeof call->request))
        return -1;
    *call = (struct call){.payload = buffer + sizeof call->request, .descriptor = -1};
    memcpy(&call->request, buffer, sizeof call->request);
    size_t size = sizeof call->request + call->request.length;
    if (call->request.length > WIRE_MAX_PAYLOAD || fill(connection, size))
        return -1;

    connection->consumed = size;
    connection->displaced = buffer[size];
    buffer[size] = '\0';
    return 0;
}

bool connection_has_buffered(const struct connection *connection)
{
    return connection->buffered > connection->consumed;
}

void connection_close_descriptors(struct connection *connection)
{
    while (connection->descriptor_count)
        close_and_clear(&connection->descriptors[--connection->descriptor_count]);
}

/* If one came with the request. No program that we start gets it. */
void connection_take_mailbox(struct connection *connection)
{
    if (!connection->descriptor_count)
        return;
    scoped_fd int fd = connection->descriptors[0];
    size_t size = sizeof *connection->mailbox;
    if (connection->mailbox)
        munmap(connection->mailbox, size);
    void *page = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    connection->mailbox = page == MAP_FAILED || madvise(page, size, MADV_DONTFORK) ? NULL : page;
}

static bool leave_in_mailbox(struct mailbox *mailbox, const struct call *call)
{
    if (!mailbox || call->request.op != WIRE_RUN || call->request.arg != WIRE_RUN_MAILBOX ||
        call->was_postponed || call->reply.flags || call->reply.length > sizeof mailbox->output)
        return false;
    mailbox->reply = call->reply;
    memcpy(mailbox->output, call->output, call->reply.length);
    return mailbox_settle(mailbox, MAILBOX_FULL);
}

/* The handler's reply, or the recorded failure if its result was -1. */
void connection_complete_reply(struct call *call, int result)
{
    if (result < 0) {
        call->output = failure();
        call->reply = (struct wire_reply){
            .flags = WIRE_FAILED | (call->reply.flags & WIRE_BAD_PATH),
            .status = failure_errno(),
            .length = (uint32_t)MIN(strlen(failure()), call->request.reply_limit),
        };
    }
    call->reply.id = call->request.id;
}

static int send_whole(const struct connection *connection, struct msghdr *message)
{
    for (struct iovec *last = message->msg_iov + message->msg_iovlen - 1;;) {
        ssize_t sent = sendmsg(connection->fd, message, MSG_NOSIGNAL | wait_flag(connection));
        if (awaited(connection, sent, POLLOUT))
            continue;
        if (sent < 0)
            return -1;
        for (; (size_t)sent >= message->msg_iov->iov_len; message->msg_iovlen--) {
            if (message->msg_iov == last)
                return 0;
            sent -= (ssize_t)message->msg_iov++->iov_len;
        }
        message->msg_iov->iov_base = (char *)message->msg_iov->iov_base + sent;
        message->msg_iov->iov_len -= (size_t)sent;
        message->msg_controllen = 0;
    }
}

/* Returns false if it would have to wait for the host, which then is not timing us. */
bool connection_postpone(struct connection *connection, struct call *call, int64_t ms)
{
    struct wire_reply notice = {
        .id = call->request.id, .flags = WIRE_POSTPONED, .arg = (uint64_t)ms};
    ssize_t sent = send(connection->fd, &notice, sizeof notice, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent <= 0)
        return false;
    struct iovec rest = {(char *)&notice + sent, sizeof notice - (size_t)sent};
    if (rest.iov_len)
        send_whole(connection, &(struct msghdr){.msg_iov = &rest, .msg_iovlen = 1});
    return call->was_postponed = true;
}

int connection_reply(struct connection *connection, struct call *call, int result)
{
    connection_complete_reply(call, result);
    if (leave_in_mailbox(connection->mailbox, call))
        return 0;

    struct iovec parts[] = {{&call->reply, sizeof call->reply},
                            {(void *)call->output, call->reply.length}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = COUNT(parts)};
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    if (call->descriptor >= 0)
        attach_descriptors(&message, control, &call->descriptor, 1);
    result = send_whole(connection, &message);
    close_and_clear(&call->descriptor);
    return result;
}
