/* The policy's lasting shell.
 *
 * It is interactive, because only an interactive shell abandons a loop on SIGINT and lives. It gets
 * each action through delivery.c, and the next prompt gives the exit status.
 *
 *   ABSENT -> STARTING -> IDLE <-> RUNNING -> INTERRUPTED -> FLUSHING -> IDLE
 *
 * Starting and aborting take as long as the host makes them. A request that cannot wait that long
 * is answered, and the next one waits on. */
#include <stdio.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "../../preload/protocol.h"
#include "base/call.h"
#include "base/channel.h"
#include "base/clock.h"
#include "base/events.h"
#include "base/grace.h"
#include "base/processes.h"
#include "container/children.h"
#include "container/container.h"
#include "container/profile.h"
#include "rootfs/paths.h"
#include "shell/delivery.h"
#include "shell/shell.h"
#include "shell/shell_start.h"
#include "shell/zygote.h"

enum { START_GRACE_MS = 20000, ABORT_GRACE_MS = 2000 };

static struct {
    enum { ABSENT, STARTING, IDLE, RUNNING, INTERRUPTED, FLUSHING } state;
    struct child child;
    bool is_bash, reads_startup_files, lost;
    int commands, exits;
    struct prompts prompts;
    struct grace grace;
    unsigned abort_rounds, mark_sent, mark_seen, last_job_recorded;
    struct process_list jobs; /* those of earlier actions, which outlive a time-out */
} shell = {.commands = -1, .exits = -1, .prompts.pipe = -1};

static int output[2];
static struct capture *captured;

pid_t shell_pid(void)
{
    return shell.child.pid;
}

int shell_status(void)
{
    return shell.prompts.status;
}

bool shell_may_skip_commands(void)
{
    return shell.state == IDLE && shell.prompts.inherits_traps;
}

bool shell_take_loss(void)
{
    bool lost = shell.lost;
    shell.lost = false;
    return lost;
}

/* During an abort, the output is the shell's complaint about our signals. */
static void on_output(void)
{
    bool is_aborting = shell.state == INTERRUPTED || shell.state == FLUSHING;
    capture_drain(is_aborting ? NULL : captured, output[0]);
}

static void on_prompt(void)
{
    prompts_read(&shell.prompts);
}

static void forget_shell(void)
{
    on_output();
    events_forget(&shell.prompts.pipe);
    events_forget(&shell.exits);
    close_and_clear(&shell.commands);
    shell.lost |= shell.state > STARTING;
    shell.state = ABSENT;
    child_forget(&shell.child);
    container_note_shell(0);
}

static void on_shell_exit(struct child *child)
{
    int wait_status = child->wait_status;
    shell.prompts.status =
        WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 128 + WTERMSIG(wait_status);
    forget_shell();
}

/* A zygote's child is not ours. If the zygote has died, no one could tell us of its end. */
static void on_exit_report(void)
{
    if (read(shell.exits, &shell.child.wait_status, sizeof(int)) == sizeof(int))
        on_shell_exit(&shell.child);
    else
        shell_kill();
}

int shell_open(struct capture *capture)
{
    captured = capture;
    events_subscribe(EVENT_SHELL_PROMPT, on_prompt);
    /* At a prompt too, so that all that came before it is in. */
    events_subscribe(EVENT_SHELL_PROMPT | EVENT_SHELL_OUTPUT, on_output);
    events_subscribe(EVENT_SHELL_EXIT, on_exit_report);
    shell.child.on_exit = on_shell_exit;
    /* The output pipe outlives each shell, because background jobs keep writing to it. */
    return events_open_output(output, EVENT_SHELL_OUTPUT);
}

void shell_kill(void)
{
    if (!shell.child.pid)
        return;
    if (shell.state == IDLE)
        kill(shell.child.pid, SIGKILL);
    else
        child_kill(&shell.child, &shell.jobs);
    shell.prompts.status = 128 + SIGKILL;
    forget_shell();
}

/* A failure shows up as a dead shell or a missing prompt. */
static void send_text(const char *text)
{
    shell.prompts.arrived = false;
    write_all(shell.commands, text, strlen(text));
}

