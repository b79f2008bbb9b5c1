#pragma once

#include "base/system.h"

int entry_print_fields(const char *path);
int entry_print_tree(char *path, bool is_folder, int depth); /* a record for each entry */
int entry_for_each_child(const char *folder, int (*visit)(char *path, bool is_folder, int depth),
                         int depth);
int entry_replace_metadata(int fd, char **pairs);
