#pragma once

#include "base/call.h"

enum { ENTER_REPORT_FD = 3 };

struct enter_report { /* The pid alone comes first. The rest follows only after a failure. */
    pid_t pid;
    int error;
    char text[400];
};

int enter_unreported(const struct call *call, char **environment); /* It returns only to fail. */
_Noreturn void enter_exec(const struct call *call, char **environment);
