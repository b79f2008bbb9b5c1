/* What bash exports for its loadable builtins, as it has from 4.4 on.
 *
 * The library is linked to no C library, and so takes whichever one bash uses. The names are weak,
 * so that a bash which lacks one still starts. */
#pragma once

#include <signal.h>
#include <stddef.h>
#include <sys/types.h>

#define FROM_BASH extern __attribute__((weak))

FROM_BASH int interactive_shell, job_control, last_command_exit_value, subshell_environment;
FROM_BASH int shell_tty;
FROM_BASH volatile sig_atomic_t interrupt_state;
FROM_BASH pid_t last_made_pid, last_asynchronous_pid, dollar_dollar_pid, shell_pgrp, original_pgrp;

FROM_BASH int parse_and_execute(char *text, const char *file_name, int flags);
FROM_BASH int return_builtin(void *words);
FROM_BASH int signal_is_trapped(int signal);
FROM_BASH char *which_set_flags(void);
FROM_BASH void *bind_variable(const char *name, const char *value, int flags);
FROM_BASH void set_ppid(void);
FROM_BASH void set_working_directory(const char *path);
FROM_BASH void xfree(void *memory);

enum { SEVAL_NONINT = 1, SEVAL_NOHIST = 4, SEVAL_NOFREE = 8, SEVAL_RESETLINE = 16 };

struct builtin {
    const char *name;
    int (*function)(void *words);
    int flags;
    const char *const *long_doc;
    const char *short_doc;
    void *handle;
};

/* What `enable -f LIBRARY name` looks for. */
#define DEFINE_BUILTIN(name, function, help)                                                       \
    struct builtin name##_struct = {#name, function, 1, (const char *const[]){help, NULL},         \
                                    #name, NULL}
