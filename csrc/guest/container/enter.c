/* What the process of a WIRE_SPAWN does inside its container, up to its exec.
 *
 * The agent's descriptors are closed by now. It first gives up the agent's powers, so that the
 * request's paths lead only where the policy's could. Its other capabilities stay permitted, which
 * keeps the policy's ptrace from the agent's memory until the exec has dropped both. */
#include <argz.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

#include "../../capabilities.h"
#include "../../preload/protocol.h"
#include "base/account.h"
#include "container/enter.h"
#include "container/profile.h"
#include "rootfs/paths.h"

enum { MAX_WORD_BYTES = 131072 }; /* the kernel's limit, with the NUL */

static int take_policys_powers(void)
{
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct sets[2];
    if (prctl(PR_SET_KEEPCAPS, 1) || syscall(SYS_capget, &header, sets))
        return fail("drop capabilities");
    sets[0].effective &= (uint32_t)policy_capabilities;
    sets[1].effective &= (uint32_t)(policy_capabilities >> 32);
    return syscall(SYS_capset, &header, sets) ? fail("drop capabilities") : 0;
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
    char *path = (char *)profile_shell();
    if (strlen(command) < MAX_WORD_BYTES) {
        execv(path, (char *[]){basename(path), "-c", "--", command, NULL});
    } else {
        scoped_fd int script = memfd_create("command", MFD_CLOEXEC);
        if (!write_all(script, command, strlen(command)) && dup2(script, SCRIPT_FD) >= 0)
            execv(path, (char *[]){basename(path), SCRIPT_PATH, NULL});
    }
    return fail("%s", path);
}

int enter_unreported(const struct call *call, char **environment)
{
    environ = environment;
    struct wire_spawn request;
    memcpy(&request, call->payload, sizeof request);
    char *text = call->payload + sizeof request;
    size_t length = call->request.length - sizeof request, count = argz_count(text, length);
    errno = EBADMSG;
    char **strings = count > request.variable_count + 2ULL ? calloc(count + 1, sizeof text) : NULL;
    if (!strings)
        return fail("read the request");
    argz_extract(text, length, strings);
    char *directory = strings[0], *user = strings[1], **variables = strings + 2;
    char **words = variables + request.variable_count;

    if (take_policys_powers())
        return -1;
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

_Noreturn void enter_exec(const struct call *call, char **environment)
{
    struct enter_report report = {.pid = getpid()};
    if (!fcntl(ENTER_REPORT_FD, F_SETFD, FD_CLOEXEC) &&
        !write_all(ENTER_REPORT_FD, &report.pid, sizeof report.pid))
        enter_unreported(call, environment);
    report.error = failure_errno();
    snprintf(report.text, sizeof report.text, "%.399s", failure());
    write_all(ENTER_REPORT_FD, (char *)&report + sizeof report.pid,
              sizeof report - sizeof report.pid);
    _exit(127);
}
