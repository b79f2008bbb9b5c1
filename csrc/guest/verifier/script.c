/* Runs a task's set-up, services and verifier outside the policy's container, each in a shell of
 * its own. */
#include <inttypes.h>
#include <sys/mman.h>

#include "../../preload/protocol.h"
#include "base/capture.h"
#include "base/channel.h"
#include "base/clock.h"
#include "base/discard.h"
#include "base/events.h"
#include "base/machine.h"
#include "container/children.h"
#include "container/container.h"
#include "container/profile.h"
#include "network/origin.h"
#include "rootfs/paths.h"
#include "shell/shell.h"
#include "verifier/pristine.h"
#include "verifier/script.h"
#include "verifier/verifier.h"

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

/* The servers that a script starts must not get SIGPIPE later. */
static void retire_output(void)
{
    close_and_clear(&output[1]);
    events_ignore(output[0]);
    discard_output(steal_fd(&output[0]));
}

static int enter_pristine(char **environment)
{
    pristine_set_path(environment);
    return pristine_enter();
}

static int enter_pristine_as_verifier(char **environment)
{
    return pristine_enter() || verifier_become(environment) ? -1 : 0;
}

/* One that `is_isolated` gets the system as the episode started with it. */
static int start(struct child *script, const struct call *call, bool is_isolated)
{
    bool is_service = call->request.op == WIRE_SERVICE;
    char *environment[MAX_ENVIRONMENT];
    char *path = (char *)(is_isolated ? pristine_shell() : profile_shell());
    int (*prepare)(char **) = is_isolated ? enter_pristine : NULL;
    if (call->request.op == WIRE_VERIFY)
        prepare = is_isolated ? enter_pristine_as_verifier : verifier_become;
    profile_environment(environment);
    if (is_service && container_open_for_services())
        return -1;
    if (!is_service)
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
    return child_spawn(script, &(struct program){
                                   .path = path,
                                   .words = (char *[]){basename(path), SCRIPT_PATH, NULL},
                                   .environment = environment,
                                   .directory = profile_directory(),
                                   .descriptors = {{nothing, STDIN_FILENO},
                                                   {output[1], STDOUT_FILENO},
                                                   {output[1], STDERR_FILENO},
                                                   {text, SCRIPT_FD},
                                                   {machine.framebuffer, FRAMEBUFFER_FD}},
                                   .place = is_service ? WITH_SERVICES : OUTSIDE,
                                   .is_forked = is_isolated,
                                   .mark = is_service ? MARK_SERVICE : MARK_UNIQUE,
                                   .prepare = prepare,
                               });
}

static int run_to_end(struct call *call, bool is_isolated)
{
    struct child script = {0};
    if (start(&script, call, is_isolated))
        return -1;
    int64_t deadline = clock_now() + call->request.timeout_ms;
    origin_note_script(&script,
                       call->request.op == WIRE_VERIFY ? WIRE_FROM_VERIFIER : WIRE_FROM_SCRIPT);
    while (script.pid && clock_now() < deadline && !channel_is_interrupted())
        events_wait(deadline);
    origin_note_script(NULL, WIRE_FROM_POLICY);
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

static int run(struct call *call, size_t output_limit, bool is_isolated)
{
    bool has_failed = capture_resize(&captured, output_limit) ||
                      events_open_output(output, EVENT_SCRIPT_OUTPUT) ||
                      run_to_end(call, is_isolated);
    retire_output();
    container_note_script();
    return has_failed ? -1 : 0;
}

int script_run(struct call *call)
{
    /* The set-up of a task's next step has every power, and must not run the policy's bash. */
    if (run(call, call->request.reply_limit,
            call->request.op == WIRE_SCRIPT && pristine_withholds()))
        return -1;
    call->output = capture_take(&captured, &call->reply);
    return 0;
}

int script_verify(struct call *call)
{
    container_share_namespaces();
    if (verifier_open() || profile_share())
        return -1;
    /* Where the policy has changed no tool and has nothing running, the live system will do. */
    bool is_guarded = pristine_open();
    pid_t stopped = is_guarded ? shell_pid() : 0;
    if (stopped)
        kill(stopped, SIGSTOP);
    bool is_isolated = is_guarded && pristine_is_needed();
    if (stopped && is_isolated)
        kill(stopped, SIGCONT);
    int result = run(call, call->request.reply_limit - WIRE_MAX_REWARD, is_isolated);
    if (stopped && stopped == shell_pid())
        kill(stopped, SIGCONT);
    if (result)
        return -1;
    char *text = capture_take(&captured, &call->reply);
    verifier_close(&call->reply, text);
    call->output = text;
    return 0;
}
