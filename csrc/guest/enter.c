/* The program that every process of a WIRE_SPAWN begins as. By now it has none of the agent's
 * memory, descriptors or capabilities, so the request's paths lead only where the policy's could.
 * The request's variables come in a file, as they must have no effect while we are still root. */
#include <argz.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "agent.h"

enum { MAX_WORD_BYTES = 131072 }; /* the kernel's limit, with the NUL */

/* Returns the strings that follow the header. */
static char **read_request(struct wire_spawn *request)
{
    off_t size = lseek(ENTER_REQUEST_FD, 0, SEEK_END);
    char *bytes =
        mmap(NULL, (size_t)size, PROT_READ | PROT_WRITE, MAP_PRIVATE, ENTER_REQUEST_FD, 0);
    close(ENTER_REQUEST_FD);
    if (bytes == MAP_FAILED)
        return NULL;
    memcpy(request, bytes, sizeof *request);
    size_t length = (size_t)size - sizeof *request,
           count = argz_count(bytes + sizeof *request, length);
    errno = EBADMSG;
    char **strings =
        count > request->variable_count + 2ULL ? calloc(count + 1, sizeof *strings) : NULL;
    if (strings)
        argz_extract(bytes + sizeof *request, length, strings);
    return strings;
}

static int become(const char *user, bool has_terminal)
{
    struct account account;
    if (account_find(user, &account))
        return -1;
    if (has_terminal && fchown(STDIN_FILENO, account.uid, account.gid))
        return fail("hand over the terminal");
    return account_become(user, &account);
}

static int exec_in_shell(char *command)
{
    char *path = (char *)shell_path();
    if (strlen(command) < MAX_WORD_BYTES) {
        execv(path, (char *[]){basename(path), "-c", "--", command, NULL});
    } else {
        scoped_fd int script = memfd_create("command", MFD_CLOEXEC);
        if (!write_all(script, command, strlen(command)) && dup2(script, SCRIPT_FD) >= 0)
            execv(path, (char *[]){basename(path), SCRIPT_PATH, NULL});
    }
    return fail("%s", path);
}

static int enter(void)
{
    struct wire_spawn request;
    char **strings = read_request(&request);
    if (!strings)
        return fail("read the request");
    char *directory = strings[0], *user = strings[1], **variables = strings + 2;
    char **words = variables + request.variable_count;

    if (request.terminal.rows && ioctl(STDIN_FILENO, TIOCSCTTY, 0))
        return fail("take the terminal");
    if (*user && become(user, request.terminal.rows))
        return -1;
    if (*directory && chdir(directory))
        return fail("%.300s", directory);
    while (variables < words)
        putenv(*variables++);
    if (request.flags & WIRE_SPAWN_IN_SHELL)
        return exec_in_shell(words[0]);
    execvp(words[0], words);
    return fail("%.300s", words[0]);
}

int enter_main(void)
{
    struct enter_report report = {.pid = getpid()};
    if (fcntl(ENTER_REPORT_FD, F_SETFD, FD_CLOEXEC) ||
        write_all(ENTER_REPORT_FD, &report.pid, sizeof report.pid))
        return fail("this program is started by agentenv, not by hand");
    enter();
    report.error = failure_errno();
    snprintf(report.text, sizeof report.text, "%.399s", failure());
    write_all(ENTER_REPORT_FD, (char *)&report + sizeof report.pid,
              sizeof report - sizeof report.pid);
    return 127;
}
