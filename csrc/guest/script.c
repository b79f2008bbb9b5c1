/* Runs a task's set-up, services and verifier outside the policy's container, each in a shell of
 * its own. */
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "agent.h"

static int output[2] = {-1, -1};
static int strays = -1; /* an epoll of the pipes that earlier scripts' background jobs still hold */
static struct capture captured;
static pid_t running;
static int wait_status;

static int open_output(void)
{
    if (pipe2(output, O_CLOEXEC) || fcntl(output[0], F_SETFL, O_NONBLOCK))
        return fail("pipe");
    fchmod(output[1], 0622); /* so that any user can open /dev/stdout */
    return events_watch(output[0], EVENT_SCRIPT_OUTPUT);
}

/* The servers that a script starts must not get SIGPIPE later, so their output is drained. */
static void retire_output(void)
{
    close_and_clear(&output[1]);
    int fd = fcntl(output[0], F_DUPFD_CLOEXEC, FIRST_SPARE_FD);
    events_forget(&output[0]);
    if (epoll_ctl(strays, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.fd = fd}}))
        close_and_clear(&fd);
}

static void on_output(void)
{
    capture_drain(running ? &captured : NULL, output[0]);
}

static void on_stray_output(void)
{
    struct epoll_event ready;
    if (epoll_wait(strays, &ready, 1, 0) != 1)
        return;
    if (ready.events & EPOLLIN) {
        capture_drain(NULL, ready.data.fd);
    } else {
        epoll_ctl(strays, EPOLL_CTL_DEL, ready.data.fd, NULL);
        close(ready.data.fd);
    }
}

static void on_child_exit(pid_t pid, int status)
{
    if (pid != running)
        return;
    on_output();
    wait_status = status;
    running = 0;
}

int script_open(void)
{
    events_subscribe(EVENT_SCRIPT_OUTPUT, on_output);
    events_subscribe(EVENT_STRAY_OUTPUT, on_stray_output);
    events_subscribe_to_exits(on_child_exit);
    strays = epoll_create1(EPOLL_CLOEXEC);
    return events_watch(strays, EVENT_STRAY_OUTPUT);
}

static int exec_script(const struct call *call)
{
    char *environment[MAX_ENVIRONMENT];
    profile_environment(environment);
    if (call->request.op == WIRE_SERVICE)
        processes_mark_as_service();
    else
        environment_export(environment, "AGENTENV_SEED=%" PRIu64, call->request.arg);
    if (machine.framebuffer >= 0 && dup2(machine.framebuffer, FRAMEBUFFER_FD) >= 0) {
        environment_export(environment, "AGENTENV_WINDOW_FD=%d", FRAMEBUFFER_FD);
        environment_export(environment, "AGENTENV_WINDOW_OFFSET=%" PRIu64,
                           machine.framebuffer_offset);
    }

    int text = memfd_create("script", MFD_CLOEXEC),
        nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (dup2(output[1], 1) < 0 || dup2(output[1], 2) < 0 || dup2(nothing, 0) < 0 ||
        dup2(text, SCRIPT_FD) < 0 || write_all(text, call->payload, call->request.length))
        return fail("store the script");
    if (call->request.op == WIRE_VERIFY && verifier_become(environment))
        return -1;
    if (setsid() < 0 || (chdir(profile_directory()) && chdir("/")))
        return fail("enter %s", profile_directory());
    write_file("/proc/self/oom_score_adj", "0");
    processes_reset_signals();

    char *path = (char *)shell_path();
    execve(path, (char *[]){basename(path), SCRIPT_PATH, NULL}, environment);
    return fail("start %s", path);
}

static pid_t spawn(const struct call *call)
{
    pid_t pid = vfork();
    if (pid == 0) {
        exec_script(call);
        dprintf(output[1], "agentenv: %s\n", failure());
        _exit(127);
    }
    return pid;
}

static int run_to_end(struct call *call)
{
    pid_t pid = spawn(call);
    if (pid < 0)
        return fail("start the script");

    running = pid;
    int64_t deadline = now_ms() + call->request.timeout_ms;
    while (running && now_ms() < deadline && !server_is_interrupted())
        events_wait(deadline);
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

static int run(struct call *call, size_t output_limit)
{
    if (machine.refuses_scripts) {
        errno = EPERM;
        return fail("run a script on a machine that was started for none");
    }
    int result = capture_resize(&captured, output_limit) || open_output() ? -1 : run_to_end(call);
    retire_output();
    pids_note_script();
    return result;
}

int script_run(struct call *call)
{
    if (run(call, call->request.reply_limit))
        return -1;
    call->output = capture_take(&captured, &call->reply);
    return 0;
}

int script_verify(struct call *call)
{
    container_bequeath();
    if (verifier_open() || profile_bequeath() ||
        run(call, call->request.reply_limit - WIRE_MAX_REWARD))
        return -1;
    char *text = capture_take(&captured, &call->reply);
    verifier_close(&call->reply, text);
    call->output = text;
    return 0;
}
