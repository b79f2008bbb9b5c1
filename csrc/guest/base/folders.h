#pragma once

#include <dirent.h>

#include "base/system.h"

#define scoped_listing __attribute__((cleanup(close_listing)))
#define scoped_entries __attribute__((cleanup(free_entries)))

DIR *open_listing(int parent, const char *path, int flags);
struct dirent *next_entry(DIR *listing); /* A NULL listing has none. */
void close_listing(DIR **listing);

/* All at once, for a walk that changes the folder or goes deep. */
struct entries {
    struct dirent **items;
    int count; /* -1 after a failure */
};
struct entries read_entries(int parent, const char *path, bool sorts);
void free_entries(struct entries *entries);

int make_parents(char *path);
int remove_tree(const char *path);
