#pragma once

#include "base/system.h"

struct process {
    pid_t pid, parent;
    char state;
    char name[16];
    unsigned threads;
    uint64_t cpu_ms, resident_kib; /* with the CPU time of the children that it has reaped */
};

struct process_list {
    struct process *items;
    size_t count;
};

#define scoped_processes __attribute__((cleanup(free_pointer))) /* The items come first. */

struct activity { /* of a process and its descendants */
    bool wants_cpu;
    int64_t cpu_ms;
};

void process_list_add(struct process_list *list, struct process process);
bool process_list_has(const struct process_list *list, pid_t pid);
bool process_has_mark(pid_t pid, uint64_t mark);
bool processes_are_signalled(void); /* Whether any has a signal to take, or is dying of one. */
struct process_list processes_list(void); /* all live ones but the agent */
size_t processes_count(void);             /* likewise, and zombies */
unsigned processes_runnable_threads(const struct process *process);
struct process_list processes_tree(pid_t root, uint64_t mark); /* and all with the mark, if any */
struct activity processes_activity(pid_t root);
uint64_t processes_field(pid_t pid, const char *file, const char *name, int base); /* or 0 */
struct process_list processes_children(pid_t parent);
void processes_kill_below(pid_t root, uint64_t mark, const struct process_list *spared);
void processes_reset_signals(void);
