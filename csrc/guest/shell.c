/* The policy's lasting shell.
 *
 * It is interactive, because only an interactive shell abandons a loop on SIGINT and lives. Each
 * action goes into a memory file, which a fixed line on stdin sources. The shell's own stderr is a
 * private pipe where its prompt gives the exit status, so no output can pass for a status. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "agent.h"

enum {
    ABORT_SIGNAL = 64,
    START_TIMEOUT_MS = 20000,
    ABORT_TIMEOUT_MS = 2000,
    ABORT_REPEAT_MS = 50,
    STATUS_REFUSED = 2,
    DEFAULT_OUTPUT = 16384,
};

#define PROMPT "'\036$? ${!:-0}\037'"

/* The trap waits until the foreground command has died. A SIGINT sent while it still ran would
 * make bash go on to the next command, unless that very signal had killed it. */
static const char bash_preamble[] =
    "readonly PROMPT_COMMAND=PS1=\\'" PROMPT "\\'; PS2=; unset HISTFILE MAILCHECK;"
    "trap '\\builtin trap - INT; \\builtin kill -INT $$' 64\n";
static const char sh_preamble[] = "PS1=" PROMPT "; PS2=\n";

/* The shell undoes these redirections afterwards, and with them any `exec >&-`. */
static const char trigger[] = "\\command . " ACTION_PATH " </dev/null 2>&1 >&2\n";

static int output[2], action_file;
static struct capture captured;
static bool discarding_output;

static struct {
    pid_t pid;
    bool is_bash, lost;
    int commands, prompts;
    char partial[24]; /* a prompt that is still arriving */
    size_t partial_length;
    bool at_prompt;
    int status;
    unsigned last_job, last_job_recorded, mark_sent, mark_seen;
    struct process_list jobs; /* those of earlier actions, which outlive a time-out */
} shell = {.commands = -1, .prompts = -1};

int shell_open(void)
{
    action_file = memfd_create("action", MFD_CLOEXEC);
    /* The output pipe outlives each shell, because background jobs keep writing to it. */
    if (action_file < 0 || pipe2(output, O_CLOEXEC) || fcntl(output[0], F_SETFL, O_NONBLOCK))
        return fail("create the shell's files");
    fchmod(output[1], 0622); /* so that any user can open /dev/stdout */
    if (capture_resize(&captured, DEFAULT_OUTPUT))
        return -1;
    return events_watch(output[0], EVENT_SHELL_OUTPUT);
}

const char *shell_path(void)
{
    static const char *const candidates[] = {"/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash"};
    for (size_t i = 0; i < COUNT(candidates); i++)
        if (!access(candidates[i], X_OK))
            return candidates[i];
    return "/bin/sh";
}

pid_t shell_pid(void)
{
    return shell.pid;
}

void shell_on_output(void)
{
    capture_drain(discarding_output ? NULL : &captured, output[0]);
}

static void parse_prompt(const char *text)
{
    char *rest;
    if (*text == '#') {
        shell.mark_seen = (unsigned)strtoul(text + 1, NULL, 10);
        shell.at_prompt = false;
        return;
    }
    int status = (int)strtol(text, &rest, 10);
    if (rest != text && *rest == ' ') {
        shell.status = status;
        shell.last_job = (unsigned)strtoul(rest, NULL, 10);
        shell.at_prompt = true;
    }
}

/* Anything but a prompt here is the shell's chatter, such as job notices. */
void shell_on_prompt(void)
{
    char bytes[1024];
    ssize_t got = read(shell.prompts, bytes, sizeof bytes);
    if (got == 0)
        events_forget(&shell.prompts);
    for (ssize_t i = 0; i < got; i++) {
        if (bytes[i] == '\036') {
            shell.partial_length = 0;
        } else if (bytes[i] == '\037') {
            shell.partial[shell.partial_length] = '\0';
            parse_prompt(shell.partial);
            shell.partial_length = 0;
        } else if (shell.partial_length < sizeof shell.partial - 1) {
            shell.partial[shell.partial_length++] = bytes[i];
        }
    }
}

static void forget_shell(void)
{
    events_forget(&shell.prompts);
    close_and_clear(&shell.commands);
    shell.pid = 0;
    shell.lost = true;
}

void shell_on_exit(int wait_status)
{
    shell.status = WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 128 + WTERMSIG(wait_status);
    forget_shell();
}

static void kill_shell(void)
{
    if (shell.pid)
        kill(shell.pid, SIGKILL);
    forget_shell();
}

/* A failure shows up as a dead shell or a missing prompt. */
static void send_line(const char *line)
{
    shell.at_prompt = false;
    write_all(shell.commands, line, strlen(line));
}

