#pragma once

#include "base/call.h"

int pristine_record(struct call *call);
int pristine_review(struct call *call);
bool pristine_withholds(void); /* at the last review */
bool pristine_open(void);      /* Whether there is a record. The rest need one. */
bool pristine_is_needed(void);
const char *pristine_shell(void);
void pristine_set_path(char **environment);
int pristine_enter(void); /* in a new mount namespace */
int pristine_separate(void);
int pristine_hand_over(void);
int pristine_refresh(void);
