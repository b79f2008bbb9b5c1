#pragma once

#include "container/profile.h"

enum { BASH_ABORT_SIGNAL = 64 };

struct shell_start {
    bool reads_startup_files;
    int commands, output, prompts, action_file, loop;
    int exits; /* a pipe that gives its wait status, if it is not our child */
    /* shell_describe sets the rest. The shell is to get two lines, then `setup` as an action. */
    bool is_bash, is_busybox;
    const char *prologue, *startup, *setup;
};

struct shell_command {
    const char *path;
    char *words[12], *environment[MAX_ENVIRONMENT];
    char shell_variable[32], preload_variable[PATH_MAX];
};

void shell_describe(struct shell_start *start, struct shell_command *command);
