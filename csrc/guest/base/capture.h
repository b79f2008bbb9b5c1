#pragma once

#include "base/system.h"

struct capture {
    char *bytes; /* the head, then the tail as a ring, then room to render both */
    size_t half, largest_half;
    uint64_t total;
};

int capture_resize(struct capture *capture, uint64_t limit);
void capture_add(struct capture *capture, const char *bytes, size_t length);
void capture_drain(struct capture *capture, int pipe);
char *capture_take(struct capture *capture, struct wire_reply *reply);
