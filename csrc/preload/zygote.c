/* A builtin that parks a bash which has run nothing yet, and forks each episode's shell from it.
 *
 * The zygote lives outside every episode's namespaces, on a read-only root. A guest agent that asks
 * it for a shell may have been tampered with, so only the supervisor says which user namespace that
 * shell joins. */
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/random.h>
#include <sys/wait.h>

#include "../capabilities.h"
#include "../common.h"
#include "../syscalls.h"
#include "bash.h"
#include "protocol.h"

enum { AGENT_PIDFD, AGENT_SOCKET, EPISODE_DESCRIPTOR_COUNT };

struct episode {
    int namespaces;
    int descriptors[EPISODE_DESCRIPTOR_COUNT];
};

static bool bash_has_all_we_need(void)
{
    return bind_variable && set_ppid && set_working_directory && &dollar_dollar_pid &&
           &shell_pgrp && &original_pgrp && &shell_tty;
}

static void close_all(int *descriptors, size_t count)
{
    while (count)
        close_and_clear(&descriptors[--count]);
}

static bool receive(int socket, void *data, size_t size, int *descriptors, size_t count)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(SHELL_DESCRIPTOR_COUNT * sizeof(int))];
    struct msghdr message = {.msg_iov = &(struct iovec){data, size},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = CMSG_LEN(count * sizeof(int))};
    ssize_t got = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
    size_t received = got < 0 ? 0 : take_descriptors(&message, descriptors);
    if (got == (ssize_t)size && received == count)
        return true;
    close_all(descriptors, received);
    return false;
}

/* No exec follows, which would apply the bounding set. Joining a user namespace fills that again.
 */
static bool drop_capabilities(bool has_new_user_namespace)
{
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    uint32_t low = (uint32_t)policy_capabilities, high = (uint32_t)(policy_capabilities >> 32);
    struct __user_cap_data_struct sets[] = {{low, low, 0}, {high, high, 0}};
    return !(has_new_user_namespace && shrink_bounding_set()) &&
           !syscall(SYS_capset, &header, sets);
}

static bool enter(const struct episode *episode, const int *descriptors, const char *directory)
{
    return !setns(episode->descriptors[AGENT_PIDFD], episode->namespaces) &&
           !setns(descriptors[SHELL_MOUNTS], CLONE_NEWNS) && (!chdir(directory) || !chdir("/")) &&
           setsid() > 0 && drop_capabilities(episode->namespaces & CLONE_NEWUSER) &&
           !prctl(PR_SET_DUMPABLE, 1);
}

static bool take_streams(const int *descriptors)
{
    static const int places[][2] = {
        {SHELL_COMMANDS, STDIN_FILENO},   {SHELL_OUTPUT, STDOUT_FILENO},
        {SHELL_PROMPTS, STDERR_FILENO},   {SHELL_ACTION_FILE, SCRIPT_FD},
        {SHELL_PROMPTS, LOOP_PROMPTS_FD}, {SHELL_LOOP, LOOP_ACTIONS_FD},
    };
    for (size_t i = 0; i < COUNT(places); i++)
        if (dup2(descriptors[places[i][0]], places[i][1]) < 0)
            return false;
    return shell_tty <= STDERR_FILENO || dup3(STDERR_FILENO, shell_tty, O_CLOEXEC) >= 0;
}

/* What bash works out about itself when it starts. */
static bool renew_identity(const char *host_name)
{
    char text[PATH_MAX];
    unsigned seed;
    if (getrandom(&seed, sizeof seed, 0) < 0 || !getcwd(text, sizeof text))
        return false;
    dollar_dollar_pid = shell_pgrp = original_pgrp = getpid();
    set_ppid();
    set_working_directory(text);
    bind_variable("PWD", text, 0);
    bind_variable("HOSTNAME", host_name, 0);
    bind_variable("SECONDS", "0", 0);
    snprintf(text, sizeof text, "%u", seed);
    bind_variable("RANDOM", text, 0);
    return true;
}

static void become_shell(struct episode *episode, int *descriptors, struct shell_request *request)
{
    close(ZYGOTE_FD);
    request->host_name[sizeof request->host_name - 1] = '\0';
    request->directory[sizeof request->directory - 1] = '\0';
    if (!enter(episode, descriptors, request->directory) || !take_streams(descriptors) ||
        send(episode->descriptors[AGENT_SOCKET], "", 1, MSG_NOSIGNAL) < 0 ||
        !renew_identity(request->host_name))
        _exit(127);
    close_all(descriptors, SHELL_DESCRIPTOR_COUNT);
}

static void report_exit(pid_t shell, int pipe)
{
    int status = 0;
    while (wait4(shell, &status, 0, NULL) < 0 && errno == EINTR)
        continue;
    /* It must not wait on a descriptor of the episode's. */
    if (!fcntl(pipe, F_SETFL, O_NONBLOCK) && write(pipe, &status, sizeof status) < 0)
        errno = 0;
}

/* Returns true in a new shell, and in the zygote false once the episode is over. */
static bool serve(struct episode *episode)
{
    for (;;) {
        struct shell_request request;
        int descriptors[SHELL_DESCRIPTOR_COUNT];
        if (!receive(episode->descriptors[AGENT_SOCKET], &request, sizeof request, descriptors,
                     COUNT(descriptors)))
            return false;
        pid_t shell = setns(descriptors[SHELL_PIDS], CLONE_NEWPID) ? -1 : fork();
        if (shell == 0) {
            become_shell(episode, descriptors, &request);
            return true;
        }
        explicit_bzero(&request, sizeof request); /* Later shells inherit this stack. */
        scoped_fd int exit_pipe = steal_fd(&descriptors[SHELL_EXIT]);
        close_all(descriptors, COUNT(descriptors));
        if (shell < 0)
            return false;
        report_exit(shell, exit_pipe);
    }
}

static int park(void *words)
{
    (void)words;
    if (!bash_has_all_we_need() || fcntl(ZYGOTE_FD, F_GETFD) < 0 || shrink_bounding_set())
        return 1;
    /* bash's handler would reap the shells, and an agent may be gone before its shell's status. */
    sigset_t held, before;
    sigemptyset(&held);
    sigaddset(&held, SIGCHLD);
    sigaddset(&held, SIGPIPE);
    sigprocmask(SIG_BLOCK, &held, &before);
    for (bool is_shell = false; !is_shell;) {
        struct episode episode;
        if (!receive(ZYGOTE_FD, &episode.namespaces, sizeof episode.namespaces, episode.descriptors,
                     COUNT(episode.descriptors)))
            _exit(0);
        is_shell = serve(&episode);
        close_all(episode.descriptors, COUNT(episode.descriptors));
    }
    return sigprocmask(SIG_SETMASK, &before, NULL);
}

DEFINE_BUILTIN(agentenv_zygote, park, "Forks shells for the guest agent.");
