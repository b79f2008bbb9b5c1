/* Finds, measures, stops and kills groups of processes, through /proc. */
#include <stdio.h>
#include <sys/resource.h>

#include "base/folders.h"
#include "base/processes.h"

enum { MAX_PASSES = 50 };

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
    unsigned long user, system, reaped_user, reaped_system, pages;
    if (!name || !rest ||
        sscanf(rest,
               ") %c %d %*s %*s %*s %*s %*s %*s %*s %*s %*s %lu %lu %lu %lu %*s %*s %u %*s %*s "
               "%*s %lu",
               &process->state, &process->parent, &user, &system, &reaped_user, &reaped_system,
               &process->threads, &pages) != 8)
        return false;
    process->pid = atoi(pid);
    process->cpu_ms =
        (user + system + reaped_user + reaped_system) * 1000 / (unsigned long)sysconf(_SC_CLK_TCK);
    process->resident_kib = pages * (unsigned long)getpagesize() >> 10;
    snprintf(process->name, sizeof process->name, "%.*s", (int)(rest - name - 1), name + 1);
    return process->pid != 1 && (process->state != 'Z' || process->threads > 1);
}

uint64_t processes_field(pid_t pid, const char *file, const char *name, int base)
{
    char text[4096];
    snprintf(text, sizeof text, "/proc/%d/%s", pid, file);
    const char *field = strstr(read_text(text, text, sizeof text), name);
    return field ? strtoull(field + strlen(name), NULL, base) : 0;
}

void process_list_add(struct process_list *list, struct process process)
{
    struct process *grown = reallocarray(list->items, list->count + 1, sizeof process);
    if (grown) {
        grown[list->count++] = process;
        list->items = grown;
    }
}

bool process_list_has(const struct process_list *list, pid_t pid)
{
    for (size_t i = 0; i < list->count; i++)
        if (list->items[i].pid == pid)
            return true;
    return false;
}

static struct process_list list_folder(const char *path)
{
    struct process_list list = {0};
    scoped_listing DIR *proc = opendir(path);
    for (struct dirent *entry; (entry = next_entry(proc));) {
        struct process process;
        if (atoi(entry->d_name) && read_process(dirfd(proc), entry->d_name, &process))
            process_list_add(&list, process);
    }
    return list;
}

struct process_list processes_list(void)
{
    return list_folder("/proc");
}

size_t processes_count(void)
{
    size_t count = 0;
    scoped_listing DIR *proc = opendir("/proc");
    if (!proc)
        return SIZE_MAX;
    for (struct dirent *entry; (entry = next_entry(proc));)
        count += atoi(entry->d_name) > 1;
    return count;
}

unsigned processes_runnable_threads(const struct process *process)
{
    if (process->threads < 2)
        return process->state == 'R';
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/task", process->pid);
    scoped_processes struct process_list threads = list_folder(path);
    unsigned count = 0;
    for (size_t i = 0; i < threads.count; i++)
        count += threads.items[i].state == 'R';
    return count;
}

struct process_list processes_children(pid_t parent)
{
    struct process_list children = {0};
    scoped_processes struct process_list all = processes_list();
    for (size_t i = 0; i < all.count; i++)
        if (all.items[i].parent == parent)
            process_list_add(&children, all.items[i]);
    return children;
}

/* /proc lists by pid, so a parent comes before its children unless the pids have wrapped. */
struct process_list processes_tree(pid_t root, uint64_t mark)
{
    scoped_processes struct process_list all = processes_list();
    struct process_list tree = {0};
    for (struct process *each = all.items; each < all.items + all.count; each++)
        if (each->pid == root || process_list_has(&tree, each->parent) ||
            process_has_mark(each->pid, mark))
            process_list_add(&tree, *each);
    return tree;
}

struct activity processes_activity(pid_t root)
{
    struct activity activity = {0};
    scoped_processes struct process_list tree = processes_tree(root, 0);
    for (size_t i = 0; i < tree.count; i++) {
        struct process process = tree.items[i];
        activity.wants_cpu |= process.state == 'D' || processes_runnable_threads(&process);
        activity.cpu_ms += (int64_t)process.cpu_ms;
    }
    return activity;
}

bool process_has_mark(pid_t pid, uint64_t mark)
{
    struct rlimit locks;
    return mark && !prlimit(pid, RLIMIT_LOCKS, NULL, &locks) && locks.rlim_cur == mark;
}

/* A fatal signal stays pending until its process is gone. A stopped process takes none. */
bool processes_are_signalled(void)
{
    scoped_processes struct process_list all = processes_list();
    for (size_t i = 0; i < all.count; i++) {
        struct process process = all.items[i];
        uint64_t pending = processes_field(process.pid, "status", "\nShdPnd:", 16);
        if (pending && !strchr("Tt", process.state) &&
            pending & ~processes_field(process.pid, "status", "\nSigBlk:", 16))
            return true;
    }
    return false;
}

/* Kills all that have the mark, and root's descendants but for the spared children and theirs. All
 * are stopped first: otherwise a subshell would see its child die and go on to its next command. */
void processes_kill_below(pid_t root, uint64_t mark, const struct process_list *spared)
{
    scoped_processes struct process_list doomed = {0};
    for (int pass = 0; pass < MAX_PASSES; pass++) {
        size_t known = doomed.count;
        scoped_processes struct process_list all = processes_list();
        for (size_t i = 0; i < all.count; i++) {
            struct process process = all.items[i];
            bool below = root && process.parent == root ? !process_list_has(spared, process.pid)
                                                        : process_list_has(&doomed, process.parent);
            if (!process_list_has(&doomed, process.pid) &&
                (below || process_has_mark(process.pid, mark))) {
                kill(process.pid, SIGSTOP);
                process_list_add(&doomed, process);
            }
        }
        if (doomed.count == known)
            break;
    }
    for (size_t i = 0; i < doomed.count; i++)
        kill(doomed.items[i].pid, SIGKILL);
}

/* Undoes, in a child about to exec, what events_open and children_open did. */
void processes_reset_signals(void)
{
    sigset_t none;
    sigemptyset(&none);
    signal(SIGPIPE, SIG_DFL);
    sigprocmask(SIG_SETMASK, &none, NULL);
}
