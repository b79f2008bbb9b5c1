#pragma once

#include "base/call.h"

int submit_main(char **words);
int submission_open(void);
const char *submission_answer(void); /* NULL until the policy has submitted */
int submission_read(struct call *call);
