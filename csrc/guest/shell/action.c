/* The requests that the lasting shell answers. */
#include <stdio.h>

#include "../../preload/protocol.h"
#include "base/capture.h"
#include "base/clock.h"
#include "container/children.h"
#include "container/container.h"
#include "rootfs/network.h"
#include "shell/action.h"
#include "shell/delivery.h"
#include "shell/shell.h"
#include "shell/submission.h"

enum { STATUS_REFUSED = 2, DEFAULT_OUTPUT = 16384, QUERY_TIMEOUT_MS = 30000 };

#define NOT_RUN "agentenv: the action was not run: "

static struct capture captured;

int action_open(void)
{
    return capture_resize(&captured, DEFAULT_OUTPUT) || shell_open(&captured) ? -1 : 0;
}

/* The shell starts after its paths are read-only, or /proc/$$/exe would lead round them. */
int action_restart(struct call *call)
{
    bool reads_startup_files = !(call->request.arg & WIRE_START_NO_STARTUP_FILES);
    int64_t deadline = clock_now() + call->request.timeout_ms;
    /* A reset replaces only an unused shell, and need not wait for its end. */
    bool was_in_use = container_exists() && !container_is_idle();
    shell_kill();
    shell_take_loss();
    host_name_publish(); /* A task's files may have replaced /etc/hosts. */
    bool has_bad_path = false;
    if (container_build(call->payload, call->request.length, &has_bad_path)) {
        call->reply.flags = has_bad_path ? WIRE_BAD_PATH : 0;
        return -1;
    }
    if (was_in_use)
        children_await_killed();
    if (shell_start(reads_startup_files) || shell_await_idle(deadline))
        return -1;
    if (reads_startup_files && !shell_has_read_startup_files())
        call->reply.flags = WIRE_SHELL_LOST;
    return 0;
}

/* An earlier action can leave a shell that prompts, but reads nothing. A new one then takes over.
 */
static enum shell_outcome execute(const char *action, size_t length, int64_t timeout_ms,
                                  bool is_policys)
{
    int64_t limit = clock_now() + timeout_ms, latest = limit + REPLY_SLACK_MS / 2;
    enum shell_outcome outcome = SHELL_SKIPPED;
    for (int shells = 0; shells < 2 && outcome == SHELL_SKIPPED; shells++) {
        if (shell_await_idle(latest))
            return SHELL_FAILED;
        if (is_policys)
            container_align_pids();
        outcome = shell_execute(action, length, MIN(clock_now() + timeout_ms, latest), is_policys,
                                limit + REPLY_SLACK_MS);
    }
    return outcome;
}

/* Runs lines of our own, and keeps `$?`. Their output replaces them in the action's file. */
static int run_quietly(const char *lines, int64_t timeout_ms)
{
    scoped_memory char *action = NULL;
    int length =
        asprintf(&action, "{ %s\nreturn %d; } >|" ACTION_PATH " 2>&-", lines, shell_status());
    if (length < 0)
        return fail("store the action");
    enum shell_outcome outcome = execute(action, (size_t)length, timeout_ms, false);
    if (outcome == SHELL_FAILED)
        return -1;
    return outcome == SHELL_FINISHED && shell_pid() ? 0 : fail_with(0, "ask the shell");
}

/* A DEBUG trap can let the shell read an action, and then skip each of its commands. */
static void replace_shell_if_it_skips(int64_t timeout_ms)
{
    char said[4096] = "";
    if (!shell_may_skip_commands() || run_quietly("\\builtin echo $'\\6'", timeout_ms))
        return;
    if (delivery_read_file(said, sizeof said - 1) < 0 || !strchr(said, '\6'))
        shell_kill();
}

static void add_note(const char *note)
{
    capture_add(&captured, note, strlen(note));
}

static int run(struct call *call)
{
    replace_shell_if_it_skips(REPLY_SLACK_MS / 4);
    enum shell_outcome outcome =
        execute(call->payload, call->request.length, call->request.timeout_ms, true);
    if (outcome == SHELL_NOT_IN_TIME)
        add_note(NOT_RUN "its time ran out before the shell began it\n");
    if (outcome == SHELL_SKIPPED)
        add_note(NOT_RUN "a new shell did not begin it either\n");
    call->reply.status = outcome == SHELL_FINISHED ? shell_status() : STATUS_TIMED_OUT;
    call->reply.flags = outcome == SHELL_FINISHED ? 0 : WIRE_TIMED_OUT;
    return outcome == SHELL_FAILED ? -1 : 0;
}

static const char *reason_to_refuse(const struct call *call)
{
    if (call->request.length > WIRE_MAX_ACTION)
        return NOT_RUN "it is longer than 2 MiB\n";
    if (strlen(call->payload) < call->request.length)
        return NOT_RUN "it holds a NUL byte\n";
    return NULL;
}

int action_run(struct call *call)
{
    if (capture_resize(&captured, call->request.reply_limit))
        return -1;
    const char *refusal = reason_to_refuse(call);
    if (refusal) {
        add_note(refusal);
        call->reply.status = STATUS_REFUSED;
    } else if (run(call)) {
        return -1;
    }

    if (shell_take_loss())
        call->reply.flags |= WIRE_SHELL_LOST;
    if (submission_answer())
        call->reply.flags |= WIRE_SUBMITTED;
    call->output = capture_take(&captured, &call->reply);
    return 0;
}

int action_run_quietly(const char *lines)
{
    return run_quietly(lines, QUERY_TIMEOUT_MS);
}

int action_query(struct call *call)
{
    static char answer[WIRE_MAX_ACTION];
    if (action_run_quietly(call->payload))
        return -1;
    ssize_t got = delivery_read_file(answer, MIN(sizeof answer, call->request.reply_limit));
    if (got < 0)
        return fail("ask the shell");
    call->output = answer;
    call->reply.length = (uint32_t)got;
    return 0;
}
