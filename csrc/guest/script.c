/* Runs a task's set-up and verifier outside the wall, each in a shell of its own. */
#include <inttypes.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "agent.h"
#include "mounts.h"

static int output[2];
static struct capture captured;
static pid_t running;
static int wait_status;

int script_open(void)
{
    /* One pipe for all scripts: the servers that set-up starts must not get SIGPIPE later. */
    if (pipe2(output, O_CLOEXEC) || fcntl(output[0], F_SETFL, O_NONBLOCK))
        return fail("pipe");
    return events_watch(output[0], EVENT_SCRIPT_OUTPUT);
}

void script_on_output(void)
{
    capture_drain(running ? &captured : NULL, output[0]);
}

void script_on_exit(pid_t pid, int status)
{
    if (pid != running)
        return;
    script_on_output();
    wait_status = status;
    running = 0;
}

static void export(char **environment, const char *name, const char *value)
{
    while (*environment)
        environment++;
    if (asprintf(environment, "%s=%s", name, value) < 0)
        *environment = NULL;
}

static void export_number(char **environment, const char *name, uint64_t value)
{
    char text[24];
    snprintf(text, sizeof text, "%" PRIu64, value);
    export(environment, name, text);
}

/* Gives this process alone the private directory, and the keys that `untrusted` needs. */
static int become_verifier(char **environment, int private)
{
    if (unshare(CLONE_NEWNS) || attach_mount(private, PRIVATE_DIR))
        return fail("mount the verifier's directory");
    fcntl(WALL_PIDS_FD, F_SETFD, 0);
    fcntl(WALL_MOUNTS_FD, F_SETFD, 0);
    if (machine.policy_cgroup >= 0)
        fcntl(machine.policy_cgroup, F_SETFD, 0);
    const char *answer = submission_answer();
    export(environment, "ANSWER", answer ? answer : "");
    export(environment, "REWARD_FILE", PRIVATE_DIR "/reward");
    /* The shell keeps here-documents there, and /tmp is the policy's. */
    export(environment, "TMPDIR", PRIVATE_DIR);
    return 0;
}

static int exec_script(const struct call *call, int private)
{
    char *environment[MAX_ENVIRONMENT];
    default_environment(environment);
    export_number(environment, "AGENTENV_SEED", call->request.arg);
    if (machine.window >= 0 && dup2(machine.window, WINDOW_FD) >= 0) {
        export_number(environment, "AGENTENV_WINDOW_FD", WINDOW_FD);
        export_number(environment, "AGENTENV_WINDOW_OFFSET", machine.window_offset);
    }

    int text = memfd_create("script", MFD_CLOEXEC),
        nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (dup2(output[1], 1) < 0 || dup2(output[1], 2) < 0 || dup2(nothing, 0) < 0 ||
        dup2(text, SCRIPT_FD) < 0 || write_all(text, call->payload, call->request.length))
        return fail("store the script");
    if (private >= 0 && become_verifier(environment, private))
        return -1;
    if (setsid() < 0 || (chdir(WORKDIR) && chdir("/")))
        return fail("enter " WORKDIR);
    write_file("/proc/self/oom_score_adj", "0");
    processes_reset_signals();

    char *path = (char *)shell_path();
    execve(path, (char *[]){basename(path), TOOLS_DIR "/script", NULL}, environment);
    return fail("start %s", path);
}

static int run(struct call *call, int private, size_t output_limit)
{
    if (capture_resize(&captured, output_limit))
        return -1;
    pid_t pid = fork();
    if (pid < 0)
        return fail("start the script");
    if (pid == 0) {
        exec_script(call, private);
        dprintf(output[1], "agentenv: %s\n", failure());
        _exit(127);
    }

    running = pid;
    int64_t deadline = now_ms() + call->request.timeout_ms;
    while (running && now_ms() < deadline && !(events_wait(deadline) & EVENT_HOST))
        continue;
    if (running) {
        processes_kill_below(pid, &(struct process_list){0});
        kill(-pid, SIGKILL);
        running = 0;
        call->reply.flags |= WIRE_TIMED_OUT;
    } else if (WIFSIGNALED(wait_status)) {
        call->reply.flags |= WIRE_SIGNALLED;
        call->reply.status = WTERMSIG(wait_status);
    } else {
        call->reply.status = WEXITSTATUS(wait_status);
    }
    return 0;
}

int script_run(struct call *call)
{
    if (run(call, -1, call->request.reply_limit))
        return -1;
    call->output = capture_take(&captured, &call->reply);
    return 0;
}

int script_verify(struct call *call)
{
    scoped_fd int private = detached_tmpfs();
    if (private < 0)
        return fail("create the verifier's directory");
    if (run(call, private, call->request.reply_limit - WIRE_MAX_REWARD))
        return -1;
    char *text = capture_take(&captured, &call->reply);
    call->output = text;
    call->reply.arg = 0;

    scoped_fd int reward =
        openat(private, "reward", O_RDONLY | O_NONBLOCK | O_NOFOLLOW | O_CLOEXEC);
    if (reward < 0 && errno == ENOENT)
        return 0;
    ssize_t got = read(reward, text + call->reply.length, WIRE_MAX_REWARD);
    call->reply.flags |= WIRE_HAS_REWARD;
    call->reply.arg = (uint64_t)MAX(got, 0);
    call->reply.length += (uint32_t)call->reply.arg;
    return 0;
}
