#pragma once

#include "base/call.h"

int file_write(struct call *call);
int file_read(struct call *call);
int file_read_chunk(int fd, const char *name, struct call *call);
int frame_read(struct call *call);
