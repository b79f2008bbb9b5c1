/* The process table: starts, reaps and kills the agent's children. Those are the shell, scripts, a
 * driver, and the processes of the host's handles.
 *
 * A child's mark is its RLIMIT_LOCKS. The kernel ignores that limit, and even a daemon passes it
 * on, so it tells whose a process is once its parents are gone. */
#include <stdio.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include "base/call.h"
#include "base/clock.h"
#include "base/events.h"
#include "container/children.h"
#include "container/enter.h"
#include "container/profile.h"

enum { EXIT_TIMEOUT_MS = REPLY_SLACK_MS / 4, EXIT_CHECK_MS = 1 };

static struct child *table;
static int signals = -1;
static volatile bool has_failed_to_exec; /* A child of vfork shares our memory. */

static int enter_outside(const char *directory)
{
    if (setsid() < 0 || profile_enter(directory))
        return fail("enter %s", directory);
    write_file("/proc/self/oom_score_adj", "0");
    processes_reset_signals();
    return 0;
}

static int exec_program(const struct program *program, uint64_t mark)
{
    int kept[COUNT(program->descriptors)];
    size_t kept_count = 0;
    for (const int (*pair)[2] = program->descriptors; (*pair)[0] || (*pair)[1]; pair++)
        if ((*pair)[0] >= 0 && (kept[kept_count++] = dup2((*pair)[0], (*pair)[1])) < 0)
            return fail("open descriptor %d", (*pair)[1]);
    if (program->mark == MARK_SERVICE)
        mark = SERVICE_MARK;
    struct rlimit locks;
    if (mark && !getrlimit(RLIMIT_LOCKS, &locks))
        setrlimit(RLIMIT_LOCKS, &(struct rlimit){mark, locks.rlim_max});
    if ((program->prepare && program->prepare(program->environment)) ||
        (program->place ? container_enter(program->place, program->directory, kept, kept_count)
                        : enter_outside(program->directory)))
        return -1;
    if (program->call && program->reports)
        enter_exec(program->call, program->environment);
    if (program->call)
        return enter_unreported(program->call, program->environment);
    execve(program->path, program->words, program->environment);
    return fail("start %s", program->path);
}

static pid_t start(const struct program *program, uint64_t mark)
{
    pid_t pid = !program->is_forked             ? vfork()
                : program->place == WITH_POLICY ? container_fork()
                                                : fork();
    if (pid == 0) {
        exec_program(program, mark);
        has_failed_to_exec = true;
        dprintf(STDERR_FILENO, "agentenv: %s\n", failure());
        _exit(127);
    }
    return pid < 0 ? fail("start a process") : pid;
}

int child_spawn(struct child *child, const struct program *program)
{
    static uint64_t last_mark = SERVICE_MARK;
    child->mark = program->mark == MARK_UNIQUE ? ++last_mark : 0;
    child->is_service = program->mark == MARK_SERVICE;
    has_failed_to_exec = false;
    if (program->place && container_aim_children(program->place))
        return -1;
    pid_t pid = start(program, child->mark);
    if (pid > 0) {
        child->pid = pid;
        child->next = table;
        table = child;
    }
    return (program->place && container_aim_children(OUTSIDE)) || pid < 0 ? -1 : 0;
}

bool child_has_failed_to_exec(void)
{
    return has_failed_to_exec;
}

/* With nothing `spared`, its process group goes too. */
void child_kill(struct child *child, const struct process_list *spared)
{
    if (child->pid)
        kill(child->pid, SIGSTOP);
    processes_kill_below(child->pid, child->mark, spared ? spared : &(struct process_list){0});
    if (child->pid && !spared)
        kill(-child->pid, SIGKILL);
    if (child->pid)
        kill(child->pid, SIGKILL);
}

/* A killed process needs a CPU to exit. Until then it is listed, and holds its files and ports. */
void children_await_killed(void)
{
    int64_t deadline = clock_now() + EXIT_TIMEOUT_MS;
    while (!container_is_idle() && processes_are_signalled() && clock_now() < deadline)
        events_wait(clock_now() + EXIT_CHECK_MS);
}

void child_forget(struct child *child)
{
    struct child **link = &table;
    while (*link && *link != child)
        link = &(*link)->next;
    if (*link)
        *link = child->next;
    child->pid = 0;
}

void child_describe_exit(const struct child *child, struct wire_reply *reply)
{
    int status = child->wait_status;
    reply->flags |= WIFSIGNALED(status) ? WIRE_SIGNALLED : 0;
    reply->status = WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status);
}

static void note_exit(struct child *child, int wait_status)
{
    child_forget(child);
    child->wait_status = wait_status;
    if (child->on_exit)
        child->on_exit(child);
}

static struct child *find(pid_t pid)
{
    struct child *child = table;
    while (child && child->pid != pid)
        child = child->next;
    return child;
}

bool child_is_service(pid_t pid)
{
    const struct child *child = find(pid);
    return child && child->is_service;
}

void child_poll(struct child *child)
{
    int status;
    if (child->pid && waitpid(child->pid, &status, WNOHANG) > 0)
        note_exit(child, status);
}

static void reap(void)
{
    struct signalfd_siginfo unread[4];
    if (read(signals, unread, sizeof unread) <= 0)
        return;
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
        struct child *child = find(pid);
        if (child)
            note_exit(child, status);
    }
}

int children_open(void)
{
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGCHLD);
    signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &blocked, NULL);
    events_subscribe(EVENT_CHILD, reap);
    signals = signalfd(-1, &blocked, SFD_CLOEXEC | SFD_NONBLOCK);
    return events_watch(signals, EVENT_CHILD);
}
