/* Finds, stops and kills groups of processes, through /proc. */
#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

#include "agent.h"

enum { KERNEL_THREAD = 0x00200000, MAX_PASSES = 50, SERVICE_MARK = 0x5E41CE };

static struct process_list stopped_before_freeze;
static bool frozen;

static bool read_process(int proc, const char *pid, struct process *process)
{
    char text[512];
    snprintf(text, sizeof text, "%s/stat", pid);
    scoped_fd int fd = openat(proc, text, O_RDONLY | O_CLOEXEC);
    ssize_t got = fd < 0 ? -1 : read(fd, text, sizeof text - 1);
    if (got <= 0)
        return false;
    text[got] = '\0';

    /* The name may itself hold parentheses. */
    char *name = strchr(text, '('), *rest = strrchr(text, ')');
    unsigned flags;
    if (!name || !rest ||
        sscanf(rest, ") %c %d %*d %*d %*d %*d %u", &process->state, &process->parent, &flags) != 3)
        return false;
    process->pid = atoi(pid);
    snprintf(process->name, sizeof process->name, "%.*s", (int)(rest - name - 1), name + 1);
    return process->pid != 1 && process->state != 'Z' && !(flags & KERNEL_THREAD);
}

static void append(struct process_list *list, struct process process)
{
    struct process *grown = reallocarray(list->items, list->count + 1, sizeof process);
    if (grown) {
        grown[list->count++] = process;
        list->items = grown;
    }
}

static bool contains(const struct process_list *list, pid_t pid)
{
    for (size_t i = 0; i < list->count; i++)
        if (list->items[i].pid == pid)
            return true;
    return false;
}

/* Every live process but the agent. The caller frees the items. */
static struct process_list list_all(void)
{
    struct process_list list = {0};
    DIR *proc = opendir("/proc");
    if (!proc)
        return list;
    for (struct dirent *entry; (entry = readdir(proc));) {
        struct process process;
        if (atoi(entry->d_name) && read_process(dirfd(proc), entry->d_name, &process))
            append(&list, process);
    }
    closedir(proc);
    return list;
}

struct process_list processes_children(pid_t parent)
{
    struct process_list all = list_all(), children = {0};
    for (size_t i = 0; i < all.count; i++)
        if (all.items[i].parent == parent)
            append(&children, all.items[i]);
    free(all.items);
    return children;
}

/* Kills root's descendants, but for the spared children and theirs. All are stopped first:
 * otherwise a subshell would see its child die and go on to its next command. */
void processes_kill_below(pid_t root, const struct process_list *spared)
{
    struct process_list doomed = {0};
    for (int pass = 0; pass < MAX_PASSES; pass++) {
        size_t known = doomed.count;
        struct process_list all = list_all();
        for (size_t i = 0; i < all.count; i++) {
            struct process process = all.items[i];
            bool below = process.parent == root ? !contains(spared, process.pid)
                                                : contains(&doomed, process.parent);
            if (below && !contains(&doomed, process.pid)) {
                kill(process.pid, SIGSTOP);
                append(&doomed, process);
            }
        }
        free(all.items);
        if (doomed.count == known)
            break;
    }
    for (size_t i = 0; i < doomed.count; i++)
        kill(doomed.items[i].pid, SIGKILL);
    free(doomed.items);
}

/* The kernel ignores this limit, and even a daemon passes it on to its children. */
void processes_mark_as_service(void)
{
    setrlimit(RLIMIT_LOCKS, &(struct rlimit){SERVICE_MARK, SERVICE_MARK});
}

static bool is_service(pid_t pid)
{
    struct rlimit locks;
    return !prlimit(pid, RLIMIT_LOCKS, NULL, &locks) && locks.rlim_max == SERVICE_MARK;
}

int processes_freeze(struct call *call)
{
    static char names[WIRE_MIN_OUTPUT];
    size_t length = 0;
    struct process_list all = list_all();
    for (size_t i = 0; i < all.count; i++) {
        struct process process = all.items[i];
        if (process.state == 'T' && !frozen)
            append(&stopped_before_freeze, process);
        bool ours =
            process.pid == shell_pid() || process.pid == wall_init_pid() || is_service(process.pid);
        if (!ours && length + sizeof process.name + 1 <= sizeof names)
            length += (size_t)sprintf(names + length, "%s\n", process.name);
    }
    free(all.items);

    kill(-1, SIGSTOP);
    frozen = true;
    call->output = names;
    call->reply.length = (uint32_t)length;
    return 0;
}

int processes_thaw(struct call *call)
{
    (void)call;
    struct process_list all = list_all();
    for (size_t i = 0; i < all.count; i++)
        if (!contains(&stopped_before_freeze, all.items[i].pid))
            kill(all.items[i].pid, SIGCONT);
    free(all.items);
    stopped_before_freeze.count = 0;
    frozen = false;
    return 0;
}

/* Undoes, in a child about to exec, what events_open did. */
void processes_reset_signals(void)
{
    sigset_t none;
    sigemptyset(&none);
    signal(SIGPIPE, SIG_DFL);
    sigprocmask(SIG_SETMASK, &none, NULL);
}
