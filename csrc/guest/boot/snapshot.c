/* Makes a clone its own machine, before any of the user's code runs in it. */
#include <fcntl.h>
#include <linux/random.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>

#include "agent.h"

static int reseed_kernel(const struct wire_hello *hello)
{
    struct {
        int bits, size;
        uint8_t bytes[sizeof hello->entropy];
    } pool = {8 * sizeof pool.bytes, sizeof pool.bytes, {0}};
    memcpy(pool.bytes, hello->entropy, sizeof pool.bytes);

    /* Adding alone would take effect only at the kernel's next reseed. */
    scoped_fd int device = open("/dev/urandom", O_RDONLY | O_CLOEXEC);
    if (device < 0 || ioctl(device, RNDADDENTROPY, &pool) || ioctl(device, RNDRESEEDCRNG))
        return fail("reseed the kernel");
    return 0;
}

static int set_clock(int64_t realtime_ns)
{
    struct timespec now = {realtime_ns / 1000000000, realtime_ns % 1000000000};
    return clock_settime(CLOCK_REALTIME, &now) ? fail("set the clock") : 0;
}

int identity_renew(struct call *call)
{
    struct wire_hello hello = {0};
    memcpy(&hello, call->payload, MIN(sizeof hello, call->request.length));
    call->reply.status = WIRE_VERSION;
    if (machine.owns_kernel && (set_clock(hello.realtime_ns) || reseed_kernel(&hello)))
        return -1;
    streams_hang_up();   /* A snapshot cuts them without always telling us. */
    if (!hello.identity) /* The same machine, back from a pause. */
        return 0;

    handles_abandon();
    if (host_name_set(hello.identity))
        return -1;
    char assignments[128];
    snprintf(assignments, sizeof assignments, "RANDOM=%u HOSTNAME=%s", hello.shell_seed,
             host_name());
    /* A shell that does not take them must not live on as a twin of its parent's. */
    if (shell_pid() && action_run_quietly(assignments))
        shell_kill();
    return 0;
}
