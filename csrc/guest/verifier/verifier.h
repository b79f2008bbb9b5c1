#pragma once

#include "base/call.h"

int verifier_open(void);
int verifier_stage(struct call *call);
int verifier_become(char **environment);
void verifier_close(struct wire_reply *reply, char *text);
int verifier_read_reward(struct call *call);
