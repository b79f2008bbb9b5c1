/* The machine's own time, by which every limit is kept. It stands still while the host keeps the
 * machine waiting for a CPU, so that a busy host changes no result.
 *
 * That wait is measured only while a limit is running, and not in its first moments. */
#include "base/clock.h"
#include "base/cpu_wait.h"

enum { SHORTEST_INTERVAL_MS = 20, LONGEST_INTERVAL_MS = 5000 };

static int64_t waited_ms, actions_ms;
static int64_t watched_since = NEVER, looked_at, next_look = NEVER; /* by the wall clock */
static double waiting_share;                                        /* of the last interval */
static int64_t missed_ms; /* of that interval, if it was an action's last */
static int64_t alarm_time = NEVER;
static void (*on_alarm)(void), (*on_wait)(void);

int64_t clock_now(void)
{
    return now_ms() - waited_ms;
}

int64_t clock_waited(void)
{
    return waited_ms;
}

void clock_subscribe(void (*its_on_wait)(void))
{
    on_wait = its_on_wait;
}

void clock_set_alarm(int64_t time, void (*its_on_alarm)(void))
{
    alarm_time = time;
    on_alarm = its_on_alarm;
}

/* An estimate can be wrong by one interval, so each is a small share of the time used and left. */
static int64_t interval(int64_t deadline)
{
    int64_t share = MIN((looked_at - watched_since) / 4, (deadline + waited_ms - looked_at) / 8);
    share -= share > 0 ? now_ns() / 1000 % (share / 4 + 1) : 0; /* so that none can keep step */
    return MIN(MAX(share, SHORTEST_INTERVAL_MS), LONGEST_INTERVAL_MS);
}

int clock_sleep_ms(int64_t deadline)
{
    missed_ms = 0;
    if ((deadline = MIN(deadline, alarm_time)) == NEVER) {
        watched_since = next_look = NEVER;
        waiting_share = 0;
        return -1;
    }
    int64_t now = now_ms();
    if (watched_since == NEVER)
        watched_since = looked_at = now;
    next_look = MIN(looked_at + interval(deadline), deadline + waited_ms);
    return (int)MAX(next_look - now, 0);
}

static void end_interval(int64_t now, int64_t wait)
{
    looked_at = now;
    next_look = NEVER;
    waited_ms += wait;
    if (wait && on_wait)
        on_wait();
}

void clock_update(bool has_news)
{
    int64_t now = next_look == NEVER ? 0 : now_ms();
    if (now < next_look)
        return;
    int64_t wait = cpu_wait_ms(&(struct interval){.ms = now - looked_at,
                                                  .overdue_ms = has_news ? now - next_look : 0,
                                                  .is_first = looked_at == watched_since});
    missed_ms = has_news ? MAX((int64_t)(waiting_share * (double)(now - looked_at)) - wait, 0) : 0;
    waiting_share = (double)wait / (double)MAX(now - looked_at, 1);
    end_interval(now, wait);
    if (alarm_time <= now - waited_ms)
        on_alarm();
}

void clock_charge(int64_t start)
{
    /* Once an action has ended, its threads are no longer there to sample. */
    if (waiting_share > 0 || missed_ms) {
        int64_t now = now_ms();
        end_interval(now, missed_ms + (int64_t)(waiting_share * (double)(now - looked_at)));
        waiting_share = 0;
        missed_ms = 0;
    }
    actions_ms += MAX(clock_now() - start, 0);
}

int clock_take(struct call *call)
{
    call->reply.arg = (uint64_t)actions_ms;
    actions_ms = 0;
    return 0;
}
