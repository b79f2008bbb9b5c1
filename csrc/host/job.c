#include "job.h"

#include <signal.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include "../common.h"
#include "kernel.h"

enum { TICK_MS = 200 };

static void append(struct job_list *list, struct job *job)
{
    job->next = NULL;
    job->back = list->end;
    *list->end = job;
    list->end = &job->next;
}

static void take_out(struct job_list *list, struct job *job)
{
    *job->back = job->next;
    if (job->next)
        job->next->back = job->back;
    else
        list->end = job->back;
}

static void finish(struct runner *runner, struct job *job, int error)
{
    if (job->is_watched)
        epoll_ctl(runner->poller, EPOLL_CTL_DEL, job->link.fd, NULL);
    if (job->ends_machine) {
        pidfd_reap(job->machine.pidfd);
        close_and_clear(&job->machine.pidfd);
    }
    pthread_mutex_lock(&runner->lock);
    if (job->is_active)
        take_out(&runner->active, job);
    job->is_active = false;
    job->error = job->abort_error ? job->abort_error : error;
    append(&runner->finished, job);
    pthread_mutex_unlock(&runner->lock);
    eventfd_write(runner->notifier, 1);
}

/* Under the lock. Whichever thread has the job then finds its channel closed. */
static void abort_job(struct job *job, int error)
{
    job->abort_error = error;
    if (job->is_active)
        shutdown(job->link.fd, SHUT_RDWR);
}

static void begin_request(struct job *job)
{
    struct job_request *request = &job->requests[job->succeeded];
    const char *payload = request->payload;
    job->link.request = request->header;
    job->link.time_left_ms = (int64_t)request->header.timeout_ms + job->grace_ms;
    if (request->header.op == WIRE_HELLO) { /* It holds the time, so it cannot be made earlier. */
        if (link_make_hello(&job->hello, true))
            link_break(&job->link, errno);
        job->link.request.length = sizeof job->hello;
        payload = (const char *)&job->hello;
    }
    link_begin(&job->link, payload, request->output);
}

/* Once this succeeds, the job is the polling thread's. */
static int watch(struct runner *runner, struct job *job)
{
    uint32_t event = job->link.state == LINK_SENDING ? EPOLLOUT : EPOLLIN;
    int operation = job->is_watched ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    job->is_watched = true;
    struct epoll_event interest = {.events = event | EPOLLONESHOT, .data.ptr = job};
    return epoll_ctl(runner->poller, operation, job->link.fd, &interest) ? -errno : 0;
}

/* The guest takes any early byte for a cancellation, so each request waits for the last reply. */
static void advance(struct runner *runner, struct job *job)
{
    int result;
    while (!(result = link_advance(&job->link))) {
        struct job_request *request = &job->requests[job->succeeded];
        request->reply = job->link.reply;
        if (request->reply.flags & request->fatal_flags ||
            (request->needs_zero_status && request->reply.status) ||
            ++job->succeeded == job->request_count)
            break;
        begin_request(job);
    }
    if (result != -EAGAIN || (result = watch(runner, job)))
        finish(runner, job, -result);
}

static void activate(struct runner *runner, struct job *job)
{
    pthread_mutex_lock(&runner->lock);
    job->is_active = true;
    append(&runner->active, job);
    if (job->abort_error)
        abort_job(job, job->abort_error);
    pthread_mutex_unlock(&runner->lock);
}

static void begin_requests(struct runner *runner, struct job *job)
{
    if (!job->request_count) {
        finish(runner, job, 0);
        return;
    }
    job->link = (struct link){.fd = job->machine.channel};
    begin_request(job);
    activate(runner, job);
    advance(runner, job);
}

static void begin_end(struct runner *runner, struct job *job)
{
    pidfd_kill(job->machine.pidfd);
    close_and_clear(&job->machine.channel);
    job->link = (struct link){.fd = job->machine.pidfd, .time_left_ms = job->grace_ms};
    activate(runner, job);
    int result = watch(runner, job);
    if (result)
        finish(runner, job, -result);
}

static void charge_time(struct runner *runner, int64_t ms)
{
    struct job *stuck = NULL; /* in the kernel, so that even a kill does not end it */
    pthread_mutex_lock(&runner->lock);
    for (struct job *job = runner->active.first; job; job = job->next) {
        if ((job->link.time_left_ms -= ms) >= -TICK_MS)
            continue;
        if (job->ends_machine)
            stuck = job;
        else if (!job->abort_error)
            abort_job(job, ETIMEDOUT);
    }
    pthread_mutex_unlock(&runner->lock);
    if (stuck)
        finish(runner, stuck, ETIMEDOUT);
}

