/* A process or a TCP connection that the host holds. */
#pragma once

#include "agent.h"

struct handle {
    struct child child; /* first, so that it leads back here */
    uint64_t id;        /* 0 once it is released. It then lasts until its process exits. */
    bool is_process, has_terminal, ends_at_exit, is_inheritable, has_timed_out, is_stderrs_turn;
    int64_t deadline, waited_before; /* by the machine's clock */
    uint32_t last_signal;
    int report_pipe;
    struct enter_report report;
    size_t report_length;
    uint64_t offsets[3]; /* the reply to WIRE_INHERIT */
    struct input input;
    struct output outputs[2];
};

/* These two return NULL after fail(). */
struct handle *handles_find(const struct call *call);
struct handle *handles_create(const struct call *call);

int handles_give_up(struct handle *handle);
void handles_set_alarm(void); /* after a deadline has changed */
void handles_close_report(struct handle *handle);
int call_read_header(const struct call *call, void *header, size_t size);
