/* The program that makes file calls: `files VERB PATH ...`. It runs as any other process of the
 * policy's does, so the kernel gives it exactly that one's powers.
 *
 * The E2B server runs it under the name `envd`, and adds the words in brackets below. Saved VMs
 * hold earlier releases of it, so what it does under each name cannot change.
 *
 * Data passes through stdin and stdout. After a failure it exits with the errno. */
#include <stdio.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include "base/call.h"
#include "base/folders.h"
#include "commands/entries.h"
#include "commands/file_calls.h"
#include "commands/watch.h"
#include "files/pack.h"
#include "files/unpack.h"

static bool is_envd;

static int copy_to_end(int from, int to, const char *path)
{
    static char bytes[WIRE_STREAM_CHUNK];
    for (ssize_t got; (got = read(from, bytes, sizeof bytes));)
        if (got < 0 || write_all(to, bytes, (size_t)got))
            return fail("%s", path);
    return 0;
}

static int open_regular(const char *path, int flags)
{
    return file_open_regular(path, flags, is_envd ? ANY_LINKS : NO_MAGIC_LINKS);
}

/* An owner is UID:GID. */
static int give_to(const char *owner, int directory, const char *path)
{
    unsigned uid = 0, gid = 0;
    sscanf(owner, "%u:%u", &uid, &gid);
    return fchownat(directory, path, uid, gid, AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW);
}

static int make_folder_for(const char *owner, const char *path)
{
    return mkdir(path, 0755) || (owner && give_to(owner, AT_FDCWD, path)) ? fail("%s", path) : 0;
}

/* PATH [OWNER] */
static int make_parents_for(char **words)
{
    char *path = words[0];
    if (!words[1])
        return make_parents(path) ? fail("%s", path) : 0;
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        if (make_folder_for(words[1], path) && failure_errno() != EEXIST)
            return -1;
        *slash = '/';
    }
    return 0;
}

static int read_file(char **words)
{
    scoped_fd int fd = open_regular(words[0], O_RDONLY);
    return fd < 0 ? -1 : copy_to_end(fd, STDOUT_FILENO, words[0]);
}

/* PATH [OWNER KEY=VALUE...] */
static int write_input(char **words)
{
    if (make_parents_for(words))
        return -1;
    scoped_fd int fd = open_regular(words[0], O_WRONLY | O_CREAT | O_TRUNC);
    if (fd < 0)
        return -1;
    if (words[1] && give_to(words[1], fd, ""))
        return fail("%s", words[0]);
    if (copy_to_end(STDIN_FILENO, fd, words[0]))
        return -1;
    return words[1] ? entry_replace_metadata(fd, words + 2) : 0;
}

/* Three NUL-ended strings: its numbers, its name, and a symlink's target. */
static int describe(int directory, const char *name, int flags)
{
    struct stat status;
    char target[PATH_MAX] = "";
    if (fstatat(directory, name, &status, flags) ||
        (S_ISLNK(status.st_mode) && readlinkat(directory, name, target, sizeof target - 1) < 0))
        return fail("%s", name);
    printf("%u %lld %u %u %lld %ld%c%s%c%s%c", status.st_mode, (long long)status.st_size,
           status.st_uid, status.st_gid, (long long)status.st_mtime, status.st_mtim.tv_nsec, 0,
           name, 0, target, 0);
    return 0;
}

static int stat_target(char **words)
{
    return is_envd ? entry_print_tree(words[0], false, 0) : describe(AT_FDCWD, words[0], 0);
}

static int stat_link(char **words)
{
    return describe(AT_FDCWD, words[0], AT_SYMLINK_NOFOLLOW);
}

/* PATH [DEPTH] */
static int list(char **words)
{
    if (words[1])
        return entry_for_each_child(words[0], entry_print_tree, atoi(words[1]));
    scoped_listing DIR *folder = opendir(words[0]);
    if (!folder)
        return fail("%s", words[0]);
    for (struct dirent *entry; (entry = next_entry(folder));)
        if (describe(dirfd(folder), entry->d_name, AT_SYMLINK_NOFOLLOW) && errno != ENOENT)
            return -1;
    return 0;
}

/* PATH [OWNER] */
static int make_folder(char **words)
{
    struct stat status;
    if (is_envd && !stat(words[0], &status) && !S_ISDIR(status.st_mode))
        return fail_with(ENOTDIR, "%s", words[0]);
    if (!make_parents_for(words) && !make_folder_for(words[1], words[0]))
        return is_envd ? stat_target(words) : 0;
    /* Only to E2B's clients is it an error that the folder is there. */
    return !is_envd && !stat(words[0], &status) && S_ISDIR(status.st_mode) ? 0 : -1;
}

static int move(char **words)
{
    return rename(words[0], words[1]) ? fail("move %.200s to %.200s", words[0], words[1]) : 0;
}

static int remove_one(char **words)
{
    return remove(words[0]) ? fail("%s", words[0]) : 0;
}

static int remove_all(char **words)
{
    if (remove(words[0]) && (errno != ENOTEMPTY || remove_tree(words[0])))
        return fail("%s", words[0]);
    return 0;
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

/* Both ways, each payload of records follows its length as a uint32_t. */

static int pack(char **words)
{
    scoped_memory char *path = realpath(words[0], NULL);
    if (!path)
        return fail("%s", words[0]);
    printf("%s%c", path, 0);
    struct call call = {.payload = path, .request.length = (uint32_t)strlen(path)};
    for (;; call.request.arg++) {
        call.reply = (struct wire_reply){0};
        if (archive_pack(&call))
            return -1;
        fwrite(&call.reply.length, sizeof call.reply.length, 1, stdout);
        fwrite(call.output, 1, call.reply.length, stdout);
        if (!(call.reply.flags & WIRE_MORE))
            return 0;
    }
}

static int unpack(char **words)
{
    (void)words;
    static char payload[WIRE_MAX_PAYLOAD];
    struct call call = {.payload = payload};
    while (fread(&call.request.length, sizeof call.request.length, 1, stdin)) {
        if (call.request.length > sizeof payload || !fread(payload, call.request.length, 1, stdin))
            return fail_with(EBADMSG, "unpack");
        if (archive_unpack_as_user(&call))
            return -1;
    }
    return 0;
}

static const struct verb {
    const char *name;
    int least_words, most_words, (*run)(char **words);
} verbs[] = {
    {"read", 1, 1, read_file},
    {"write", 1, INT_MAX, write_input},
    {"stat", 1, 1, stat_target},
    {"lstat", 1, 1, stat_link},
    {"list", 1, 2, list},
    {"mkdir", 1, 2, make_folder},
    {"parents", 2, 2, make_parents_for},
    {"move", 2, 2, move},
    {"remove", 1, 1, remove_one},
    {"remove-all", 1, 1, remove_all},
    {"pack", 1, 1, pack},
    {"unpack", 0, 0, unpack},
    {"usage", 1, 1, measure},
    {"watch", 3, 3, watch_folder},
};

int files_main(char **words, bool as_envd)
{
    is_envd = as_envd;
    int given = -1; /* after the verb */
    while (words[given + 1])
        given++;
    for (const struct verb *verb = verbs; verb < verbs + COUNT(verbs); verb++) {
        if (given < verb->least_words || given > verb->most_words || strcmp(words[0], verb->name))
            continue;
        if (!verb->run(words + 1))
            return 0;
        fputs(failure(), stderr);
        return failure_errno() ? failure_errno() : EIO;
    }
    return fail_with(0, "this program is started by agentenv, not by hand");
}
