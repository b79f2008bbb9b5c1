#pragma once

#include "verifier/pristine_rules.h"

void mount_in_containers(int tree, const char *path);
void hand_over_folder(const struct merge *merge, const char *folder);
