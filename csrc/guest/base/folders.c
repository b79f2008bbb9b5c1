/* Lists, makes and removes folders. No listing has "." or "..". */
#include <stdio.h>
#include <sys/stat.h>

#include "base/folders.h"

static int is_child(const struct dirent *entry)
{
    return strcmp(entry->d_name, ".") && strcmp(entry->d_name, "..");
}

DIR *open_listing(int parent, const char *path, int flags)
{
    int fd = openat(parent, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC | flags);
    return fd < 0 ? NULL : fdopendir(fd);
}

struct dirent *next_entry(DIR *listing)
{
    for (struct dirent *entry; listing && (entry = readdir(listing));)
        if (is_child(entry))
            return entry;
    return NULL;
}

/* Keeps errno, as close_and_clear does. */
void close_listing(DIR **listing)
{
    int saved = errno;
    if (*listing)
        closedir(*listing);
    errno = saved;
}

struct entries read_entries(int parent, const char *path, bool sorts)
{
    struct entries entries = {0};
    entries.count = scandirat(parent, path, &entries.items, is_child, sorts ? alphasort : NULL);
    return entries;
}

void free_entries(struct entries *entries)
{
    for (int i = 0; i < entries->count; i++)
        free(entries->items[i]);
    free(entries->items);
}

int make_parents(char *path)
{
    for (char *slash = path; *slash && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        bool has_failed = mkdir(path, 0755) && errno != EEXIST;
        *slash = '/';
        if (has_failed)
            return -1;
    }
    return 0;
}

/* Deletes entries until one is a directory with something in it, which it opens. */
static int clear_or_descend(int directory)
{
    scoped_listing DIR *listing = open_listing(directory, ".", 0);
    if (!listing)
        return -1;
    for (struct dirent *entry; (entry = next_entry(listing));) {
        const char *name = entry->d_name;
        if (!unlinkat(directory, name, 0) ||
            (errno == EISDIR && !unlinkat(directory, name, AT_REMOVEDIR)))
            continue;
        if (errno != ENOTEMPTY)
            return -1;
        return openat(directory, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    }
    errno = 0;
    return -1;
}

/* Holds one descriptor and no path, since the policy can nest directories without end. */
int remove_tree(const char *path)
{
    if (!remove(path) || errno == ENOENT)
        return 0;
    scoped_fd int here = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    for (size_t depth = 1; here >= 0;) {
        int next = clear_or_descend(here);
        if (next >= 0)
            depth++;
        else if (errno)
            return -1;
        else if (--depth)
            next = openat(here, "..", O_RDONLY | O_CLOEXEC);
        else
            return rmdir(path);
        close(here);
        here = next;
    }
    return -1;
}
