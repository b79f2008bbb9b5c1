/* An env family's driver: a lasting program inside the policy's container that takes the shell's
 * place.
 *
 * It prints a line when it is ready, and then answers each line on its stdin with one on its
 * stdout. At a time-out it gets SIGINT and a moment to answer. One that is lost starts again when
 * needed. */
#include <sys/mman.h>
#include <sys/uio.h>

#include "base/channel.h"
#include "base/clock.h"
#include "base/events.h"
#include "base/grace.h"
#include "base/machine.h"
#include "container/children.h"
#include "container/container.h"
#include "container/profile.h"
#include "rootfs/paths.h"
#include "shell/driver.h"
#include "shell/submission.h"

enum { INTERRUPT_GRACE_MS = 7000, SHORTEST_SEND_MS = 1000, LAST_WORDS = 2048 };

enum outcome { ANSWERED, SILENT, ENDED };

static const struct wire_reply timed_out = {.flags = WIRE_TIMED_OUT, .status = STATUS_TIMED_OUT};

static struct {
    char *command;
    struct child child;
    int socket, log;
    bool is_ready, is_interrupted;
    struct grace grace; /* for its answer to the interruption */
} driver = {.socket = -1, .log = -1};

static struct {
    char *bytes;
    size_t length, limit;
    uint64_t cut;
} line;

/* In a VM the framebuffer is all of /dev/mem, which must stay outside the policy's container. There
 * the driver draws on a canvas, and we copy that. */
static int canvas = -1;
static void *canvas_pixels, *framebuffer_pixels;

static int open_canvas(void)
{
    if (!machine.framebuffer_offset)
        canvas = machine.framebuffer;
    if (!machine.framebuffer_offset || canvas >= 0)
        return 0;
    size_t size = machine.framebuffer_bytes;
    if ((canvas = open_memory("canvas", size)) < 0)
        return fail("create the driver's canvas");
    canvas_pixels = mmap(NULL, size, PROT_READ, MAP_SHARED, canvas, 0);
    framebuffer_pixels = mmap(NULL, size, PROT_WRITE, MAP_SHARED, machine.framebuffer,
                              (off_t)machine.framebuffer_offset);
    return canvas_pixels == MAP_FAILED || framebuffer_pixels == MAP_FAILED
               ? fail("map the framebuffer")
               : 0;
}

/* Its children may hold the socket open. */
static void on_driver_exit(struct child *child)
{
    (void)child;
    shutdown(driver.socket, SHUT_RD);
}

