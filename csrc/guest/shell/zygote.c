/* Starts a namespace machine's zygote, and asks it for shells. See preload/zygote.c.
 *
 * The supervisor makes the first calls here, and the guest agent that it forks makes the last.
 * Without a zygote, shells just start more slowly, so nothing here fails. */
#include <linux/sockios.h>
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <sys/ioctl.h>

#include "../../preload/protocol.h"
#include "base/call.h"
#include "base/folders.h"
#include "base/machine.h"
#include "container/container.h"
#include "container/profile.h"
#include "rootfs/paths.h"
#include "rootfs/root.h"
#include "shell/zygote.h"

enum { ANSWER_TIMEOUT_MS = REPLY_SLACK_MS / 4 };

/* Changes there cannot touch what bash loads before its start-up files. */
static const char *const unread_folders[] = {"app", "dev", "etc",   "home", "logs", "proc", "root",
                                             "run", "sys", "tests", "tmp",  "var",  NULL};
static const char *const unread_in_etc[] = {"hostname", "hosts", "resolv.conf", NULL};

static pid_t zygote;
static int announcements = -1, requests = -1, mount_table = -1;
static char *its_profile;
static size_t its_profile_length;
static bool is_stale;

static void stop(void)
{
    if (zygote > 0)
        kill(zygote, SIGKILL);
    zygote = 0;
    close_and_clear(&announcements);
}

/* A bash that cannot load the builtin comes to the end of its input. */
static void exec_zygote(void)
{
    static const char park[] =
        "enable -f " PRELOAD_PATH " " ZYGOTE_BUILTIN "; " ZYGOTE_BUILTIN "\n";
    struct shell_start start = {0};
    struct shell_command command;
    int ends[2];
    shell_describe(&start, &command);
    if (start.is_bash && !pipe2(ends, O_CLOEXEC) && dup2(ends[0], STDIN_FILENO) >= 0 &&
        dup2(open("/dev/null", O_WRONLY | O_CLOEXEC), STDERR_FILENO) >= 0 &&
        dprintf(ends[1], "%s%s", start.prologue, park) > 0 && setsid() > 0)
        execve(command.path, command.words, command.environment);
}

void zygote_start(const char *profile, size_t length)
{
    stop();
    int ends[2];
    free(its_profile);
    if (!(its_profile = malloc(length)) ||
        socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
        return;
    memcpy(its_profile, profile, its_profile_length = length);
    if ((zygote = fork()) == 0) {
        profile_load(profile, length);
        close_all_but(&ends[1], 1);
        if (dup2(ends[1], ZYGOTE_FD) >= 0 && !unshare(CLONE_NEWNS) && !root_enter_read_only())
            exec_zygote();
        _exit(127);
    }
    close(ends[1]);
    announcements = ends[0];
}

void zygote_on_exit(pid_t pid)
{
    if (pid == zygote) {
        zygote = 0;
        stop();
    }
}

int zygote_connect(int *its_end)
{
    int unread, ends[2];
    /* One that is a whole episode behind is stuck. */
    if (zygote > 0 && (ioctl(announcements, SIOCOUTQ, &unread) || unread))
        stop();
    if (zygote <= 0 || socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
        return -1;
    *its_end = ends[1];
    return ends[0];
}

void zygote_announce(int its_end, pid_t agent, int namespaces)
{
    scoped_fd int pidfd = open_pidfd(agent);
    send_descriptors(announcements, &namespaces, sizeof namespaces, (int[]){pidfd, its_end}, 2);
}

static bool holds_only(int parent, const char *path, const char *const *names)
{
    scoped_listing DIR *folder = open_listing(parent, path, O_NOFOLLOW);
    if (!folder)
        return errno == ENOENT;
    const char *const *name = names;
    for (struct dirent *entry; *name && (entry = next_entry(folder));)
        for (name = names; *name && strcmp(*name, entry->d_name);)
            name++;
    return *name;
}

void zygote_note_changes(int scratch)
{
    is_stale = is_stale || !holds_only(scratch, "upper", unread_folders) ||
               !holds_only(scratch, "upper/etc", unread_in_etc);
}

void zygote_open(int socket)
{
    requests = socket;
    if (requests < 0)
        return;
    setsockopt(requests, SOL_SOCKET, SO_PASSCRED, &(int){1}, sizeof(int));
    mount_table = open("/proc/self/mounts", O_RDONLY | O_CLOEXEC);
}

/* Whether a shell that started now could differ from the zygote. */
static bool is_out_of_date(void)
{
    is_stale |= poll(&(struct pollfd){.fd = mount_table, .events = POLLPRI}, 1, 0) != 0;
    zygote_note_changes(machine.scratch);
    return is_stale || machine.restrictions || !profile_is_like(its_profile, its_profile_length);
}

static pid_t receive_pid(void)
{
    /* A shell that comes later finds the socket shut, and ends. */
    if (poll(&(struct pollfd){.fd = requests, .events = POLLIN}, 1, ANSWER_TIMEOUT_MS) <= 0)
        shutdown(requests, SHUT_RDWR);
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(struct ucred))];
    struct msghdr message = {.msg_iov = &(struct iovec){&(char){0}, 1},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    struct ucred sender = {0};
    if (recvmsg(requests, &message, MSG_DONTWAIT) > 0 && CMSG_FIRSTHDR(&message))
        memcpy(&sender, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof sender);
    return sender.pid;
}

pid_t zygote_fork(struct shell_start *start, const char *host_name)
{
    struct shell_request request = {0};
    int ends[2];
    if (requests < 0 || strlen(host_name) >= sizeof request.host_name ||
        strlen(profile_directory()) >= sizeof request.directory || is_out_of_date() ||
        pipe2(ends, O_CLOEXEC))
        return 0;
    scoped_fd int exits = ends[0], its_exits = ends[1];
    strcpy(request.host_name, host_name);
    strcpy(request.directory, profile_directory());
    int descriptors[] = {
        [SHELL_PIDS] = CONTAINER_PIDS_FD,   [SHELL_MOUNTS] = CONTAINER_MOUNTS_FD,
        [SHELL_COMMANDS] = start->commands, [SHELL_OUTPUT] = start->output,
        [SHELL_PROMPTS] = start->prompts,   [SHELL_ACTION_FILE] = start->action_file,
        [SHELL_LOOP] = start->loop,         [SHELL_EXIT] = its_exits,
    };
    bool is_sent =
        !send_descriptors(requests, &request, sizeof request, descriptors, COUNT(descriptors));
    pid_t pid = is_sent ? receive_pid() : 0;
    /* It waits for its first command, so nothing runs before the limits hold. */
    if (pid > 0 && !container_limit(pid)) {
        start->exits = steal_fd(&exits);
        start->prologue = ""; /* The zygote has run it. */
        return pid;
    }
    if (pid > 0)
        kill(pid, SIGKILL);
    close_and_clear(&requests);
    return 0;
}