/* Returns false if the deadline, or an interruption, came before a prompt or an exit. */
static bool await_prompt(int64_t deadline, bool is_interruptible)
{
    for (bool has_looked = false; shell.child.pid && !shell.prompts.arrived; has_looked = true) {
        if ((is_interruptible && channel_is_interrupted()) ||
            (has_looked && clock_now() >= deadline))
            return false;
        events_wait(deadline);
    }
    return true;
}

static void become_idle(void)
{
    shell.state = IDLE;
    if (shell.prompts.last_job == shell.last_job_recorded)
        return;
    free(shell.jobs.items);
    shell.jobs = processes_children(shell.child.pid);
    shell.last_job_recorded = shell.prompts.last_job;
}

static int spawn(struct shell_start *start)
{
    struct shell_command command;
    shell_describe(start, &command);
    if ((shell.child.pid = zygote_fork(start, environment_get(command.environment, "HOSTNAME"))))
        return 0;
    int aside = start->is_busybox ? start->output : -1;
    struct program program = {
        .path = *profile_user() ? AS_USER_PATH : command.path,
        .words = command.words,
        .environment = command.environment,
        .directory = profile_directory(),
        .descriptors = {{start->commands, STDIN_FILENO},
                        {start->is_busybox ? start->prompts : start->output, STDOUT_FILENO},
                        {start->prompts, STDERR_FILENO},
                        {start->action_file, SCRIPT_FD},
                        {start->is_bash ? start->prompts : -1, LOOP_PROMPTS_FD},
                        {start->is_bash ? start->loop : aside, LOOP_ACTIONS_FD}},
        .place = WITH_POLICY,
        .mark = MARK_NONE, /* Its background jobs outlive it. */
    };
    if (!child_spawn(&shell.child, &program) && !child_has_failed_to_exec())
        return 0;
    child_forget(&shell.child);
    return -1;
}

/* The prompt is set by an action, so a first prompt shows that actions run. */
int shell_start(bool reads_startup_files)
{
    int commands[2], prompts[2];
    if (pipe2(commands, O_CLOEXEC))
        return fail("pipe");
    scoped_fd int its_commands = commands[0], our_commands = commands[1];
    if (pipe2(prompts, O_CLOEXEC))
        return fail("pipe");
    scoped_fd int its_prompts = prompts[1], our_prompts = prompts[0];
    fcntl(our_commands, F_SETFL, O_NONBLOCK);
    fcntl(our_prompts, F_SETFL, O_NONBLOCK);

    struct shell_start start = {.reads_startup_files = reads_startup_files,
                                .commands = its_commands,
                                .output = output[1],
                                .prompts = its_prompts,
                                .exits = -1};
    if (delivery_open(&start))
        return -1;
    container_align_pids();
    if (spawn(&start))
        return -1;
    container_note_shell(shell.child.pid);
    shell.state = STARTING;
    shell.is_bash = start.is_bash;
    shell.exits = start.exits;
    shell.reads_startup_files = reads_startup_files;
    shell.commands = steal_fd(&our_commands);
    shell.prompts = (struct prompts){.pipe = steal_fd(&our_prompts), .mark = shell.mark_sent};
    shell.grace = grace_begin(shell.child.pid, START_GRACE_MS);
    shell.jobs.count = shell.last_job_recorded = 0;
    if (delivery_send_setup(&start) || events_watch(shell.prompts.pipe, EVENT_SHELL_PROMPT) ||
        (shell.exits >= 0 && events_watch(shell.exits, EVENT_SHELL_EXIT))) {
        shell_kill();
        return -1;
    }
    dprintf(shell.commands, "%s%s%s", start.prologue, start.startup, delivery_trigger);
    return 0;
}

bool shell_has_read_startup_files(void)
{
    return shell.reads_startup_files;
}

