#pragma once

#include "shell/shell_start.h"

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

extern const char *delivery_trigger; /* the line for a shell at its own prompt */

int delivery_open(struct shell_start *start); /* It sets the action's file and the loop's pipe. */
int delivery_send_setup(const struct shell_start *start);
void delivery_on_first_prompt(const struct prompts *prompts);
int delivery_send(const char *action, size_t length, bool is_policys,
                  const struct prompts *prompts);
bool delivery_has_begun(const struct prompts *prompts); /* If not, the loop no longer gets it. */
bool delivery_file_was_read(void);
bool delivery_may_retry(const struct prompts *prompts);
int delivery_withdraw(void); /* It also ends the loop. */
void delivery_on_abort_done(void);
ssize_t delivery_read_file(char *text, size_t size);
