/* The processes and TCP connections that the host holds, each by a handle, and the calls on them.
 */
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "base/machine.h"
#include "container/children.h"
#include "container/container.h"
#include "container/disk_limit.h"
#include "container/enter.h"
#include "container/memory_limit.h"
#include "container/profile.h"
#include "rootfs/root.h"
#include "shell/submission.h"
#include "sidecars/sidecar.h"
#include "streams/handles.h"
#include "streams/stream.h"
#include "streams/stream_server.h"

enum { EXIT_POLL_MS = 10 };

struct handle {
    struct child child; /* first, so that it leads back here */
    uint64_t id;        /* 0 once it is released. It then lasts until its process exits. */
    bool is_process, has_terminal, ends_at_exit, is_inheritable, has_timed_out, is_stderrs_turn;
    int64_t deadline, waited_before; /* by the machine's clock */
    uint32_t last_signal;
    int report_pipe;
    struct enter_report report;
    size_t report_length;
    uint64_t offsets[3]; /* the reply to WIRE_INHERIT */
    struct input input;
    struct output outputs[2];
};

static struct handle *handles[WIRE_MAX_HANDLES];
static size_t count;
static int64_t paused_at; /* or 0 */

size_t handles_count(void)
{
    return count;
}

static struct handle *find(const struct call *call)
{
    for (size_t i = 0; i < count; i++)
        if (handles[i]->id == call->request.arg)
            return handles[i];
    fail_with(ESRCH, "it is closed");
    return NULL;
}

static void check_timeouts(void);

/* After a deadline has changed. */
static void set_alarm(void)
{
    int64_t next = NEVER;
    for (size_t i = 0; i < count && !paused_at; i++)
        next = MIN(next, handles[i]->deadline);
    clock_set_alarm(next, check_timeouts);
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
    set_alarm();
}

static void close_report(struct handle *handle)
{
    streams_ignore(handle->report_pipe);
    close_and_clear(&handle->report_pipe);
}