static int continue_start(void)
{
    if (await_prompt(shell.grace.next_check, false) && shell.child.pid) {
        delivery_on_first_prompt(&shell.prompts);
        become_idle();
    } else if (shell.child.pid && grace_has_run_out(&shell.grace)) {
        shell_kill();
    }
    if (shell.child.pid)
        return 0;
    if (shell.reads_startup_files)
        return shell_start(false);
    return fail_with(0, "get a prompt from the shell %s", profile_shell());
}

/* Each signal may earn a prompt of its own, late. A numbered mark finds the last of them. */
static void send_mark(void)
{
    char line[64];
    snprintf(line, sizeof line, "\\command echo '\036#%u\037' >&2\n", ++shell.mark_sent);
    shell.mark_seen = shell.prompts.mark;
    shell.state = FLUSHING;
    send_text(line);
}

static void continue_abort(void)
{
    if (shell.state == INTERRUPTED) {
        /* Ever more rarely, or a slow shell would never get from one signal to its prompt. */
        shell.abort_rounds++;
        if (powerof2(shell.abort_rounds))
            kill(shell.child.pid, shell.is_bash ? BASH_ABORT_SIGNAL : SIGINT);
        kill(shell.child.pid, SIGCONT);
        processes_kill_below(shell.child.pid, 0, &shell.jobs);
    }
    if (await_prompt(clock_now() + GRACE_CHECK_MS, false) && shell.child.pid) {
        if (shell.state == INTERRUPTED || shell.prompts.mark == shell.mark_seen) {
            send_mark();
        } else if (shell.prompts.mark != shell.mark_sent) { /* The last is still to come. */
            shell.mark_seen = shell.prompts.mark;
            shell.prompts.arrived = false;
        } else {
            delivery_on_abort_done();
            become_idle();
        }
    }
    if (shell.state > IDLE && grace_has_run_out(&shell.grace))
        shell_kill();
}

int shell_await_idle(int64_t deadline)
{
    while (shell.state != IDLE && clock_now() < deadline && !channel_is_interrupted()) {
        if (shell.state > IDLE)
            continue_abort();
        else if (shell.state == ABSENT ? shell_start(true) : continue_start())
            return -1;
    }
    return 0;
}

static bool ignores_interrupts(void)
{
    return processes_field(shell.child.pid, "status", "SigIgn:", 16) & 1 << (SIGINT - 1);
}

/* Stops the whole action, and keeps the shell if it obeys. */
static enum shell_outcome abort_action(int64_t deadline)
{
    on_output();
    /* An action that has not begun must not begin after the signal. */
    kill(shell.child.pid, SIGSTOP);
    bool has_begun = delivery_has_begun(&shell.prompts);
    if (delivery_withdraw() || ignores_interrupts()) {
        shell_kill();
    } else {
        shell.state = INTERRUPTED;
        shell.abort_rounds = 0;
        shell.grace = grace_begin(shell.child.pid, ABORT_GRACE_MS);
        do
            continue_abort();
        while (shell.state > IDLE && clock_now() < deadline);
    }
    return has_begun ? SHELL_STOPPED : SHELL_NOT_IN_TIME;
}

enum shell_outcome shell_execute(const char *action, size_t length, int64_t deadline,
                                 bool is_policys, int64_t reply_deadline)
{
    if (shell.state != IDLE)
        return SHELL_NOT_IN_TIME;
    do {
        int64_t start = clock_now(); /* before the shell wakes, since it may run first */
        if (delivery_send(action, length, is_policys, &shell.prompts))
            return SHELL_FAILED;
        shell.state = RUNNING;
        shell.prompts.arrived = false;
        if (!shell.prompts.in_loop)
            send_text(delivery_trigger);
        bool finished = await_prompt(deadline, is_policys);
        if (is_policys)
            clock_charge(start);
        if (!finished)
            return abort_action(MIN(reply_deadline, clock_now() + REPLY_SLACK_MS));
        if (delivery_has_begun(&shell.prompts)) {
            if (shell.child.pid)
                become_idle();
            return SHELL_FINISHED;
        }
    } while (shell.child.pid && delivery_may_retry(&shell.prompts));
    shell_kill();
    return delivery_file_was_read() ? SHELL_FINISHED
                                    : SHELL_SKIPPED; /* It may have begun meanwhile. */
}
