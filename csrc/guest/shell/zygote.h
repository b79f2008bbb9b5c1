#pragma once

#include "shell/shell_start.h"

void zygote_start(const char *profile, size_t length);
void zygote_on_exit(pid_t pid);
int zygote_connect(int *its_end); /* returns the next agent's end, or -1 */
void zygote_announce(int its_end, pid_t agent, int namespaces);
void zygote_note_changes(int scratch);
void zygote_open(int socket);
pid_t zygote_fork(struct shell_start *start, const char *host_name); /* or 0 */
