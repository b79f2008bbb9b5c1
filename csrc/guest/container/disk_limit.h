#pragma once

#include "base/call.h"

int disk_limit_open(void);
void disk_limit_on_request(void);
void disk_limit_check(bool may_write); /* If nothing may, it is the last until a request. */
void disk_limit_apply(pid_t pid);      /* 0 for this process */
int disk_limit_admit(void);            /* a new process to a container */
int64_t disk_limit_measure(void);
int disk_limit_report(struct call *call);
