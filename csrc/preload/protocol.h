/* What the guest agent and its library inside bash agree on. */
#pragma once

#include <limits.h>

#define LOOP_BUILTIN "agentenv_loop"
#define ACTION_PATH "/dev/agentenv/internal/action"

/* The shell options under which an action would notice the loop, so that it stays out of it. */
#define FLAGS_WITHOUT_LOOP "emntvxT"

/* The shell's descriptors, above those that scripts choose for themselves. */
enum { LOOP_STDIN_FD = 244, LOOP_OUTPUT_FD = 245, LOOP_PROMPTS_FD = 246, LOOP_ACTIONS_FD = 247 };

/* A message to the loop is one write: an action and its NUL, or any other byte to make it end.
 * The loop answers an action with a prompt, "\036>STATUS\037". */
enum { LOOP_MAX_MESSAGE = PIPE_BUF };
