#pragma once

#include "base/call.h"

void script_open(void);
int script_run(struct call *call);
int script_verify(struct call *call);
