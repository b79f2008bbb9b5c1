/* The table of handles, and the calls on one that is open: exchanges, signals and its release. */
#include "handles.h"

#include <poll.h>
#include <signal.h>

static struct handle *handles[WIRE_MAX_HANDLES];
static size_t count;

size_t handles_count(void)
{
    return count;
}

struct handle *handles_find(const struct call *call)
{
    for (size_t i = 0; i < count; i++)
        if (handles[i]->id == call->request.arg)
            return handles[i];
    errno = ESRCH;
    fail("it is closed");
    return NULL;
}

int call_read_header(const struct call *call, void *header, size_t size)
{
    errno = EBADMSG;
    if (call->request.length < size)
        return fail("read request %u", call->request.op);
    memcpy(header, call->payload, size);
    return 0;
}

static void free_if_unused(struct handle *handle)
{
    if (handle->id || handle->child.pid)
        return;
    input_close(&handle->input);
    for (size_t i = 0; i < count; i++)
        if (handles[i] == handle)
            handles[i] = handles[--count];
    free(handle);
    handles_set_alarm();
}

void handles_close_report(struct handle *handle)
{
    streams_ignore(handle->report_pipe);
    close_and_clear(&handle->report_pipe);
}

static void release(struct handle *handle, bool discards_output)
{
    uint64_t id = handle->id;
    handle->id = 0;
    handles_close_report(handle);
    for (size_t i = 0; i < COUNT(handle->outputs); i++)
        output_close(&handle->outputs[i], discards_output);
    free_if_unused(handle);
    streams_notify(id);
}

static void on_process_exit(struct child *child)
{
    struct handle *handle = (struct handle *)child;
    for (size_t i = 0; handle->ends_at_exit && i < COUNT(handle->outputs); i++)
        output_end_here(&handle->outputs[i]);
    if (handle->id)
        streams_notify(handle->id);
    else
        free_if_unused(handle);
}

struct handle *handles_create(const struct call *call)
{
    errno = EAGAIN;
    struct handle *handle = count < COUNT(handles) ? malloc(sizeof *handle) : NULL;
    if (!handle) {
        fail("a machine has at most %d handles for processes and forwarded connections",
             WIRE_MAX_HANDLES);
        return NULL;
    }
    *handle = (struct handle){.child.on_exit = on_process_exit,
                              .id = call->request.arg,
                              .deadline = NEVER,
                              .waited_before = clock_waited(),
                              .report_pipe = -1,
                              .input.fd = -1,
                              .outputs = {{.fd = -1}, {.fd = -1}}};
    return handles[count++] = handle;
}

/* Releases a handle that could not be opened. */
int handles_give_up(struct handle *handle)
{
    handle->id = 0;
    release(handle, false);
    return -1;
}

/* Returns whether it has all been taken. */
static bool exchange_input(struct handle *handle, const struct wire_exchange *request,
                           struct call *call)
{
    struct input *input = &handle->input;
    size_t length = call->request.length - sizeof *request;
    uint64_t start = request->offsets[WIRE_STDIN];
    input_write(input, start, call->payload + sizeof *request, length);
    bool is_taken = input->offset - start >= length;
    if (is_taken && request->closed & 1 << WIRE_STDIN)
        input_close(input);
    call->reply.arg = input->offset;
    call->reply.flags |= !is_taken && input->fd < 0 ? WIRE_INPUT_BROKEN : 0;
    return is_taken || input->fd < 0;
}

/* Returns whether it has ended. A reply has room for one stream's bytes. */
static bool exchange_output(struct output *output, bool is_stderr, uint64_t offset,
                            struct call *call)
{
    output_advance(output, offset);
    size_t length = call->reply.length ? 0 : MIN(output->length, call->request.reply_limit);
    if (length) {
        call->output = output->chunk;
        call->reply.length = (uint32_t)length;
        call->reply.flags |= is_stderr ? WIRE_IS_STDERR : 0;
    }
    if (output->offset + length < output->end)
        return false;
    call->reply.flags |= is_stderr ? WIRE_STDERR_ENDED : WIRE_STDOUT_ENDED;
    call->reply.flags |= output->was_reset ? WIRE_WAS_RESET : 0;
    return true;
}

static void describe_exit(const struct handle *handle, struct wire_reply *reply)
{
    reply->flags |= WIRE_EXITED | (handle->has_timed_out ? WIRE_TIMED_OUT : 0);
    child_describe_exit(&handle->child, reply);
}

static int await_streams(const struct handle *handle, uint32_t wanted)
{
    if (wanted & 1 << WIRE_STDIN && streams_await(handle->input.fd, POLLOUT, handle->id) < 0)
        return -1;
    for (int stream = WIRE_STDOUT; stream <= WIRE_STDERR; stream++) {
        const struct output *output = &handle->outputs[stream - WIRE_STDOUT];
        if (wanted & 1 << stream && output->offset < output->end &&
            streams_await(output->fd, POLLIN, handle->id) < 0)
            return -1;
    }
    return CALL_PENDING;
}

