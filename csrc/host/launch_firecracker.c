#include <stdio.h>

#include "../common.h"
#include "firecracker.h"
#include "launch.h"

enum { API_TIMEOUT_MS = 300000, GUEST_TIMEOUT_MS = 60000 };

static int load_snapshot(const struct firecracker_restore *restore, struct launched *machine)
{
    scoped_fd int api = firecracker_connect(restore->api, restore->pidfd, API_TIMEOUT_MS);
    if (api < 0)
        return api;
    struct firecracker_request load = {"PUT", "/snapshot/load", restore->load_request};
    struct firecracker_reply reply;
    int result = firecracker_call(api, &load, 1, &reply, API_TIMEOUT_MS);
    if (result || reply.status < 300)
        return result;
    snprintf(machine->message, sizeof machine->message, "%s", reply.body);
    return -EBADMSG;
}

int launch_firecracker(const void *firecracker_restore, struct launched *machine)
{
    const struct firecracker_restore *restore = firecracker_restore;
    int result = load_snapshot(restore, machine);
    if (result)
        return result;
    result = firecracker_connect_guest(restore->vsock, restore->jail, restore->pidfd,
                                       restore->renews_identity, GUEST_TIMEOUT_MS, machine->message,
                                       sizeof machine->message);
    if (result < 0)
        return result;
    machine->channel = result;
    return 0;
}