/* Returns false if the deadline, or one of `interruptions`, came first. */
static bool await_prompt(int64_t deadline, unsigned interruptions)
{
    while (shell.pid && !shell.at_prompt) {
        unsigned events = events_wait(deadline);
        if (shell.pid && !shell.at_prompt && (events & interruptions || now_ms() >= deadline))
            return false;
    }
    return true;
}

static void exec_shell(const char *path, int commands, int prompts)
{
    /* Changing user here would mark the memory that we share with the agent as undumpable. */
    char *user = (char *)profile_user(), *program = (char *)path;
    char *bash[] = {"as-user", user, program,   "--norc", "--noprofile", "--noediting",
                    "+H",      "+o", "history", "+m",     "-i",          NULL};
    char *sh[] = {"as-user", user, program, "+m", "-i", NULL};
    char **words = shell.is_bash ? bash : sh, *environment[MAX_ENVIRONMENT];
    char shell_variable[32]; /* Without it, bash looks the user up. */
    snprintf(shell_variable, sizeof shell_variable, "SHELL=%s", path);
    profile_environment(environment);
    environment_put(environment, shell_variable);
    if (!*user)
        *(words += 2) = basename(program);
    if (wall_enter(profile_directory()))
        return;
    if (dup2(commands, 0) >= 0 && dup2(output[1], 1) >= 0 && dup2(prompts, 2) >= 0 &&
        dup2(action_file, SCRIPT_FD) >= 0)
        execve(*user ? AS_USER_PATH : path, words, environment);
    fail("start the shell %s", path);
}

/* vfork shares our memory, so the child's fail() is our own. */
static pid_t spawn_shell(const char *path, int commands, int prompts)
{
    static volatile bool exec_failed;
    exec_failed = false;
    if (wall_aim_children(true))
        return -1;
    pid_t pid = vfork();
    if (pid == 0) {
        exec_shell(path, commands, prompts);
        exec_failed = true;
        _exit(127);
    }
    if (pid < 0)
        fail("start the shell");
    return wall_aim_children(false) || exec_failed ? -1 : pid;
}

static int start_shell(void)
{
    const char *path = shell_path();
    int commands[2], prompts[2];
    if (pipe2(commands, O_CLOEXEC))
        return fail("pipe");
    scoped_fd int its_commands = commands[0], our_commands = commands[1];
    if (pipe2(prompts, O_CLOEXEC))
        return fail("pipe");
    scoped_fd int its_prompts = prompts[1], our_prompts = prompts[0];
    fcntl(our_commands, F_SETFL, O_NONBLOCK);
    fcntl(our_prompts, F_SETFL, O_NONBLOCK);

    shell.is_bash = strstr(path, "bash");
    const char *preamble = shell.is_bash ? bash_preamble : sh_preamble;
    if (write_all(our_commands, preamble, strlen(preamble)))
        return -1;
    pid_t pid = spawn_shell(path, its_commands, its_prompts);
    if (pid < 0)
        return -1;
    shell.pid = pid;
    shell.commands = steal_fd(&our_commands);
    shell.prompts = steal_fd(&our_prompts);
    shell.at_prompt = false;
    shell.jobs.count = shell.last_job_recorded = shell.partial_length = 0;

    if (!events_watch(shell.prompts, EVENT_SHELL_PROMPT) &&
        await_prompt(now_ms() + START_TIMEOUT_MS, 0) && shell.pid)
        return 0;
    kill_shell();
    errno = 0;
    return fail("the shell %s started but gave no prompt", path);
}

/* The shell starts after its paths are read-only, or /proc/$$/exe would lead round them. */
int shell_restart(struct call *call)
{
    kill_shell();
    shell.lost = false;
    return wall_build(call->payload, call->request.length) || start_shell() ? -1 : 0;
}

static bool shell_ignores_interrupts(void)
{
    char text[4096];
    snprintf(text, sizeof text, "/proc/%d/status", shell.pid);
    scoped_fd int fd = open(text, O_RDONLY | O_CLOEXEC);
    ssize_t got = read(fd, text, sizeof text - 1);
    text[MAX(got, 0)] = '\0';
    const char *field = strstr(text, "\nSigIgn:");
    return field && strtoull(field + strlen("\nSigIgn:"), NULL, 16) & 1 << (SIGINT - 1);
}

