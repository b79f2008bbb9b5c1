#pragma once

#include "base/system.h"

struct input {
    int fd;
    uint64_t offset;
};

struct output {
    int fd;
    char *chunk; /* what the host may not have got yet */
    size_t length;
    uint64_t offset, end; /* of the chunk, and of the stream once that is known */
    bool is_enlarged, was_reset;
};

void input_write(struct input *input, uint64_t offset, const char *bytes, size_t length);
void input_close(struct input *input);
bool output_has_writer(const struct output *output);
void output_open(struct output *output, int fd);
void output_advance(struct output *output, uint64_t offset);
void output_end_here(struct output *output);
void output_close(struct output *output, bool discards_rest);
