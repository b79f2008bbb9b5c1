/* What the guest agent and its library inside bash agree on. */
#pragma once

#include <limits.h>

#define LOOP_BUILTIN "agentenv_loop"
#define ACTION_PATH "/dev/agentenv/internal/action"

/* The shell options under which an action would notice the loop, so that it stays out of it. */
#define FLAGS_WITHOUT_LOOP "emntvxT"

/* The shell's descriptors, above those that scripts choose for themselves. */
enum { LOOP_STDIN_FD = 244, LOOP_OUTPUT_FD = 245, LOOP_PROMPTS_FD = 246, LOOP_ACTIONS_FD = 247 };
enum { SCRIPT_FD = 253 }; /* where ACTION_PATH leads */

/* A message to the loop is one write: an action and its NUL, or any other byte to make it end.
 * The loop answers an action with a prompt, "\036>STATUS\037". */
enum { LOOP_MAX_MESSAGE = PIPE_BUF };

#define ZYGOTE_BUILTIN "agentenv_zygote"

/* On this socket the supervisor announces each episode: an int with the CLONE_NEW flags of the
 * namespaces to join, the guest agent's pidfd, and the socket for its requests. */
enum { ZYGOTE_FD = 243 };

/* The descriptors of a request for a shell. The wait status goes to the last. */
enum {
    SHELL_PIDS,
    SHELL_MOUNTS,
    SHELL_COMMANDS,
    SHELL_OUTPUT,
    SHELL_PROMPTS,
    SHELL_ACTION_FILE,
    SHELL_LOOP,
    SHELL_EXIT,
    SHELL_DESCRIPTOR_COUNT,
};

/* The new shell answers with one byte, whose credentials give its pid. */
struct shell_request {
    char host_name[HOST_NAME_MAX + 1];
    char directory[256];
};
