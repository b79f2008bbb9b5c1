/* Socket calls that end at a deadline. */
#pragma once

#include <poll.h>
#include <sys/socket.h>

#include "../common.h"

static inline int wait_for(int fd, short event, int64_t deadline)
{
    int ready = poll(&(struct pollfd){.fd = fd, .events = event}, 1, ms_until(deadline));
    return ready > 0 ? 0 : ready ? -errno : -ETIMEDOUT;
}

/* The two below ignore signals, because their callers could not resume. */

static inline int send_all(int fd, const void *data, size_t length, int64_t deadline)
{
    for (size_t done = 0; done < length;) {
        ssize_t sent =
            send(fd, (const char *)data + done, length - done, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (sent >= 0)
            done += (size_t)sent;
        else if (errno != EAGAIN)
            return -errno;
        else if (wait_for(fd, POLLOUT, deadline) == -ETIMEDOUT)
            return -ETIMEDOUT;
    }
    return 0;
}

/* Returns how many bytes came: at least one. */
static inline ssize_t receive_any(int fd, void *into, size_t room, int64_t deadline)
{
    for (;;) {
        if (wait_for(fd, POLLIN, deadline) == -ETIMEDOUT)
            return -ETIMEDOUT;
        ssize_t got = recv(fd, into, room, MSG_DONTWAIT);
        if (got >= 0 || errno != EAGAIN)
            return got > 0 ? got : got ? -errno : -ECONNRESET;
    }
}
