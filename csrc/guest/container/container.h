#pragma once

#include "base/call.h"

enum place { OUTSIDE, WITH_POLICY, WITH_SERVICES, WITH_SIDECAR }; /* which container, if any */

int container_build(const char *read_only, size_t length, bool *has_bad_path);
int container_open_for_services(void);
void container_choose_sidecar(int pidfd); /* of its first process, or -1 for a new one */
void container_end_all(void);             /* the policy's and the services' */
bool container_is_init(pid_t pid);
void container_note_shell(pid_t pid); /* 0 once it is gone */
void container_note_script(void);
bool container_is_init_or_shell(pid_t pid);
bool container_exists(void);  /* the policy's */
bool container_is_idle(void); /* Nothing runs but the agent, the inits and the shell. */
void container_align_pids(void);
void container_share_namespaces(void);
int container_aim_children(enum place place);
int container_restrict(struct call *call);
int container_apply_restrictions(uint64_t restrictions); /* from the next exec on */
int container_limit(pid_t pid);                          /* 0 for this process */
pid_t container_fork(void); /* It counts against the policy's limit on processes. */
int container_enter(enum place place, const char *directory, const int *kept, size_t kept_count);