static int spawn(void)
{
    int ends[2];
    if (open_canvas() || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
        return fail("connect to the driver");
    scoped_fd int ours = ends[0], theirs = ends[1];
    close_and_clear(&driver.log);
    driver.log = memfd_create("driver", MFD_CLOEXEC);

    char *environment[MAX_ENVIRONMENT], *user = (char *)profile_user(),
                                        *shell = (char *)profile_shell();
    char *words[] = {"as-user", user, shell, "-c", driver.command, NULL};
    profile_environment(environment);
    if (canvas >= 0)
        environment_export(environment, "AGENTENV_WINDOW_FD=%d", FRAMEBUFFER_FD);
    struct program program = {
        .path = *user ? AS_USER_PATH : shell,
        .words = *user ? words : words + 2,
        .environment = environment,
        .directory = profile_directory(),
        .descriptors = {{theirs, STDIN_FILENO},
                        {theirs, STDOUT_FILENO},
                        {driver.log, STDERR_FILENO},
                        {canvas, FRAMEBUFFER_FD}},
        .place = WITH_POLICY,
        .is_forked = true,
    };
    driver.child.on_exit = on_driver_exit;
    container_align_pids();
    if (child_spawn(&driver.child, &program))
        return -1;
    driver.socket = steal_fd(&ours);
    return 0;
}

/* Its last words take the answer's place. */
static void give_up(void)
{
    child_kill(&driver.child, NULL);
    child_forget(&driver.child);
    close_and_clear(&driver.socket);
    driver.is_ready = driver.is_interrupted = false;
    off_t wanted = (off_t)MIN(line.limit, LAST_WORDS), end = lseek(driver.log, 0, SEEK_END);
    ssize_t got = pread(driver.log, line.bytes, (size_t)wanted, MAX(end - wanted, 0));
    line.length = (size_t)MAX(got, 0);
}

static int begin_line(size_t limit)
{
    if (limit != line.limit) {
        free(line.bytes);
        line.bytes = malloc(limit);
    }
    line.limit = line.bytes ? limit : 0;
    line.cut = line.length = 0;
    return line.bytes ? 0 : fail("make room for the driver's answer");
}

/* Whatever follows the line's end is dropped, so that it can never answer a later action. */
static enum outcome read_some(void)
{
    static char bytes[65536];
    ssize_t got = recv(driver.socket, bytes, sizeof bytes, MSG_DONTWAIT);
    if (got <= 0)
        return got < 0 && errno == EAGAIN ? SILENT : ENDED;
    const char *end = memchr(bytes, '\n', (size_t)got);
    size_t length = (size_t)(end ? end - bytes : got), kept = MIN(length, line.limit - line.length);
    memcpy(line.bytes + line.length, bytes, kept);
    line.length += kept;
    line.cut += length - kept;
    return end ? ANSWERED : SILENT;
}

static enum outcome await_line(int64_t deadline, bool is_interruptible)
{
    int watched = fcntl(driver.socket, F_DUPFD_CLOEXEC, 0);
    enum outcome outcome = events_watch(watched, EVENT_DRIVER) ? ENDED : SILENT;
    while (outcome == SILENT && clock_now() < deadline &&
           !(is_interruptible && channel_is_interrupted()))
        if (events_wait(deadline) & EVENT_DRIVER)
            outcome = read_some();
    events_forget(&watched);
    return outcome;
}

/* SILENT means that the deadline came while it still had some of its grace. */
static enum outcome await_interrupted(int64_t deadline)
{
    enum outcome outcome = SILENT;
    while (outcome == SILENT && clock_now() < deadline) {
        outcome = await_line(driver.grace.next_check, false);
        if (outcome == SILENT && grace_has_run_out(&driver.grace))
            outcome = ENDED;
    }
    driver.is_interrupted = outcome == SILENT;
    return outcome;
}

/* A slow start is not given up, nor a slow interruption: the next action waits on for it. */
static enum outcome await_ready(int64_t deadline)
{
    enum outcome outcome = driver.is_interrupted ? await_interrupted(deadline)
                           : driver.is_ready     ? ANSWERED
                                                 : await_line(deadline, true);
    driver.is_ready |= outcome == ANSWERED;
    line.cut = line.length = 0;
    return outcome;
}

static void reply_with(struct call *call, enum outcome outcome)
{
    if (outcome != ANSWERED) {
        give_up();
        call->reply.flags |= WIRE_SHELL_LOST;
    }
    call->output = line.bytes;
    call->reply.length = (uint32_t)line.length;
    call->reply.arg = line.cut;
}

int driver_start(struct call *call)
{
    driver.command = strdup(call->payload);
    if (!call->request.timeout_ms)
        return 0;
    if (begin_line(call->request.reply_limit) || spawn())
        return -1;
    reply_with(call, await_ready(clock_now() + call->request.timeout_ms));
    return 0;
}

static bool send_line(const struct call *call, int64_t deadline)
{
    int64_t ms = MAX(deadline - clock_now(), SHORTEST_SEND_MS);
    struct timeval timeout = {ms / 1000, ms % 1000 * 1000};
    struct iovec parts[] = {{call->payload, call->request.length}, {"\n", 1}};
    setsockopt(driver.socket, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
    return writev(driver.socket, parts, COUNT(parts)) == (ssize_t)call->request.length + 1;
}

static enum outcome ask(struct call *call, int64_t deadline)
{
    for (int i = 0; i < 16 && recv(driver.socket, line.bytes, line.limit, MSG_DONTWAIT) > 0; i++)
        continue;
    container_align_pids();
    if (!send_line(call, deadline))
        return ENDED;
    enum outcome outcome = await_line(deadline, true);
    if (outcome != SILENT)
        return outcome;
    if (driver.child.pid)
        kill(driver.child.pid, SIGINT);
    call->reply = timed_out;
    driver.grace = grace_begin(driver.child.pid, INTERRUPT_GRACE_MS);
    return await_interrupted(clock_now() + REPLY_SLACK_MS);
}

int driver_drive(struct call *call)
{
    if (!driver.command)
        return fail_with(0, "act: it has no driver");
    if (begin_line(call->request.reply_limit) || (driver.socket < 0 && spawn()))
        return -1;
    int64_t start = clock_now(), deadline = start + call->request.timeout_ms;
    enum outcome outcome = await_ready(deadline);
    if (outcome == ANSWERED)
        outcome = ask(call, deadline);
    if (outcome == SILENT)
        call->reply = timed_out;
    else
        reply_with(call, outcome);
    clock_charge(start);

    if (framebuffer_pixels)
        memcpy(framebuffer_pixels, canvas_pixels, machine.framebuffer_bytes);
    if (submission_answer())
        call->reply.flags |= WIRE_SUBMITTED;
    return 0;
}
