#pragma once

#include "base/call.h"

int action_open(void);
int action_restart(struct call *call);
int action_run(struct call *call);
int action_run_quietly(const char *lines);
int action_query(struct call *call);
