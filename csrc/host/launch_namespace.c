#include <string.h>
#include <sys/socket.h>

#include "../common.h"
#include "../syscalls.h"
#include "launch.h"
#include "link.h"

enum { LAUNCH_TIMEOUT_MS = 60000 };

static int send_with_descriptors(struct link *link, const int *descriptors, size_t count)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(WIRE_MAX_DESCRIPTORS * sizeof(int))];
    struct iovec header = {&link->request, sizeof link->request};
    struct msghdr message = {.msg_iov = &header, .msg_iovlen = 1};
    attach_descriptors(&message, control, descriptors, count);
    if (sendmsg(link->fd, &message, MSG_NOSIGNAL) < 0)
        return -errno;
    link->state = LINK_RECEIVING;
    return 0;
}

int launch_namespace(int launcher, uint64_t contents, const int *descriptors, size_t count,
                     int *channel, int *pid, char *error_text, size_t error_text_size)
{
    int ends[2], passed[WIRE_MAX_DESCRIPTORS];
    if (count >= WIRE_MAX_DESCRIPTORS)
        return -EINVAL;
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
        return -errno;
    scoped_fd int ours = ends[0], theirs = passed[0] = ends[1];
    for (size_t i = 0; i < count; i++)
        passed[i + 1] = descriptors[i];

    struct link link = {
        .fd = launcher,
        .request = {.op = WIRE_LAUNCH, .reply_limit = error_text_size - 1, .arg = contents},
    };
    link_begin(&link, NULL, error_text);
    int result = send_with_descriptors(&link, passed, count + 1);
    if (result)
        return result;
    while ((result = link_finish(&link, LAUNCH_TIMEOUT_MS)) == -EINTR)
        continue;
    error_text[result ? 0 : link.reply.length] = '\0';
    if (result || link.reply.flags & WIRE_FAILED)
        return result ? result : -EREMOTEIO;

    /* The machine waits for our first request, so its pid is still its own. */
    *pid = link.reply.status;
    close_and_clear(&theirs);
    int pidfd = open_pidfd(*pid);
    if (pidfd < 0)
        return -errno;
    *channel = steal_fd(&ours);
    return pidfd;
}
