/* Drops the output that no one will read, so that its writers neither block nor get SIGPIPE. */
#include <sys/epoll.h>

#include "base/capture.h"
#include "base/discard.h"
#include "base/events.h"

enum { MAX_DISCARDED = 1024 };

static int poller = -1;
static size_t count;

static void on_output(void)
{
    struct epoll_event ready[16];
    for (int i = epoll_wait(poller, ready, COUNT(ready), 0); i-- > 0;) {
        if (ready[i].events & EPOLLIN) {
            capture_drain(NULL, ready[i].data.fd);
        } else {
            epoll_ctl(poller, EPOLL_CTL_DEL, ready[i].data.fd, NULL);
            close(ready[i].data.fd);
            count--;
        }
    }
}

void discard_open(void)
{
    events_subscribe(EVENT_DISCARDED_OUTPUT, on_output);
}

void discard_output(int output)
{
    if (poller < 0)
        events_watch(poller = epoll_create1(EPOLL_CLOEXEC), EVENT_DISCARDED_OUTPUT);
    scoped_fd int fd = move_to_spare_fd(output);
    if (count < MAX_DISCARDED &&
        !epoll_ctl(poller, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.fd = fd}})) {
        steal_fd(&fd);
        count++;
    }
}
