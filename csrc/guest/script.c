/* Runs a task's set-up, services and verifier outside the policy's container, each in a shell of
 * its own. */
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "agent.h"

static int output[2] = {-1, -1};
static struct capture captured;

static void on_output(void)
{
    capture_drain(&captured, output[0]);
}

void script_open(void)
{
    events_subscribe(EVENT_SCRIPT_OUTPUT, on_output);
}

static int open_output(void)
{
    if (pipe2(output, O_CLOEXEC) || fcntl(output[0], F_SETFL, O_NONBLOCK))
        return fail("pipe");
    fchmod(output[1], 0622); /* so that any user can open /dev/stdout */
    return events_watch(output[0], EVENT_SCRIPT_OUTPUT);
}

/* The servers that a script starts must not get SIGPIPE later. */
static void retire_output(void)
{
    close_and_clear(&output[1]);
    events_ignore(output[0]);
    discard_output(steal_fd(&output[0]));
}

static int start(struct child *script, const struct call *call)
{
    char *environment[MAX_ENVIRONMENT], *path = (char *)shell_path();
    profile_environment(environment);
    if (call->request.op != WIRE_SERVICE)
        environment_export(environment, "AGENTENV_SEED=%" PRIu64, call->request.arg);
    if (machine.framebuffer >= 0) {
        environment_export(environment, "AGENTENV_WINDOW_FD=%d", FRAMEBUFFER_FD);
        environment_export(environment, "AGENTENV_WINDOW_OFFSET=%" PRIu64,
                           machine.framebuffer_offset);
    }
    scoped_fd int text = memfd_create("script", MFD_CLOEXEC),
                  nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (text < 0 || nothing < 0 || write_all(text, call->payload, call->request.length))
        return fail("store the script");
    return child_spawn(script,
                       &(struct program){
                           .path = path,
                           .words = (char *[]){basename(path), SCRIPT_PATH, NULL},
                           .environment = environment,
                           .directory = profile_directory(),
                           .descriptors = {{nothing, STDIN_FILENO},
                                           {output[1], STDOUT_FILENO},
                                           {output[1], STDERR_FILENO},
                                           {text, SCRIPT_FD},
                                           {machine.framebuffer, FRAMEBUFFER_FD}},
                           .mark = call->request.op == WIRE_SERVICE ? MARK_SERVICE : MARK_UNIQUE,
                           .prepare = call->request.op == WIRE_VERIFY ? verifier_become : NULL,
                       });
}

static int run_to_end(struct call *call)
{
    struct child script = {0};
    if (start(&script, call))
        return -1;
    int64_t deadline = now_ms() + call->request.timeout_ms;
    while (script.pid && now_ms() < deadline && !server_is_interrupted())
        events_wait(deadline);
    if (script.pid) {
        child_kill(&script, NULL);
        child_forget(&script);
        call->reply.flags |= WIRE_TIMED_OUT;
    } else {
        on_output();
        child_describe_exit(&script, &call->reply);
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
