/* `envd watch FOLDER IS_RECURSIVE WITH_ENTRIES` prints a record for each change in a folder.
 *
 * The record "R" says that all changes so far have been printed. It comes once the watch is in
 * place, and again for each byte of input. */
#include <poll.h>
#include <stdio.h>
#include <sys/inotify.h>

#include "commands/entries.h"
#include "commands/watch.h"

static const struct {
    uint32_t mask;
    const char *name;
} kinds[] = {
    {IN_CREATE | IN_MOVED_TO, "CREATE"}, {IN_MODIFY, "WRITE"}, {IN_DELETE, "REMOVE"},
    {IN_MOVED_FROM, "RENAME"},           {IN_ATTRIB, "CHMOD"},
};

static int inotify;
static bool is_recursive, with_entries;
static char **folders; /* by watch descriptor */
static size_t folder_count;

static void print_event(const char *kind, const char *path)
{
    printf("E%s%cN%s%c", kind, 0, path, 0);
    if (with_entries && strcmp(kind, "REMOVE") && strcmp(kind, "RENAME"))
        entry_print_fields(path);
    putchar(0);
}

static int remember(size_t watch, const char *path)
{
    if (watch >= folder_count) {
        char **grown = reallocarray(folders, 2 * watch + 1, sizeof *folders);
        if (!grown)
            return -1;
        folders = grown;
        while (folder_count <= 2 * watch)
            folders[folder_count++] = NULL;
    }
    free(folders[watch]); /* It may have been found before its event came. */
    return (folders[watch] = strdup(path)) ? 0 : -1;
}

static int add_folder(const char *path, bool is_new);

/* What a new folder holds may be older than its watch. */
static int add_child(char *path, bool is_folder, int is_new)
{
    if (is_new)
        print_event("CREATE", path);
    return is_folder ? add_folder(path, is_new) : 0;
}

static int add_folder(const char *path, bool is_new)
{
    uint32_t mask = IN_ONLYDIR;
    for (size_t i = 0; i < COUNT(kinds); i++)
        mask |= kinds[i].mask;
    int watch = inotify_add_watch(inotify, path, mask);
    if (watch < 0 || remember((size_t)watch, path))
        return fail(errno == ENOSPC ? "watch %s, past fs.inotify.max_user_watches" : "%s", path);
    return is_recursive ? entry_for_each_child(path, add_child, is_new) : 0;
}

/* If it has only moved within the tree, the next event adds it again. */
static void drop_folder(const char *path)
{
    size_t length = strlen(path);
    for (size_t i = 0; i < folder_count; i++) {
        if (folders[i] && !strncmp(folders[i], path, length) && strchr("/", folders[i][length])) {
            inotify_rm_watch(inotify, (int)i);
            free(folders[i]);
            folders[i] = NULL;
        }
    }
}

static int handle(const struct inotify_event *event)
{
    if (event->mask & IN_Q_OVERFLOW)
        return fail_with(EOVERFLOW, "keep more changes, since nobody has read the others");
    char **folder = &folders[event->wd];
    if (event->mask & IN_IGNORED) {
        free(*folder);
        *folder = NULL;
    }
    if (!*folder || !event->len)
        return 0;
    scoped_memory char *path = NULL;
    if (asprintf(&path, "%s/%s", strcmp(*folder, "/") ? *folder : "", event->name) < 0)
        return fail("watch");
    for (size_t i = 0; i < COUNT(kinds); i++)
        if (event->mask & kinds[i].mask)
            print_event(kinds[i].name, path);
    if (event->mask & IN_ISDIR && event->mask & IN_MOVED_FROM)
        drop_folder(path);
    bool is_new_folder = event->mask & IN_ISDIR && event->mask & (IN_CREATE | IN_MOVED_TO);
    if (is_recursive && is_new_folder && add_folder(path, true))
        return failure_errno() == ENOENT || failure_errno() == ENOTDIR ? 0 : -1;
    return 0;
}

static int print_changes(void)
{
    _Alignas(struct inotify_event) static char events[65536];
    for (ssize_t got; (got = read(inotify, events, sizeof events)) > 0;) {
        for (char *next = events; next < events + got;) {
            const struct inotify_event *event = (struct inotify_event *)next;
            if (handle(event))
                return -1;
            next += sizeof *event + event->len;
        }
    }
    return 0;
}

int watch_folder(char **words)
{
    is_recursive = atoi(words[1]);
    with_entries = atoi(words[2]);
    if ((inotify = inotify_init1(IN_NONBLOCK)) < 0)
        return fail("start a watch, of which there can be fs.inotify.max_user_instances");
    if (add_folder(words[0], false))
        return -1;
    struct pollfd waits[] = {{STDIN_FILENO, POLLIN, POLLIN}, {inotify, POLLIN, 0}};
    for (char request;;) {
        if (print_changes())
            return -1;
        if (waits[0].revents)
            printf("R%c%c", 0, 0);
        if (fflush(stdout) || poll(waits, COUNT(waits), -1) < 0)
            return fail("watch");
        if (waits[0].revents && read(STDIN_FILENO, &request, 1) < 1)
            return 0;
    }
}