static void release(struct handle *handle, bool discards_output)
{
    uint64_t id = handle->id;
    handle->id = 0;
    close_report(handle);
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

static struct handle *create(const struct call *call)
{
    struct handle *handle = count < COUNT(handles) ? malloc(sizeof *handle) : NULL;
    if (!handle) {
        fail_with(EAGAIN,
                  "a machine has at most %d handles for processes and forwarded connections",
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
static int give_up(struct handle *handle)
{
    handle->id = 0;
    release(handle, false);
    return -1;
}

/* Takes our end of a stream, which may be a failed call's -1. Returns its new number. */
static int adopt(int end)
{
    scoped_fd int fd = move_to_spare_fd(end);
    if (fd < 0 || fcntl(fd, F_SETFL, O_NONBLOCK))
        return fail("open a stream");
    return steal_fd(&fd);
}

/* For a terminal or a socket, which is both. */
static int adopt_both_ways(struct handle *handle, int fd)
{
    handle->input.fd = adopt(fcntl(fd, F_DUPFD_CLOEXEC, 0));
    output_open(&handle->outputs[0], adopt(fcntl(fd, F_DUPFD_CLOEXEC, 0)));
    return handle->input.fd < 0 || handle->outputs[0].fd < 0 ? -1 : 0;
}

/* Returns our end. */
static int open_pipe(bool is_input, int *its_end)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC))
        return fail("pipe");
    fchmod(ends[0], is_input ? 0644 : 0622); /* so that any user can open /dev/stdout */
    *its_end = ends[!is_input];
    return adopt(ends[is_input]);
}

static int open_pipes(struct handle *handle, uint32_t flags, int its_ends[3])
{
    if (flags & WIRE_SPAWN_NO_INPUT) {
        if ((its_ends[0] = open("/dev/null", O_RDONLY | O_CLOEXEC)) < 0)
            return fail("open /dev/null");
    } else if ((handle->input.fd = open_pipe(true, &its_ends[0])) < 0) {
        return -1;
    }
    for (size_t i = 0; i < COUNT(handle->outputs); i++) {
        output_open(&handle->outputs[i], open_pipe(false, &its_ends[i + 1]));
        if (handle->outputs[i].fd < 0)
            return -1;
    }
    return 0;
}

static int set_size(int terminal, struct wire_size size)
{
    struct winsize window = {.ws_row = size.rows, .ws_col = size.columns};
    return ioctl(terminal, TIOCSWINSZ, &window) ? fail("resize the terminal") : 0;
}

static int open_terminal(struct handle *handle, struct wire_size size, int its_ends[3])
{
    const int flags = O_RDWR | O_NOCTTY | O_CLOEXEC;
    scoped_fd int terminal = open("/dev/ptmx", flags);
    if (terminal < 0 || unlockpt(terminal))
        return fail("open a terminal, of which a machine has " QUOTE(MAX_TERMINALS));
    for (int i = 0; i < 3; i++)
        if ((its_ends[i] = ioctl(terminal, TIOCGPTPEER, flags)) < 0)
            return fail("open the terminal");
    return set_size(terminal, size) || adopt_both_ways(handle, terminal) ? -1 : 0;
}

static int start_child(struct handle *handle, const struct call *call, uint32_t flags,
                       const int its_ends[3])
{
    scoped_fd int report = -1;
    if ((handle->report_pipe = open_pipe(false, &report)) < 0)
        return -1;
    char *environment[MAX_ENVIRONMENT];
    profile_environment(environment);
    struct program program = {
        .call = call,
        .environment = environment,
        .directory = profile_directory(),
        .descriptors = {{its_ends[0], STDIN_FILENO},
                        {its_ends[1], STDOUT_FILENO},
                        {its_ends[2], STDERR_FILENO},
                        {report, ENTER_REPORT_FD}},
        .place = WITH_POLICY,
        .is_forked = true,
        .reports = true,
        .mark = flags & WIRE_SPAWN_SERVICE ? MARK_SERVICE : MARK_UNIQUE,
    };
    container_align_pids();
    memory_limit_on_request();
    disk_limit_on_request();
    uint32_t sidecar = flags >> WIRE_SPAWN_SIDECAR_SHIFT;
    if (!(sidecar ? sidecar_spawn(sidecar, &handle->child, &program)
                  : child_spawn(&handle->child, &program)))
        return 0;
    if (failure_errno() == EAGAIN)
        fail_with(EAGAIN, "the machine has reached its max_processes of %u", machine.max_processes);
    return -1;
}

static int start_process(struct handle *handle, const struct call *call)
{
    struct wire_spawn request;
    if (call_read_header(call, &request, sizeof request))
        return -1;
    int its_ends[3] = {-1, -1, -1};
    bool has_failed = (request.terminal.rows ? open_terminal(handle, request.terminal, its_ends)
                                             : open_pipes(handle, request.flags, its_ends)) ||
                      start_child(handle, call, request.flags, its_ends);
    for (size_t i = 0; i < COUNT(its_ends); i++)
        close_and_clear(&its_ends[i]);
    if (has_failed)
        return -1;
    handle->is_process = true;
    handle->has_terminal = request.terminal.rows;
    handle->ends_at_exit = request.flags & WIRE_SPAWN_ENDS_AT_EXIT;
    handle->is_inheritable = request.flags & WIRE_SPAWN_INHERITABLE;
    if (request.timeout_ms) {
        handle->deadline = clock_now() + request.timeout_ms;
        set_alarm();
    }
    return 0;
}

/* The pipe closes at the exec. */
static bool has_whole_report(struct handle *handle)
{
    while (handle->report_pipe >= 0) {
        ssize_t got = read(handle->report_pipe, (char *)&handle->report + handle->report_length,
                           sizeof handle->report - handle->report_length);
        if (got < 0 && errno == EAGAIN)
            return false;
        if (got > 0)
            handle->report_length += (size_t)got;
        else
            close_report(handle);
    }
    return true;
}

static int handle_spawn(struct call *call)
{
    struct handle *handle = find(call);
    if (!handle && !(handle = create(call)))
        return -1;
    if (!handle->is_process && start_process(handle, call))
        return give_up(handle);
    if (!has_whole_report(handle))
        return streams_await(handle->report_pipe, POLLIN, handle->id);
    if (handle->report_length == sizeof handle->report) {
        int length = (int)strnlen(handle->report.text, sizeof handle->report.text);
        call->output = handle->report.text;
        call->reply = (struct wire_reply){.flags = WIRE_FAILED, .status = handle->report.error};
        call->reply.length = (uint32_t)MIN((uint64_t)length, call->request.reply_limit);
    } else { /* One that was killed before it could speak has an exit to report. */
        call->reply.status = handle->report.pid;
    }
    return 0;
}

static int handle_connect(struct call *call)
{
    struct wire_connect request;
    if (call_read_header(call, &request, sizeof request))
        return -1;
    struct handle *handle = find(call);
    if (!handle) {
        if (!(handle = create(call)))
            return -1;
        scoped_fd int fd =
            socket(request.is_ipv6 ? AF_INET6 : AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
        if (adopt_both_ways(handle, fd))
            return give_up(handle);
    }
    struct sockaddr_in four = {.sin_family = AF_INET,
                               .sin_port = htons(request.port),
                               .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr_in6 six = {.sin6_family = AF_INET6,
                               .sin6_port = htons(request.port),
                               .sin6_addr = IN6ADDR_LOOPBACK_INIT};
    /* Each further call tells how far the first has got. */
    int fd = handle->input.fd;
    if (!(request.is_ipv6 ? connect(fd, (struct sockaddr *)&six, sizeof six)
                          : connect(fd, (struct sockaddr *)&four, sizeof four)) ||
        errno == EISCONN)
        return 0;
    if (errno == EINPROGRESS || errno == EALREADY)
        return streams_await(fd, POLLOUT, handle->id);
    return fail("connect to port %u", request.port);
}

static int handle_resize(struct call *call)
{
    struct wire_size size = {0};
    struct handle *handle = find(call);
    if (!handle || call_read_header(call, &size, sizeof size))
        return -1;
    return set_size(MAX(handle->outputs[0].fd, handle->input.fd), size);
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

static int handle_exchange(struct call *call)
{
    struct wire_exchange request;
    struct handle *handle = find(call);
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

static int handle_signal(struct call *call)
{
    struct wire_signal request;
    struct handle *handle = find(call);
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

static int handle_inherit(struct call *call)
{
    struct handle *handle = find(call);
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

static int handle_waited(struct call *call)
{
    struct handle *handle = find(call);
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

static int handle_release(struct call *call)
{
    struct handle *handle = find(call);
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

static void poll_exits(void)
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
    poll_exits(); /* One that has finished has not timed out. */
    for (size_t i = 0; i < count && !paused_at; i++) {
        struct handle *handle = handles[i];
        if (handle->deadline <= clock_now()) {
            handle->deadline = NEVER;
            handle->has_timed_out = handle->child.pid;
            if (is_running(handle))
                child_kill(&handle->child, NULL);
        }
    }
    set_alarm();
}

void handles_pause_timeouts(void)
{
    paused_at = paused_at ? paused_at : clock_now();
}

void handles_resume_timeouts(void)
{
    int64_t ms = paused_at ? clock_now() - paused_at : 0;
    for (size_t i = 0; i < count; i++)
        if (handles[i]->deadline != NEVER)
            handles[i]->deadline += ms;
    paused_at = 0;
    set_alarm();
}

static int (*const handlers[])(struct call *) = {
    [WIRE_SPAWN] = handle_spawn,       [WIRE_CONNECT] = handle_connect,
    [WIRE_EXCHANGE] = handle_exchange, [WIRE_SIGNAL] = handle_signal,
    [WIRE_RESIZE] = handle_resize,     [WIRE_RELEASE] = handle_release,
    [WIRE_END] = handle_release,       [WIRE_INHERIT] = handle_inherit,
    [WIRE_WAITED] = handle_waited,
};

int handles_answer(struct call *call)
{
    uint32_t op = call->request.op;
    bool is_known = op < COUNT(handlers) && handlers[op] && call->request.arg >> 63;
    return is_known ? handlers[op](call) : fail_with(ENOSYS, "request %u", op);
}

/* While the host's channel is in the middle of a message, whose bytes other events would change. */
void handles_serve_until(int fd, short event)
{
    for (;;) {
        int sleep_ms = clock_sleep_ms(NEVER);
        if (streams_serve_once(fd, event, count ? EXIT_POLL_MS : sleep_ms))
            return;
        poll_exits();
        clock_update(false);
    }
}
