/* The program that makes a sandbox's file calls: `files VERB PATH [ARGUMENT]`. It runs as any other
 * process of the policy's does, so the kernel gives it exactly that one's powers.
 *
 * Data passes through stdin and stdout. After a failure it exits with the errno. */
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

#include "agent.h"

int copy_to_end(int from, int to, const char *path)
{
    static char bytes[WIRE_STREAM_CHUNK];
    for (ssize_t got; (got = read(from, bytes, sizeof bytes));)
        if (got < 0 || write_all(to, bytes, (size_t)got))
            return fail("%s", path);
    return 0;
}

static int read_file(char **words)
{
    scoped_fd int fd = file_open_regular(words[0], O_RDONLY, true);
    return fd < 0 ? -1 : copy_to_end(fd, STDOUT_FILENO, words[0]);
}

static int write_input(char **words)
{
    if (make_parents(words[0]))
        return fail("%s", words[0]);
    scoped_fd int fd = file_open_regular(words[0], O_WRONLY | O_CREAT | O_TRUNC, true);
    return fd < 0 ? -1 : copy_to_end(STDIN_FILENO, fd, words[0]);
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
    return describe(AT_FDCWD, words[0], 0);
}

static int stat_link(char **words)
{
    return describe(AT_FDCWD, words[0], AT_SYMLINK_NOFOLLOW);
}

static int list(char **words)
{
    DIR *folder = opendir(words[0]);
    if (!folder)
        return fail("%s", words[0]);
    int result = 0;
    for (struct dirent *entry; !result && (entry = readdir(folder));)
        if (strcmp(entry->d_name, ".") && strcmp(entry->d_name, "..") &&
            describe(dirfd(folder), entry->d_name, AT_SYMLINK_NOFOLLOW) && errno != ENOENT)
            result = -1;
    closedir(folder);
    return result;
}

static int make_folder(char **words)
{
    struct stat status;
    if (!stat(words[0], &status) && S_ISDIR(status.st_mode))
        return 0;
    /* Another call may make it meanwhile. */
    if ((make_parents(words[0]) || mkdir(words[0], 0755)) &&
        (errno != EEXIST || stat(words[0], &status) || !S_ISDIR(status.st_mode)))
        return fail("%s", words[0]);
    return 0;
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

/* Both ways, each payload of records follows its length as a uint32_t. */

static int pack(char **words)
{
    scoped_memory char *path = realpath(words[0], NULL);
    if (!path)
        return fail("%s", words[0]);
    printf("%s%c", path, 0);
    for (struct call call = {.payload = path};; call.request.arg++) {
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
        errno = EBADMSG;
        if (call.request.length > sizeof payload || !fread(payload, call.request.length, 1, stdin))
            return fail("unpack");
        if (archive_unpack_as_user(&call))
            return -1;
    }
    return 0;
}

int run_verb(const struct verb *verbs, size_t count, char **words)
{
    int given = -1; /* after the verb */
    while (words[given + 1])
        given++;
    for (const struct verb *verb = verbs; verb < verbs + count; verb++) {
        if (given < verb->least_words || given > verb->most_words || strcmp(words[0], verb->name))
            continue;
        if (!verb->run(words + 1))
            return 0;
        fputs(failure(), stderr);
        return failure_errno() ? failure_errno() : EIO;
    }
    errno = 0;
    return fail("this program is started by agentenv, not by hand");
}

int files_main(char **words)
{
    static const struct verb verbs[] = {
        {"read", 1, 1, read_file},  {"write", 1, 1, write_input}, {"stat", 1, 1, stat_target},
        {"lstat", 1, 1, stat_link}, {"list", 1, 1, list},         {"mkdir", 1, 1, make_folder},
        {"move", 2, 2, move},       {"remove", 1, 1, remove_one}, {"remove-all", 1, 1, remove_all},
        {"pack", 1, 1, pack},       {"unpack", 0, 0, unpack},
    };
    return run_verb(verbs, COUNT(verbs), words);
}
