/* The agent's end of the pipe on which the loop inside bash gets its actions. */
#include <fcntl.h>
#include <sys/uio.h>

#include "agent.h"

static int ends[2] = {-1, -1};

int loop_open(void)
{
    close_and_clear(&ends[0]);
    close_and_clear(&ends[1]);
    if (pipe2(ends, O_CLOEXEC) || fcntl(ends[1], F_SETFL, O_NONBLOCK))
        return fail("create the shell's pipe");
    return ends[0];
}

bool loop_can_carry(size_t length)
{
    return length < LOOP_MAX_MESSAGE;
}

/* A failure shows up as a missing prompt. */
void loop_send(const char *action, size_t length)
{
    write_all(ends[1], action, length + 1);
}

void loop_end(void)
{
    write_all(ends[1], "\n", 1);
}

/* The shell's reads must block, and it shares the descriptor's flags with us. */
bool loop_take_back(void)
{
    static char unread[2 * LOOP_MAX_MESSAGE];
    return vmsplice(ends[0], &(struct iovec){unread, sizeof unread}, 1, SPLICE_F_NONBLOCK) > 0;
}
