/* Gets an action to the shell, and tells afterwards whether the shell took it.
 *
 * An action can go into a memory file, which a fixed line on stdin sources. Where bash can load our
 * builtin, such an action starts the loop in preload/loop.c, which reads later ones from a pipe.
 *
 * The prompts come on a pipe of their own, so that no output can pass for one.
 * A prompt is "\036STATUS LAST_JOB FLAGS\037", or from the loop "\036>STATUS\037". A mark that we
 * had the shell echo is "\036#NUMBER\037". All else on the pipe is the shell's chatter. */
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include "../../preload/protocol.h"
#include "base/events.h"
#include "shell/delivery.h"

#define SOURCE_ACTION "\\command . " ACTION_PATH

/* The shell undoes these redirections afterwards, and with them any `exec >&-`. */
static const char trigger[] = SOURCE_ACTION " </dev/null 2>&1 >&2\n";
/* BusyBox prints its prompts to stdout, so its output waits on the descriptor of bash's loop. */
static const char busybox_trigger[] = SOURCE_ACTION " </dev/null >&247 2>&247 247>&-\n";
const char *delivery_trigger;

/* It takes the status to keep if there is no such builtin. */
#define ENTER_LOOP                                                                                 \
    "\\builtin " LOOP_BUILTIN " 2>&- || { \\command exec 246>&- 247<&-; \\builtin return %d; }\n"
_Static_assert(LOOP_PROMPTS_FD == 246 && LOOP_ACTIONS_FD == 247, "the lines above name them");

static int file = -1, loop[2] = {-1, -1};
static bool has_loop;                      /* as far as we know */
static bool by_loop, by_file, was_in_loop; /* of the last action */

int delivery_open(struct shell_start *start)
{
    close_and_clear(&file);
    close_and_clear(&loop[0]);
    close_and_clear(&loop[1]);
    if ((file = memfd_create("action", MFD_CLOEXEC)) < 0 || pipe2(loop, O_CLOEXEC) ||
        fcntl(loop[1], F_SETFL, O_NONBLOCK))
        return fail("create the shell's files");
    start->action_file = file;
    start->loop = loop[0];
    return 0;
}

/* The file's access time tells afterwards whether the shell read it. */
static int store(const char *action, size_t length)
{
    const struct timespec never_read[] = {{0}, {.tv_nsec = UTIME_OMIT}};
    if (pwrite(file, action, length, 0) != (ssize_t)length || ftruncate(file, (off_t)length) ||
        futimens(file, never_read))
        return fail("store the action");
    return 0;
}

static int store_loop_entry(const char *lines_before, int status)
{
    char text[1024];
    return store(text, (size_t)snprintf(text, sizeof text, "%s" ENTER_LOOP, lines_before, status));
}

/* With its NUL. A failure shows up as a missing prompt. */
static void send_to_loop(const char *action, size_t length)
{
    write_all(loop[1], action, length + 1);
}

/* Returns whether a message was unread. A plain read would block, as the shell's must. */
static bool take_back(void)
{
    static char unread[2 * LOOP_MAX_MESSAGE];
    return vmsplice(loop[0], &(struct iovec){unread, sizeof unread}, 1, SPLICE_F_NONBLOCK) > 0;
}

int delivery_send_setup(const struct shell_start *start)
{
    delivery_trigger = start->is_busybox ? busybox_trigger : trigger;
    send_to_loop("", 0); /* for the loop's first prompt */
    return start->is_bash ? store_loop_entry(start->setup, 0)
                          : store(start->setup, strlen(start->setup));
}

void delivery_on_first_prompt(const struct prompts *prompts)
{
    has_loop = prompts->in_loop || !take_back();
}

/* Our own actions use the file for their output, so they always go by it. */
int delivery_send(const char *action, size_t length, bool is_policys, const struct prompts *prompts)
{
    bool fits = is_policys && length < LOOP_MAX_MESSAGE;
    was_in_loop = prompts->in_loop;
    by_loop = was_in_loop || (fits && has_loop && prompts->allows_loop);
    by_file = !(by_loop && fits);
    if (by_file ? store(action, length) : !was_in_loop && store_loop_entry("", prompts->status))
        return -1;
    if (by_loop && by_file)
        send_to_loop(SOURCE_ACTION, strlen(SOURCE_ACTION));
    else if (by_loop)
        send_to_loop(action, length);
    return 0;
}

bool delivery_file_was_read(void)
{
    struct stat status;
    return by_file && !fstat(file, &status) && (status.st_atime || !status.st_size);
}

bool delivery_has_begun(const struct prompts *prompts)
{
    if (by_loop && !(prompts->arrived && prompts->in_loop) && take_back())
        return false;
    return !by_file || delivery_file_was_read();
}

/* The loop may have ended just as we sent it, or else would not start. */
bool delivery_may_retry(const struct prompts *prompts)
{
    if (!by_loop || prompts->in_loop)
        return false;
    has_loop = was_in_loop;
    return true;
}

int delivery_withdraw(void)
{
    write_all(loop[1], "\n", 1);
    return ftruncate(file, 0);
}

/* A signal may have ended the loop before it read of its end. */
void delivery_on_abort_done(void)
{
    take_back();
}

ssize_t delivery_read_file(char *text, size_t size)
{
    return pread(file, text, size, 0);
}

static void parse(struct prompts *prompts)
{
    const char *text = prompts->partial;
    char *rest;
    if (*text == '#') {
        prompts->mark = (unsigned)strtoul(text + 1, NULL, 10);
        prompts->arrived = false;
        return;
    }
    if (*text == '>') {
        prompts->status = atoi(text + 1);
        prompts->arrived = prompts->in_loop = true;
        return;
    }
    int status = (int)strtol(text, &rest, 10);
    if (rest != text && *rest == ' ') {
        prompts->status = status;
        prompts->last_job = (unsigned)strtoul(rest, NULL, 10);
        prompts->inherits_traps = strchr(rest, 'T');
        prompts->allows_loop = !strpbrk(rest, FLAGS_WITHOUT_LOOP);
        prompts->in_loop = false;
        prompts->arrived = true;
    }
}

void prompts_read(struct prompts *prompts)
{
    char bytes[1024];
    ssize_t got = read(prompts->pipe, bytes, sizeof bytes);
    if (got == 0)
        events_forget(&prompts->pipe);
    for (ssize_t i = 0; i < got; i++) {
        if (bytes[i] == '\036') {
            prompts->partial_length = 0;
        } else if (bytes[i] == '\037') {
            prompts->partial[prompts->partial_length] = '\0';
            parse(prompts);
            prompts->partial_length = 0;
        } else if (prompts->partial_length < sizeof prompts->partial - 1) {
            prompts->partial[prompts->partial_length++] = bytes[i];
        }
    }
}
