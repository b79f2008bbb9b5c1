/* Among the policy's packages, covers the files that Python would run at its start, unasked. */
#include <glob.h>
#include <stdio.h>
#include <sys/stat.h>

#include "base/folders.h"
#include "rootfs/mounts.h"
#include "rootfs/paths.h"
#include "verifier/pristine_merge.h"
#include "verifier/python_hooks.h"

#define HOOKS "/lib/python*/*-packages/{*.pth,sitecustomize*,usercustomize*,apport_python_hook*}"

enum { MAX_BYTES = 1 << 16 };

static const char *read_hook(const char *path, char text[MAX_BYTES])
{
    scoped_fd int fd = file_open_regular(path, O_RDONLY, NO_SYMLINKS);
    ssize_t got = read(fd, text, MAX_BYTES - 1);
    text[MAX(got, 0)] = '\0';
    return got >= 0 && got < MAX_BYTES - 1 && strlen(text) == (size_t)got ? text : NULL;
}

/* `pip install -e` leaves a line that imports a finder. The folders that the finder maps do as
 * well, and run nothing. */
static void list_editable(const char *hook, const char *module, FILE *lines)
{
    static char text[MAX_BYTES];
    char finder[PATH_MAX];
    snprintf(finder, sizeof finder, "%.*s/%.*s.py", (int)(strrchr(hook, '/') - hook), hook,
             (int)strcspn(module, ";"), module);
    char *line = read_hook(finder, text) ? strstr(text, "\nMAPPING") : NULL;
    if (!line)
        return;
    line[strcspn(line + 1, "\r\n") + 1] = '\0';
    for (char *path = line; (path = strstr(path, "'/")); path += strlen(path) + 1) {
        char *end = strchr(++path, '\'');
        if (!end)
            return;
        *end = '\0';
        fprintf(lines, "%.*s\n", (int)(strrchr(path, '/') - path), path);
    }
}

/* Writes the lines of a .pth file that only name folders. Returns whether it has no others. */
static bool copy_folders(const char *hook, FILE *lines, bool *loses_code)
{
    static char text[MAX_BYTES];
    const char *suffix = strrchr(hook, '.');
    if (!read_hook(hook, text) || (*text && strcmp(suffix, ".pth")))
        return !(*loses_code = true);
    bool is_plain = true;
    for (char *rest, *line = strtok_r(text, "\r\n", &rest); line;
         line = strtok_r(NULL, "\r\n", &rest)) {
        /* Python splits lines at more characters than these. */
        if (!strstr(line, "import ") && !strstr(line, "import\t")) {
            fprintf(lines, "%s\n", line);
            continue;
        }
        is_plain = false;
        if (strstr(line, "import __editable__") == line)
            list_editable(hook, line + strlen("import "), lines);
        else
            *loses_code = true;
    }
    return is_plain;
}

static int cover(const char *hook, const char *lines)
{
    char path[PATH_MAX];
    struct stat now, then;
    snprintf(path, sizeof path, PRISTINE_DIR "%s", hook);
    if (lstat(hook, &now))
        return 0;
    if (!lstat(path, &then) && S_ISDIR(now.st_mode) == S_ISDIR(then.st_mode))
        return bind_entry(AT_FDCWD, path, AT_FDCWD, hook);
    strcpy(path, PRISTINE_DIR "/dev/hook-XXXXXX");
    scoped_fd int fd = S_ISDIR(now.st_mode) ? -1 : mkostemp(path, O_CLOEXEC);
    if (S_ISDIR(now.st_mode) ? !mkdtemp(path) : write_all(fd, lines, strlen(lines)))
        return -1;
    return chmod(path, 0755) || bind_entry(AT_FDCWD, path, AT_FDCWD, hook) ? -1 : 0;
}

static int record(char *hook)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, PRISTINE_LINK "%s", hook);
    return make_parents(path) || remove_tree(path) || copy_entry(AT_FDCWD, hook, AT_FDCWD, path);
}

static int merge_hook(struct merge *merge, char *hook)
{
    if (have_same_content(AT_FDCWD, hook, PRISTINE_FD, hook + 1) || is_released(merge, hook))
        return 0;
    if (merge->mode == RECORD)
        return record(hook);
    scoped_memory char *text = NULL;
    size_t length;
    bool loses_code = false;
    FILE *lines = open_memstream(&text, &length);
    if (!lines)
        return -1;
    bool is_plain = copy_folders(hook, lines, &loses_code);
    fclose(lines);
    if (loses_code)
        merge_withhold(merge, hook);
    return !is_plain && merge->mode == APPLY ? cover(hook, text) : 0;
}

static bool had_module(const struct merge *merge, const char *name)
{
    bool found = false;
    for_each (entry, merge->record) {
        char pattern[PATH_MAX];
        glob_t files;
        snprintf(pattern, sizeof pattern, PRISTINE_DIR "%s/lib/python3*/{,*-packages/}%s{,.py}",
                 entry + 1, name);
        if (*entry != PREFIX || glob(pattern, GLOB_BRACE | GLOB_NOSORT, NULL, &files))
            continue;
        for (char **path = files.gl_pathv; *path; path++)
            found |= !was_added(merge, *path + strlen(PRISTINE_DIR));
        globfree(&files);
    }
    return found;
}

/* The standard library comes before all packages, so a module there keeps theirs from loading. */
static void refuse_tried_modules(struct merge *merge, const char *prefix)
{
    static const char text[] =
        "raise ModuleNotFoundError('No module named %r' % __name__, name=__name__)\n";
    char path[PATH_MAX];
    glob_t libraries;
    snprintf(path, sizeof path, "%s/lib/python3*/os.py", prefix);
    if (glob(path, GLOB_NOSORT, NULL, &libraries))
        return;
    char names[] = PYTHON_TRIES;
    for (char *rest = names, *name; (name = strsep(&rest, "|"));) {
        for (char **os = libraries.gl_pathv; *os && !had_module(merge, name); os++) {
            snprintf(path, sizeof path, "%.*s/%s.py", (int)(strrchr(*os, '/') - *os), *os, name);
            scoped_fd int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
            if (!write_all(fd, text, strlen(text)))
                merge_note_added(merge, path);
        }
    }
    globfree(&libraries);
}

int python_hooks_merge(struct merge *merge)
{
    int result = 0;
    for_each (entry, merge->record) {
        char pattern[PATH_MAX];
        glob_t hooks;
        if (*entry == PREFIX && merge->mode == APPLY)
            refuse_tried_modules(merge, entry + 1);
        snprintf(pattern, sizeof pattern, "%s" HOOKS, entry + 1);
        if (*entry != PREFIX || glob(pattern, GLOB_BRACE | GLOB_NOSORT, NULL, &hooks))
            continue;
        for (char **hook = hooks.gl_pathv; *hook && !result; hook++)
            result = merge_hook(merge, *hook) ? fail("keep %.300s from the verifier", *hook) : 0;
        globfree(&hooks);
    }
    return result;
}
