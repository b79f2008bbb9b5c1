#pragma once

#include "base/capture.h"

enum shell_outcome {
    SHELL_FAILED = -1,
    SHELL_FINISHED,    /* or the action ended the shell */
    SHELL_STOPPED,     /* at the deadline, or by an interruption */
    SHELL_NOT_IN_TIME, /* likewise, but before it began */
    SHELL_SKIPPED,     /* The shell did not read it, and is gone. */
};

int shell_open(struct capture *capture);
int shell_start(bool reads_startup_files);
int shell_await_idle(int64_t deadline); /* It starts a shell if there is none. */
enum shell_outcome shell_execute(const char *action, size_t length, int64_t deadline,
                                 bool is_policys, int64_t reply_deadline);
void shell_kill(void);
pid_t shell_pid(void);
int shell_status(void);
bool shell_may_skip_commands(void);
bool shell_take_loss(void); /* whether a shell has been lost since the last call */
bool shell_has_read_startup_files(void);
