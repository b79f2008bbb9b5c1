/* The shell, directory, user and variables that programs start with, as the image has them and the
 * host last described them. */
#include <assert.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/fsuid.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>

#include "base/account.h"
#include "base/folders.h"
#include "base/machine.h"
#include "container/profile.h"
#include "rootfs/network.h"
#include "rootfs/paths.h"

enum { ROOM_FOR_DEFAULTS = 512 };

static const char *const defaults[] = {
    "PATH=" TOOLS_DIR ":/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME=/root",
    "USER=root",
    "TERM=dumb",
    "LC_CTYPE=C.UTF-8",
};

/* NUL-ended strings: the directory, the user, then each NAME=VALUE. */
static char text[WIRE_MAX_PROFILE + ROOM_FOR_DEFAULTS] = WORKDIR;
static size_t length = sizeof WORKDIR + 1;

static char *exported[8];
static size_t exported_count;

const char *profile_directory(void)
{
    return text;
}

const char *profile_user(void)
{
    return text + strlen(text) + 1;
}

const char *profile_shell(void)
{
    static const char *const candidates[] = {"/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash"};
    for (size_t i = 0; i < COUNT(candidates); i++)
        if (!access(candidates[i], X_OK))
            return candidates[i];
    return "/bin/sh";
}

const char *environment_get(char **environment, const char *name)
{
    size_t name_length = strlen(name);
    for (; *environment; environment++)
        if (!strncmp(*environment, name, name_length) && (*environment)[name_length] == '=')
            return *environment + name_length + 1;
    return "";
}

void environment_put(char **environment, const char *variable)
{
    size_t name_length = strcspn(variable, "=") + 1, at = 0;
    while (environment[at] && strncmp(environment[at], variable, name_length))
        at++;
    if (!environment[at] && at + 1 == MAX_ENVIRONMENT)
        return;
    if (!environment[at])
        environment[at + 1] = NULL;
    environment[at] = (char *)variable;
}

/* For a child that is about to exec. It lasts until the next profile_environment. */
void environment_export(char **environment, const char *format, ...)
{
    char *variable;
    assert(exported_count < COUNT(exported));
    va_list arguments;
    va_start(arguments, format);
    if (vasprintf(&variable, format, arguments) >= 0)
        environment_put(environment, exported[exported_count++] = variable);
    va_end(arguments);
}

void profile_environment(char *environment[MAX_ENVIRONMENT])
{
    while (exported_count)
        free(exported[--exported_count]);
    environment[0] = NULL;
    for (size_t i = 0; i < COUNT(defaults); i++)
        environment_put(environment, defaults[i]);
    static char host[sizeof "HOSTNAME=" + HOST_NAME_MAX], threads[32];
    snprintf(host, sizeof host, "HOSTNAME=%s", host_name());
    environment_put(environment, host);
    /* A namespace machine may run on all of the host's CPUs. nproc and BLAS go by this instead. */
    snprintf(threads, sizeof threads, "OMP_NUM_THREADS=%u", machine.vcpus);
    if (machine.vcpus && !machine.owns_kernel)
        environment_put(environment, threads);
    const char *user = profile_user();
    for (const char *next = user + strlen(user) + 1; next < text + length; next += strlen(next) + 1)
        environment_put(environment, next);
}

void profile_load(const char *profile, size_t its_length)
{
    length = MIN(its_length, WIRE_MAX_PROFILE);
    memset(mempcpy(text, profile, length), 0, 2);
}

bool profile_is_like(const char *profile, size_t its_length)
{
    size_t ours = strlen(text), theirs = strnlen(profile, its_length);
    return length - ours == its_length - theirs &&
           !memcmp(text + ours, profile + theirs, length - ours);
}

int profile_set(struct call *call)
{
    if (call->request.length > WIRE_MAX_PROFILE)
        return fail_with(E2BIG, "set the variables");
    profile_load(call->payload, call->request.length);
    make_parents(text);
    mkdir(text, 0755);
    struct account account;
    return *profile_user() ? account_find(profile_user(), &account) : 0;
}

static int open_directory(const char *path, uint64_t resolve)
{
    return open_resolving(AT_FDCWD, path, O_PATH | O_DIRECTORY | O_CLOEXEC, 0, resolve);
}

static int open_directory_as_user(const char *path)
{
    struct account account;
    if (account_find(profile_user(), &account))
        return -1;
    setfsgid(account.gid);
    setfsuid(account.uid);
    int fd = open_directory(path, NO_MAGIC_LINKS);
    setfsuid(0);
    setfsgid(0);
    prctl(PR_SET_DUMPABLE, 1); /* Those clear it, in memory that may be the agent's too. */
    return fd;
}

/* The policy may have left a symlink in its place. That must lead neither to a descriptor of ours,
 * nor where only root can go. */
int profile_enter(const char *directory)
{
    scoped_fd int fd = open_directory(directory, *profile_user() ? NO_SYMLINKS : NO_MAGIC_LINKS);
    if (fd < 0 && errno == ELOOP && *profile_user())
        fd = open_directory_as_user(directory);
    return fchdir(fd) && chdir("/") ? fail("enter %s", directory) : 0;
}

/* Leaves the machine's settings and the profile open for `untrusted`, which is another process. */
int profile_share(void)
{
    char *environment[MAX_ENVIRONMENT];
    const char *user = profile_user();
    profile_environment(environment);
    scoped_fd int fd = memfd_create("profile", MFD_CLOEXEC);
    bool failed = write_all(fd, &machine, sizeof machine) ||
                  write_all(fd, text, (size_t)(user - text) + strlen(user) + 1);
    for (char **variable = environment; *variable; variable++)
        failed |= write_all(fd, *variable, strlen(*variable) + 1);
    if (failed || dup3(fd, PROFILE_FD, O_CLOEXEC) < 0)
        return fail("pass on the policy's profile");
    return 0;
}

int profile_inherit(void)
{
    ssize_t got = pread(PROFILE_FD, &machine, sizeof machine, 0);
    if (got > 0)
        got = pread(PROFILE_FD, text, sizeof text - 2, sizeof machine);
    length = (size_t)MAX(got, 0);
    return got < 0 ? fail("read the policy's profile") : 0;
}
