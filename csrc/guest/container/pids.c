/* Gives each of the policy's processes the same pid inside and outside its container, so that a
 * verifier can check one that the policy wrote down.
 *
 * A fork inside takes the next number of both PID namespaces, and a fork outside only the outer's.
 * So after forks outside, the container's init moves the inner counter up to the outer. Where the
 * kernel has no ns_last_pid, the pids differ. */
#include <poll.h>
#include <stdio.h>

#include "base/call.h"
#include "container/pids.h"

enum { ROUND_NUMBER = 1000, MAX_TRIES = 4, ANSWER_TIMEOUT_MS = REPLY_SLACK_MS / 4 };

static int counter = -1; /* It stands for the namespace of whoever reads or writes it. */
static pid_t aligned_at;

static pid_t read_counter(void)
{
    char text[16] = "";
    return pread(counter, text, sizeof text - 1, 0) > 0 ? atoi(text) : 0;
}

static bool write_counter(int fd, pid_t pid)
{
    char text[16];
    return pwrite(fd, text, (size_t)sprintf(text, "%d", pid), 0) > 0;
}

/* Call this just before the container's init is forked. Starting at a round number keeps the policy
 * from counting the set-up's processes. */
void pids_prepare(void)
{
    if (counter < 0)
        counter = open("/proc/sys/kernel/ns_last_pid", O_RDWR | O_CLOEXEC);
    pid_t first = roundup(read_counter() + 1, ROUND_NUMBER);
    aligned_at = write_counter(counter, first - 1) ? first : 0;
}

/* The life of the container's init, once it has made its mounts. */
_Noreturn void pids_serve(int agent)
{
    pid_t pid = aligned_at;
    agent = dup2(agent, 0);
    int own_counter = dup2(counter, 1);
    close_from(2);
    do
        write_counter(own_counter, pid);
    while (send(agent, &pid, sizeof pid, 0) > 0 && recv(agent, &pid, sizeof pid, 0) > 0);
    _exit(1);
}

static bool tell_init(int init, pid_t pid)
{
    if (send(init, &pid, sizeof pid, MSG_DONTWAIT) < 0)
        return false;
    for (pid_t answer = 0; answer != pid;)
        if (poll(&(struct pollfd){.fd = init, .events = POLLIN}, 1, ANSWER_TIMEOUT_MS) <= 0 ||
            recv(init, &answer, sizeof answer, 0) <= 0)
            return false;
    return true;
}

/* For the services' container, whose pids are the outer ones as far as each service's start goes.
 */
void pids_align_now(int init)
{
    tell_init(init, read_counter());
}

/* Again if a background job forks meanwhile. */
void pids_align(int init)
{
    pid_t last;
    for (int i = 0; i < MAX_TRIES && (last = read_counter()) != aligned_at; i++) {
        if (!last || !tell_init(init, last))
            return;
        aligned_at = last;
    }
}
