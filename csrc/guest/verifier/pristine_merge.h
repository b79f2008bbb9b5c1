#pragma once

#include "verifier/pristine_rules.h"

/* A folder's descriptor is -1 if it is missing. */
int merge_folder(struct merge *merge, enum role role, int live, int pristine, const char *path);
bool have_same_content(int folder, const char *name, int other_folder, const char *other_name);
int copy_entry(int from, const char *source, int to, const char *target);