/* Each signal may earn a prompt of its own, late. A numbered mark finds the last of them. */
static bool flush_prompts(int64_t deadline)
{
    do {
        char line[64];
        unsigned seen = shell.mark_seen;
        snprintf(line, sizeof line, "\\command echo '\036#%u\037' >&2\n", ++shell.mark_sent);
        send_line(line);
        /* A prompt after an older mark means that this one is still to come. */
        while (await_prompt(deadline, 0) && shell.pid && shell.mark_seen != seen &&
               shell.mark_seen != shell.mark_sent) {
            seen = shell.mark_seen;
            shell.at_prompt = false;
        }
    } while (shell.pid && shell.at_prompt && shell.mark_seen != shell.mark_sent);
    return shell.at_prompt;
}

/* Stops the whole action, and keeps the shell if it obeys. */
static void abort_action(void)
{
    int64_t deadline = now_ms() + ABORT_TIMEOUT_MS;
    bool stopped = false;
    if (!shell_ignores_interrupts()) {
        do {
            kill(shell.pid, shell.is_bash ? ABORT_SIGNAL : SIGINT);
            kill(shell.pid, SIGCONT);
            processes_kill_below(shell.pid, &shell.jobs);
            stopped = await_prompt(now_ms() + ABORT_REPEAT_MS, 0);
        } while (!stopped && now_ms() < deadline);
    }
    if (stopped && shell.pid)
        stopped = flush_prompts(now_ms() + ABORT_TIMEOUT_MS);
    if (!stopped && shell.pid) {
        kill(shell.pid, SIGSTOP);
        processes_kill_below(shell.pid, &shell.jobs);
        kill_shell();
    }
}

static void record_jobs(void)
{
    if (!shell.pid || shell.last_job == shell.last_job_recorded)
        return;
    free(shell.jobs.items);
    shell.jobs = processes_children(shell.pid);
    shell.last_job_recorded = shell.last_job;
}

static int begin_action(const char *action, size_t length)
{
    if (pwrite(action_file, action, length, 0) != (ssize_t)length ||
        ftruncate(action_file, (off_t)length))
        return fail("store the action");
    send_line(trigger);
    return 0;
}

static int run_action(struct call *call)
{
    if (!shell.pid && start_shell())
        return -1;
    if (begin_action(call->payload, call->request.length))
        return -1;
    int64_t start = now_ms();
    bool finished = await_prompt(start + call->request.timeout_ms, EVENT_HOST);
    clock_charge(start);
    if (!shell.at_prompt)
        shell_on_output();
    call->reply.status = finished ? shell.status : STATUS_TIMED_OUT;
    if (!finished) {
        call->reply.flags |= WIRE_TIMED_OUT;
        discarding_output = true; /* What follows is the shell's complaint about our signals. */
        abort_action();
        shell_on_output();
        discarding_output = false;
    }
    record_jobs();
    return 0;
}

static const char *reason_to_refuse(const struct call *call)
{
    if (call->request.length > WIRE_MAX_ACTION)
        return "agentenv: the action was not run: it is longer than 2 MiB\n";
    if (strlen(call->payload) < call->request.length)
        return "agentenv: the action was not run: it holds a NUL byte\n";
    return NULL;
}

int shell_run(struct call *call)
{
    if (capture_resize(&captured, call->request.reply_limit))
        return -1;
    const char *refusal = reason_to_refuse(call);
    if (refusal) {
        capture_add(&captured, refusal, strlen(refusal));
        call->reply.status = STATUS_REFUSED;
    } else if (run_action(call)) {
        return -1;
    }

    if (shell.lost)
        call->reply.flags |= WIRE_SHELL_LOST;
    if (submission_answer())
        call->reply.flags |= WIRE_SUBMITTED;
    shell.lost = false;
    call->output = capture_take(&captured, &call->reply);
    return 0;
}

/* Runs lines of our own, and keeps `$?`. Their output replaces them in the action's file. */
int shell_run_quietly(const char *lines)
{
    scoped_memory char *action = NULL;
    int length =
        asprintf(&action, "{ %s\nreturn %d; } >|" ACTION_PATH " 2>&-", lines, shell.status);
    if (length < 0 || begin_action(action, (size_t)length))
        return fail("store the action");
    if (!await_prompt(now_ms() + START_TIMEOUT_MS, 0))
        kill_shell();
    return 0;
}

int shell_query(struct call *call)
{
    static char answer[WIRE_MAX_ACTION];
    if ((!shell.pid && start_shell()) || shell_run_quietly(call->payload))
        return -1;
    ssize_t got = pread(action_file, answer, MIN(sizeof answer, call->request.reply_limit), 0);
    if (got < 0 || !shell.pid)
        return fail("ask the shell");
    call->output = answer;
    call->reply.length = (uint32_t)got;
    return 0;
}
