#pragma once

#include "base/system.h"

int make_read_only(const char *paths, size_t length); /* as WIRE_START has them */
int make_fixed(const char *path);                     /* It stays writable, but cannot be moved. */
