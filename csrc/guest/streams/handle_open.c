/* Opens a handle: starts its process on pipes or a terminal, or connects its socket. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include "handles.h"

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
        .mark = flags & WIRE_SPAWN_SERVICE ? MARK_SERVICE : MARK_UNIQUE,
    };
    container_align_pids();
    memory_limit_on_request();
    disk_limit_on_request();
    if (!child_spawn(&handle->child, &program))
        return 0;
    if ((errno = failure_errno()) == EAGAIN)
        fail("the machine has reached its max_processes of %u", machine.max_processes);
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
        handles_set_alarm();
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
            handles_close_report(handle);
    }
    return true;
}

int handle_spawn(struct call *call)
{
    struct handle *handle = handles_find(call);
    if (!handle && !(handle = handles_create(call)))
        return -1;
    if (!handle->is_process && start_process(handle, call))
        return handles_give_up(handle);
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

int handle_connect(struct call *call)
{
    struct wire_connect request;
    if (call_read_header(call, &request, sizeof request))
        return -1;
    struct handle *handle = handles_find(call);
    if (!handle) {
        if (!(handle = handles_create(call)))
            return -1;
        scoped_fd int fd =
            socket(request.is_ipv6 ? AF_INET6 : AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
        if (adopt_both_ways(handle, fd))
            return handles_give_up(handle);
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

int handle_resize(struct call *call)
{
    struct wire_size size = {0};
    struct handle *handle = handles_find(call);
    if (!handle || call_read_header(call, &size, sizeof size))
        return -1;
    return set_size(MAX(handle->outputs[0].fd, handle->input.fd), size);
}
