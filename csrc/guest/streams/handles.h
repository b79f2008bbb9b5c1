#pragma once

#include "base/call.h"

int handles_answer(struct call *call);
void handles_serve_until(int fd, short event);
size_t handles_count(void);
void handles_pause_timeouts(void);
void handles_resume_timeouts(void);
void handles_abandon(void);
