/* Receives the answer that the `submit` command sends. The first one stands. */
#include <stdio.h>
#include <sys/un.h>

#include "shell/submission.h"

#define SUBMIT_ADDRESS "\0agentenv/submit"

static int inbox = -1;
static bool submitted;
static char received[WIRE_MAX_ANSWER + 1];

/* An abstract socket: it has no file that the policy could delete. */
static int open_submit_socket(int (*attach)(int, const struct sockaddr *, socklen_t))
{
    struct sockaddr_un address = {.sun_family = AF_UNIX, .sun_path = SUBMIT_ADDRESS};
    socklen_t length = offsetof(struct sockaddr_un, sun_path) + sizeof SUBMIT_ADDRESS - 1;
    scoped_fd int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0 || attach(fd, (struct sockaddr *)&address, length))
        return fail("open the socket for answers");
    return steal_fd(&fd);
}

int submission_open(void)
{
    inbox = open_submit_socket(bind);
    return inbox < 0 ? -1 : 0;
}

const char *submission_answer(void)
{
    ssize_t length = submitted ? -1 : recv(inbox, received, WIRE_MAX_ANSWER, 0);
    if (length >= 0) {
        received[length] = '\0';
        submitted = true;
    }
    return submitted ? received : NULL;
}

int submission_read(struct call *call)
{
    if (call->request.arg == WIRE_ANSWER_SET) {
        snprintf(received, sizeof received, "%s", call->payload);
        submitted = true;
        return 0;
    }
    if (call->request.arg == WIRE_ANSWER_FORGET) {
        submitted = false;
        /* Bounded, since the policy's jobs may go on sending. */
        for (int left = 4096; left && recv(inbox, NULL, 0, 0) >= 0; left--)
            ;
        return 0;
    }
    const char *answer = submission_answer();
    call->reply.flags = answer ? WIRE_SUBMITTED : 0;
    call->output = answer;
    call->reply.length = answer ? (uint32_t)MIN(strlen(answer), call->request.reply_limit) : 0;
    return 0;
}

/* The command `submit [WORD...]`. */
int submit_main(char **words)
{
    static char answer[WIRE_MAX_ANSWER + 1];
    size_t length = 0;
    for (char **word = words; *word; word++) {
        if (word != words)
            answer[length++] = ' ';
        if (length + strlen(*word) > WIRE_MAX_ANSWER)
            return fail_with(0, "the answer is longer than %d bytes, and was not submitted",
                             WIRE_MAX_ANSWER);
        length = (size_t)(stpcpy(answer + length, *word) - answer);
    }
    scoped_fd int fd = open_submit_socket(connect);
    if (fd < 0)
        return -1;
    /* A full queue means that an earlier answer stands. */
    return send(fd, answer, length, 0) < 0 && errno != EAGAIN ? fail("send the answer") : 0;
}
