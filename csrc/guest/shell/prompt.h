#pragma once

#include "base/system.h"

struct prompts {
    int pipe;
    bool arrived; /* a prompt, with no mark after it */
    bool in_loop; /* The last one was the loop's. */
    int status;
    unsigned last_job, mark;
    bool allows_loop;
    bool inherits_traps; /* `set -T`, by which a DEBUG trap reaches into an action */
    char partial[48];
    size_t partial_length;
};

void prompts_read(struct prompts *prompts);
