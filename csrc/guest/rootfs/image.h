#pragma once

#include "base/system.h"

int image_attach_trees(int base, const char *const *trees, size_t count);
int image_attach_devices(const char *paths, size_t length);
