/* Adds up the time that actions take, for a task's time penalty. */
#include "agent.h"

static int64_t busy_ms;

void clock_charge(int64_t start)
{
    busy_ms += now_ms() - start;
}

int clock_take(struct call *call)
{
    call->reply.arg = (uint64_t)busy_ms;
    busy_ms = 0;
    return 0;
}
