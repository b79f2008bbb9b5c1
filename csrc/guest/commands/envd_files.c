/* The program `envd VERB PATH ...`, whose file calls behave as those of E2B's guest daemon: it runs
 * as root, gives what it makes to an owner, and keeps a file's metadata in extended attributes.
 *
 * It prints records. Each field is a letter, text and a NUL, and one more NUL ends the record. */
#include <argz.h>
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/xattr.h>

#include "agent.h"

#define METADATA "user.e2b."

struct owner {
    uid_t uid;
    gid_t gid;
};

static char names[XATTR_LIST_MAX];

static struct owner owner_in(const char *word)
{
    struct owner owner = {0};
    sscanf(word, "%u:%u", &owner.uid, &owner.gid);
    return owner;
}

/* The name after `last` among the first `length` bytes of `names`, which may be a call's -1. */
static char *next_metadata(ssize_t length, char *last)
{
    while ((last = argz_next(names, (size_t)MAX(length, 0), last)) &&
           strncmp(last, METADATA, strlen(METADATA)))
        continue;
    return last;
}

int envd_print_entry(const char *path)
{
    struct stat status, target;
    if (lstat(path, &status))
        return fail("%s", path);
    if (!S_ISLNK(status.st_mode))
        target = status;
    else if (stat(path, &target))
        target.st_mode = 0;
    printf("P%s%cS%u %u %lld %u %u %lld %ld%c", path, 0, status.st_mode, target.st_mode,
           (long long)status.st_size, status.st_uid, status.st_gid, (long long)status.st_mtime,
           status.st_mtim.tv_nsec, 0);
    if (S_ISLNK(status.st_mode)) {
        scoped_memory char *resolved = realpath(path, NULL);
        printf("L%s%c", resolved ? resolved : path, 0);
    }
    ssize_t length = listxattr(path, names, sizeof names);
    for (char *name = NULL; (name = next_metadata(length, name));) {
        static char value[XATTR_SIZE_MAX];
        ssize_t size = getxattr(path, name, value, sizeof value);
        if (size >= 0)
            printf("M%s=%.*s%c", name + strlen(METADATA), (int)size, value, 0);
    }
    return 0;
}

static int describe(char **words)
{
    return envd_print_entry(words[0]) || putchar(0) < 0 ? -1 : 0;
}

int envd_for_each_child(const char *folder, int (*visit)(char *path, bool is_folder, int depth),
                        int depth)
{
    struct dirent **entries;
    int count = scandir(folder, &entries, NULL, alphasort), result = 0;
    if (count < 0)
        return fail("%s", folder);
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        scoped_memory char *path = NULL;
        struct stat status;
        if (!result && strcmp(name, ".") && strcmp(name, "..")) {
            if (asprintf(&path, "%s/%s", strcmp(folder, "/") ? folder : "", name) < 0)
                result = fail("list %s", folder);
            else if (!lstat(path, &status) && visit(path, S_ISDIR(status.st_mode), depth))
                result = failure_errno() == ENOENT ? 0 : -1; /* It has gone meanwhile. */
        }
        free(entries[i]);
    }
    free(entries);
    return result;
}

static int list_entry(char *path, bool is_folder, int depth)
{
    if (describe(&path))
        return -1;
    return is_folder && depth > 1 ? envd_for_each_child(path, list_entry, depth - 1) : 0;
}

static int list(char **words)
{
    return envd_for_each_child(words[0], list_entry, atoi(words[1]));
}

static int make_folder_for(struct owner owner, const char *path)
{
    return mkdir(path, 0755) || lchown(path, owner.uid, owner.gid) ? fail("%s", path) : 0;
}

static int make_parents_for(char **words)
{
    char *path = words[0];
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        if (make_folder_for(owner_in(words[1]), path) && failure_errno() != EEXIST)
            return -1;
        *slash = '/';
    }
    return 0;
}

static int make_folder(char **words)
{
    struct stat status;
    if (!stat(words[0], &status) && !S_ISDIR(status.st_mode)) {
        errno = ENOTDIR;
        return fail("%s", words[0]);
    }
    if (make_parents_for(words) || make_folder_for(owner_in(words[1]), words[0]))
        return -1;
    return describe(words);
}

/* Unlike the agent, this has only the policy's powers, so it may open the files of /proc. */
static int open_regular(const char *path, int flags)
{
    scoped_fd int fd = open(path, flags | O_NONBLOCK | O_NOCTTY, 0644);
    struct stat status;
    if (fd < 0 || fstat(fd, &status))
        return fail("%s", path);
    errno = S_ISDIR(status.st_mode) ? EISDIR : EINVAL;
    return S_ISREG(status.st_mode) ? steal_fd(&fd) : fail("%s is not a regular file", path);
}

static int read_file(char **words)
{
    scoped_fd int fd = open_regular(words[0], O_RDONLY);
    return fd < 0 ? -1 : copy_to_end(fd, STDOUT_FILENO, words[0]);
}

static int replace_metadata(int fd, char **pairs)
{
    ssize_t length = flistxattr(fd, names, sizeof names);
    for (char *name = NULL; (name = next_metadata(length, name));)
        fremovexattr(fd, name);
    for (; *pairs; pairs++) {
        const char *key = strsep(pairs, "="), *value = *pairs ? *pairs : "";
        scoped_memory char *name = NULL;
        if (asprintf(&name, METADATA "%s", key) < 0 || fsetxattr(fd, name, value, strlen(value), 0))
            return fail(errno == ENOTSUP ? "keep the metadata %s in memory before Linux 6.6"
                                         : "keep the metadata %s",
                        key);
    }
    return 0;
}

/* PATH OWNER [KEY=VALUE...] */
static int write_input(char **words)
{
    if (make_parents_for(words))
        return -1;
    struct owner owner = owner_in(words[1]);
    scoped_fd int fd = open_regular(words[0], O_WRONLY | O_CREAT | O_TRUNC);
    if (fd < 0)
        return -1;
    if (fchown(fd, owner.uid, owner.gid))
        return fail("%s", words[0]);
    return copy_to_end(STDIN_FILENO, fd, words[0]) || replace_metadata(fd, words + 2) ? -1 : 0;
}

/* The bytes of its file system that are used, and all of them. */
static int measure(char **words)
{
    struct statvfs space;
    if (statvfs(words[0], &space))
        return fail("%s", words[0]);
    printf("U%llu %llu%c%c", (unsigned long long)(space.f_blocks - space.f_bfree) * space.f_frsize,
           (unsigned long long)space.f_blocks * space.f_frsize, 0, 0);
    return 0;
}

int envd_main(char **words)
{
    static const struct verb verbs[] = {
        {"read", 1, 1, read_file},    {"write", 2, INT_MAX, write_input},
        {"stat", 1, 1, describe},     {"list", 2, 2, list},
        {"mkdir", 2, 2, make_folder}, {"parents", 2, 2, make_parents_for},
        {"usage", 1, 1, measure},     {"watch", 3, 3, envd_watch},
    };
    return run_verb(verbs, COUNT(verbs), words);
}
