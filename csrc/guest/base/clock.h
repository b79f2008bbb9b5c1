#pragma once

#include "base/call.h"

#define STATUS_TIMED_OUT 124

int64_t clock_now(void); /* Every deadline of a request, and events_wait's, is by this. */
int64_t clock_waited(void);
void clock_subscribe(void (*on_wait)(void));
void clock_set_alarm(int64_t time, void (*on_alarm)(void)); /* There is one. */
int clock_sleep_ms(int64_t deadline); /* poll's time-out. Call clock_update after each sleep. */
void clock_update(bool has_news);
void clock_charge(int64_t start);
int clock_take(struct call *call);
