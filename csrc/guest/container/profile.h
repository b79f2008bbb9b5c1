#pragma once

#include "base/call.h"

#define MAX_ENVIRONMENT (WIRE_MAX_VARIABLES + 24)

int profile_set(struct call *call);
void profile_load(const char *profile, size_t length);
bool profile_is_like(const char *profile, size_t length); /* in all but the directory */
const char *profile_directory(void);
const char *profile_user(void); /* empty for root */
const char *profile_shell(void);
void profile_environment(char *environment[MAX_ENVIRONMENT]);
int profile_enter(const char *directory); /* or else the root */
int profile_share(void);
int profile_inherit(void);
const char *environment_get(char **environment, const char *name); /* empty if it is unset */
void environment_put(char **environment, const char *variable);
__attribute__((format(printf, 2, 3))) void environment_export(char **environment,
                                                              const char *format, ...);