int handle_exchange(struct call *call)
{
    struct wire_exchange request;
    struct handle *handle = handles_find(call);
    if (!handle || call_read_header(call, &request, sizeof request))
        return -1;
    bool has_taken_input =
        request.wanted & 1 << WIRE_STDIN && exchange_input(handle, &request, call);
    bool has_all_ended = request.wanted != 1 << WIRE_STDIN;
    for (int turn = 0; turn < 2; turn++) {
        bool is_stderr = turn != handle->is_stderrs_turn;
        int stream = is_stderr ? WIRE_STDERR : WIRE_STDOUT;
        struct output *output = &handle->outputs[is_stderr];
        if (request.closed & 1 << stream)
            output_close(output, false);
        if (request.wanted & 1 << stream)
            has_all_ended &= exchange_output(output, is_stderr, request.offsets[stream], call);
    }
    if (request.closed) /* Another call may wait for that stream. */
        streams_notify(handle->id);
    call->reply.flags |= submission_answer() ? WIRE_SUBMITTED : 0;
    if (call->reply.length) /* so that one cannot starve the other */
        handle->is_stderrs_turn = !(call->reply.flags & WIRE_IS_STDERR);
    if (request.wanted & 1 << WIRE_EXIT && handle->child.pid) {
        has_all_ended = false;
    } else if (request.wanted & 1 << WIRE_EXIT) {
        describe_exit(handle, &call->reply);
    }
    return call->reply.length || has_taken_input || has_all_ended
               ? 0
               : await_streams(handle, request.wanted);
}

int handle_signal(struct call *call)
{
    struct wire_signal request;
    struct handle *handle = handles_find(call);
    if (!handle || call_read_header(call, &request, sizeof request))
        return -1;
    if (request.serial == handle->last_signal)
        return 0;
    handle->last_signal = request.serial;
    if (request.number == SIGKILL)
        child_kill(&handle->child, NULL);
    else if (handle->child.pid && kill(handle->child.pid, (int)request.number))
        return fail("send signal %u", request.number);
    return 0;
}

int handle_inherit(struct call *call)
{
    struct handle *handle = handles_find(call);
    if (!handle)
        return -1;
    handle->last_signal = 0;
    handle->offsets[WIRE_STDIN] = handle->input.offset;
    for (size_t i = 0; i < COUNT(handle->outputs); i++)
        handle->offsets[WIRE_STDOUT + i] = handle->outputs[i].offset;
    call->output = handle->offsets;
    call->reply.length = (uint32_t)MIN(sizeof handle->offsets, call->request.reply_limit);
    return 0;
}

int handle_waited(struct call *call)
{
    struct handle *handle = handles_find(call);
    if (!handle)
        return -1;
    call->reply.arg = (uint64_t)(clock_waited() - handle->waited_before);
    return 0;
}

/* Its process, or a child of that which still holds its output. */
static bool is_running(const struct handle *handle)
{
    return handle->child.pid || (handle->is_process && (output_has_writer(&handle->outputs[0]) ||
                                                        output_has_writer(&handle->outputs[1])));
}

int handle_release(struct call *call)
{
    struct handle *handle = handles_find(call);
    if (!handle)
        return 0;
    handle_waited(call);
    if (!handle->child.pid)
        describe_exit(handle, &call->reply);
    if (call->request.op == WIRE_END && is_running(handle)) {
        child_kill(&handle->child, NULL);
        child_forget(&handle->child);
    }
    input_close(&handle->input);
    release(handle, handle->is_process && !handle->has_terminal);
    return 0;
}

/* These go backwards, since a handle that is freed gives its place to the last. */

void handles_poll_exits(void)
{
    for (size_t i = count; i--;)
        child_poll(&handles[i]->child);
}

/* In a clone, whose host has none of them. Their input stays open, so that they carry on. */
void handles_abandon(void)
{
    for (size_t i = count; i--;)
        if (!handles[i]->is_inheritable)
            release(handles[i], handles[i]->is_process);
}

static void check_timeouts(void)
{
    handles_poll_exits(); /* One that has finished has not timed out. */
    for (size_t i = 0; i < count && !processes_are_frozen(); i++) {
        struct handle *handle = handles[i];
        if (handle->deadline <= clock_now()) {
            handle->deadline = NEVER;
            handle->has_timed_out = handle->child.pid;
            if (is_running(handle))
                child_kill(&handle->child, NULL);
        }
    }
    handles_set_alarm();
}

void handles_set_alarm(void)
{
    int64_t next = NEVER;
    for (size_t i = 0; i < count && !processes_are_frozen(); i++)
        next = MIN(next, handles[i]->deadline);
    clock_set_alarm(next, check_timeouts);
}

void handles_postpone_timeouts(int64_t ms)
{
    for (size_t i = 0; i < count; i++)
        if (handles[i]->deadline != NEVER)
            handles[i]->deadline += ms;
    handles_set_alarm();
}
