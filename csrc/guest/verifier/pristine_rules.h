#pragma once

#include <argz.h>

#include "base/system.h"

/* Modules that Python or its standard library imports if it can, and that Linux need not have. */
#define PYTHON_TRIES                                                                               \
    "sitecustomize|usercustomize|apport_python_hook|msvcrt|nt|winreg|_winapi|_wmi|org|java"

/* Whose a path is. */
enum role {
    POLICYS,
    SKELETON,    /* a folder on the way to tools, whose entries each have a role of their own */
    MOUNT_POINT, /* the policy's, as long as it is a folder */
    LIBRARIES,   /* a folder whose programs, shared libraries and standard libraries are tools */
    TOOLS,
};

/* Strings, as argz.h has them. */
struct list {
    char *items;
    size_t length;
};

#define for_each(item, list)                                                                       \
    for (char *item = NULL; (item = argz_next((list).items, (list).length, item));)

/* The first letter of each entry of a record. A path follows. */
enum fact {
    SHELL = 's',
    ON_PATH = 'p',       /* a folder that the shell searches, in that order */
    OWN_TOOLS = 't',     /* a folder outside the skeleton, such as conda's bin */
    OWN_LIBRARIES = 'l', /* likewise */
    DEMOTED = 'd',  /* on PATH, but missing or the policy's workplace, so it is searched last */
    PREFIX = 'x',   /* where Python keeps packages, below lib/ */
    RECORDED = 'c', /* the set-up changed tools, so a later removal may leave no whiteout */
    RELEASED = 'r', /* a pattern of paths that are the policy's after all */
};

/* One pass over the live system and the pristine one. */
struct merge {
    enum { RECORD, REVIEW, APPLY, HAND_OVER } mode;
    struct list record, withheld;
    struct list added; /* The pristine root has these only because an earlier pass took them. */
    void *added_index;
};

enum role role_in_skeleton(const char *path);
enum role role_below(enum role parent, const char *name, mode_t mode);
bool is_in_skeleton(const char *path); /* or below a folder of tools there */
bool was_added(const struct merge *merge, const char *path);
void merge_note_added(struct merge *merge, const char *path);
void merge_withhold(struct merge *merge, const char *path);
bool is_released(const struct merge *merge, const char *path);
bool was_at_start(const struct merge *merge, const char *folder, const char *name);
bool shadows_a_program(const struct merge *merge, const char *folder, const char *name);
bool shadows_a_library(const struct merge *merge, const char *name);
bool shadows_a_tool(const struct merge *merge, const char *folder, const char *name);
