/* The main loop: answers the host's requests, one at a time. */
#include "boot/server.h"
#include "base/call.h"
#include "base/channel.h"
#include "base/clock.h"
#include "base/discard.h"
#include "base/events.h"
#include "boot/snapshot.h"
#include "container/children.h"
#include "container/container.h"
#include "container/disk_limit.h"
#include "container/memory_limit.h"
#include "container/profile.h"
#include "files/files.h"
#include "files/layer.h"
#include "files/names.h"
#include "files/pack.h"
#include "network/egress.h"
#include "network/networks.h"
#include "network/relay.h"
#include "shell/action.h"
#include "shell/driver.h"
#include "shell/submission.h"
#include "sidecars/readiness.h"
#include "sidecars/roots.h"
#include "sidecars/sidecar.h"
#include "streams/handles.h"
#include "streams/stream_server.h"
#include "verifier/pristine.h"
#include "verifier/script.h"
#include "verifier/verifier.h"

static int (*const handlers[])(struct call *) = {
    [WIRE_HELLO] = snapshot_renew_identity,
    [WIRE_START] = action_restart,
    [WIRE_RUN] = action_run,
    [WIRE_SCRIPT] = script_run,
    [WIRE_VERIFY] = script_verify,
    [WIRE_WRITE] = file_write,
    [WIRE_READ] = file_read,
    [WIRE_PACK] = roots_pack,
    [WIRE_UNPACK] = roots_unpack,
    [WIRE_FRAME] = frame_read,
    [WIRE_THAW] = snapshot_thaw,
    [WIRE_FREEZE] = snapshot_freeze,
    [WIRE_QUERY] = action_query,
    [WIRE_PROFILE] = profile_set,
    [WIRE_SERVICE] = script_run,
    [WIRE_STAGE] = verifier_stage,
    [WIRE_ANSWER] = submission_read,
    [WIRE_LISTEN] = relay_hand_over,
    [WIRE_CLOCK] = clock_take,
    [WIRE_DRIVER] = driver_start,
    [WIRE_DRIVE] = driver_drive,
    [WIRE_READ_DIRECT] = file_read,
    [WIRE_SOCKETS] = relay_offer_sockets,
    [WIRE_SPLIT] = archive_split,
    [WIRE_SEAL] = layer_seal,
    [WIRE_RECORD] = pristine_record,
    [WIRE_REVIEW] = pristine_review,
    [WIRE_REWARD] = verifier_read_reward,
    [WIRE_DISK] = disk_limit_report,
    [WIRE_NAMES] = names_list,
    [WIRE_CHANGED_NAMES] = names_list,
    [WIRE_EGRESS] = egress_open,
    [WIRE_MOUNT_IMAGE] = roots_mount_image,
    [WIRE_ADD_SIDECAR] = roots_add,
    [WIRE_NETWORK] = egress_add_network,
    [WIRE_LINK] = networks_link,
    [WIRE_START_SIDECAR] = sidecar_start,
    [WIRE_AWAIT_SIDECAR] = readiness_await,
    [WIRE_STOP] = sidecar_stop,
    [WIRE_BUSY] = snapshot_count_processes,
    [WIRE_RUNNING] = sidecar_list_running,
    [WIRE_FOCUS] = roots_focus,
    [WIRE_RESTRICT] = container_restrict,
};

static void on_memory_check(void)
{
    memory_limit_check(channel_is_busy());
}

static void on_disk_check(void)
{
    disk_limit_check(channel_is_busy() || !container_is_idle());
}

static int answer(struct call *call)
{
    uint32_t op = call->request.op;
    if (op >= COUNT(handlers) || !handlers[op])
        return fail_with(ENOSYS, "request %u", op);
    memory_limit_on_request();
    disk_limit_on_request();
    return handlers[op](call);
}

/* Serves on `channel` until it closes, or on whatever `vsock_listener` accepts, for ever. */
int serve(int channel, int vsock_listener, int stream_listener)
{
    /* A trainer that has sent a step may use the streams before it turns to that step again. */
    if (events_open() || channel_open(channel, vsock_listener, handles_serve_until))
        return -1;
    events_subscribe(EVENT_MEMORY_CHECK, on_memory_check);
    events_subscribe(EVENT_DISK_CHECK, on_disk_check);
    discard_open();
    script_open();
    if (action_open() || submission_open() || memory_limit_open() || disk_limit_open() ||
        streams_open(stream_listener, handles_answer) || children_open())
        return -1;

    for (struct call call; channel_receive(&call);)
        channel_reply(&call, answer(&call));
    return 0;
}