static void *poll_channels(void *argument)
{
    struct runner *runner = argument;
    for (int64_t tick = now_ms() + TICK_MS;;) {
        struct epoll_event events[64];
        int ready = epoll_wait(runner->poller, events, COUNT(events), ms_until(tick));
        for (int i = 0; i < ready; i++) {
            struct job *job = events[i].data.ptr;
            if (!job)
                return NULL;
            if (job->ends_machine)
                finish(runner, job, 0);
            else
                advance(runner, job);
        }
        /* However late a tick is: while this process is stopped, no guest is to blame. */
        if (now_ms() >= tick) {
            charge_time(runner, TICK_MS);
            tick = now_ms() + TICK_MS;
        }
    }
}

static struct job *next_launch(struct runner *runner)
{
    for (struct job *job = runner->queued.first; job; job = job->next)
        if (*job->is_urgent || job->abort_error)
            return job;
    return 2 * runner->prefetches < runner->max_launches ? runner->queued.first : NULL;
}

static void launch(struct runner *runner, struct job *job, bool is_cancelled)
{
    int64_t start = now_ns();
    int result = is_cancelled ? -ECANCELED : job->launch(job->launch_arguments, &job->machine);
    job->launch_ns = now_ns() - start;
    job->has_launched = !result;
    if (result)
        finish(runner, job, -result);
    else
        begin_requests(runner, job);
}

static void *launch_machines(void *argument)
{
    struct runner *runner = argument;
    pthread_mutex_lock(&runner->lock);
    while (!runner->is_stopping) {
        struct job *job = next_launch(runner);
        if (!job) {
            pthread_cond_wait(&runner->has_launch, &runner->lock);
            continue;
        }
        bool is_prefetch = !*job->is_urgent, is_cancelled = job->abort_error;
        take_out(&runner->queued, job);
        runner->prefetches += is_prefetch;
        pthread_mutex_unlock(&runner->lock);
        launch(runner, job, is_cancelled);
        pthread_mutex_lock(&runner->lock);
        runner->prefetches -= is_prefetch;
        if (runner->queued.first) /* This thread may take an urgent one, and leave a prefetch. */
            pthread_cond_signal(&runner->has_launch);
    }
    pthread_mutex_unlock(&runner->lock);
    return NULL;
}

static int start_threads(struct runner *runner)
{
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int error = 0;
    while (!error && runner->thread_count <= runner->max_launches) {
        error = pthread_create(&runner->threads[runner->thread_count], NULL,
                               runner->thread_count ? launch_machines : poll_channels, runner);
        runner->thread_count += !error;
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return -error;
}

int runner_open(struct runner *runner, size_t max_launches)
{
    *runner = (struct runner){
        .notifier = -1,
        .timer = -1,
        .poller = -1,
        .stopper = -1,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .has_launch = PTHREAD_COND_INITIALIZER,
        .queued.end = &runner->queued.first,
        .active.end = &runner->active.first,
        .finished.end = &runner->finished.first,
        .max_launches = MIN(max_launches, MAX_LAUNCH_THREADS),
    };
    if ((runner->notifier = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0 ||
        (runner->timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK)) < 0 ||
        (runner->stopper = eventfd(0, EFD_CLOEXEC)) < 0 ||
        (runner->poller = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
        epoll_ctl(runner->poller, EPOLL_CTL_ADD, runner->stopper,
                  &(struct epoll_event){.events = EPOLLIN}))
        return -errno;
    return start_threads(runner);
}

void runner_close(struct runner *runner)
{
    pthread_mutex_lock(&runner->lock);
    runner->is_stopping = true;
    pthread_cond_broadcast(&runner->has_launch);
    pthread_mutex_unlock(&runner->lock);
    if (runner->stopper >= 0)
        eventfd_write(runner->stopper, 1);
    while (runner->thread_count)
        pthread_join(runner->threads[--runner->thread_count], NULL);
    close_and_clear(&runner->notifier);
    close_and_clear(&runner->timer);
    close_and_clear(&runner->stopper);
    close_and_clear(&runner->poller);
}

void runner_submit(struct runner *runner, struct job *job)
{
    if (job->ends_machine) {
        begin_end(runner, job);
        return;
    }
    if (!job->launch) {
        job->has_launched = true;
        begin_requests(runner, job);
        return;
    }
    pthread_mutex_lock(&runner->lock);
    append(&runner->queued, job);
    pthread_mutex_unlock(&runner->lock);
    pthread_cond_signal(&runner->has_launch);
}

void runner_promote(struct runner *runner, bool *is_urgent)
{
    pthread_mutex_lock(&runner->lock);
    *is_urgent = true;
    if (runner->queued.first)
        pthread_cond_signal(&runner->has_launch);
    pthread_mutex_unlock(&runner->lock);
}

void runner_cancel(struct runner *runner, struct job *job)
{
    pthread_mutex_lock(&runner->lock);
    abort_job(job, ECANCELED);
    pthread_cond_signal(&runner->has_launch);
    pthread_mutex_unlock(&runner->lock);
}

struct job *runner_take_finished(struct runner *runner)
{
    pthread_mutex_lock(&runner->lock);
    struct job *job = runner->finished.first;
    if (job)
        take_out(&runner->finished, job);
    pthread_mutex_unlock(&runner->lock);
    return job;
}
