/* The agent's one place to sleep. Whatever it waits for, output is drained and children reaped. */
#include <signal.h>
#include <sys/epoll.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include "agent.h"

static int poller = -1, child_signals = -1;

int events_open(void)
{
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGCHLD);
    signal(SIGCHLD, SIG_DFL);
    signal(SIGPIPE, SIG_IGN);
    sigprocmask(SIG_BLOCK, &blocked, NULL);

    poller = epoll_create1(EPOLL_CLOEXEC);
    child_signals = signalfd(-1, &blocked, SFD_CLOEXEC | SFD_NONBLOCK);
    return events_watch(child_signals, EVENT_CHILD);
}

int events_watch(int fd, enum event event)
{
    struct epoll_event interest = {.events = EPOLLIN, .data.u32 = event};
    return epoll_ctl(poller, EPOLL_CTL_ADD, fd, &interest) ? fail("watch a descriptor") : 0;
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

static void reap_children(void)
{
    struct signalfd_siginfo signals[4];
    if (read(child_signals, signals, sizeof signals) <= 0)
        return;
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
        if (pid == shell_pid())
            shell_on_exit(status);
        else
            script_on_exit(pid, status);
        driver_on_exit(pid);
    }
}

/* Sleeps once, and returns the events that it saw. */
unsigned events_wait(int64_t deadline)
{
    struct epoll_event ready[16];
    int count = epoll_wait(poller, ready, COUNT(ready), ms_until(deadline));
    unsigned events = 0;
    for (int i = 0; i < count; i++)
        events |= ready[i].data.u32;

    if (events & (EVENT_REQUEST | EVENT_CONNECTION))
        server_on_host_event();
    if (events & EVENT_SHELL_PROMPT)
        shell_on_prompt();
    if (events & (EVENT_SHELL_PROMPT | EVENT_SHELL_OUTPUT)) /* all that came before the prompt */
        shell_on_output();
    if (events & EVENT_SCRIPT_OUTPUT)
        script_on_output();
    if (events & EVENT_STRAY_OUTPUT)
        script_on_stray_output();
    if (events & EVENT_SOCKET_REQUEST)
        relay_on_socket_request();
    if (events & EVENT_MEMORY_CHECK)
        memory_limit_check(server_is_busy());
    if (events & EVENT_CHILD)
        reap_children();
    return events;
}
