/* Reads the shell's prompts, which come on a pipe of their own so that no output can pass for one.
 *
 * A prompt is "\036STATUS LAST_JOB FLAGS\037", or from the loop "\036>STATUS\037". A mark that we
 * had the shell echo is "\036#NUMBER\037". All else on the pipe is the shell's chatter. */
#include "shell/prompt.h"
#include "../../preload/protocol.h"
#include "base/events.h"

static void parse(struct prompts *prompts)
{
    const char *text = prompts->partial;
    char *rest;
    if (*text == '#') {
        prompts->mark = (unsigned)strtoul(text + 1, NULL, 10);
        prompts->arrived = false;
        return;
    }
    if (*text == '>') {
        prompts->status = atoi(text + 1);
        prompts->arrived = prompts->in_loop = true;
        return;
    }
    int status = (int)strtol(text, &rest, 10);
    if (rest != text && *rest == ' ') {
        prompts->status = status;
        prompts->last_job = (unsigned)strtoul(rest, NULL, 10);
        prompts->inherits_traps = strchr(rest, 'T');
        prompts->allows_loop = !strpbrk(rest, FLAGS_WITHOUT_LOOP);
        prompts->in_loop = false;
        prompts->arrived = true;
    }
}

void prompts_read(struct prompts *prompts)
{
    char bytes[1024];
    ssize_t got = read(prompts->pipe, bytes, sizeof bytes);
    if (got == 0)
        events_forget(&prompts->pipe);
    for (ssize_t i = 0; i < got; i++) {
        if (bytes[i] == '\036') {
            prompts->partial_length = 0;
        } else if (bytes[i] == '\037') {
            prompts->partial[prompts->partial_length] = '\0';
            parse(prompts);
            prompts->partial_length = 0;
        } else if (prompts->partial_length < sizeof prompts->partial - 1) {
            prompts->partial[prompts->partial_length++] = bytes[i];
        }
    }
}
