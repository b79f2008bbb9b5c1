/* A layer is a finished episode's scratch space, which later ones mount below their own.
 *
 * The kernel copies only a mount that is in the caller's own mount namespace. So each layer has a
 * small process that holds it there, and hands out read-only copies. */
#include <sched.h>
#include <sys/prctl.h>

#include "base/connection.h"
#include "base/machine.h"
#include "files/layer.h"
#include "files/pack.h"
#include "rootfs/mounts.h"

int layer_seal(struct call *call)
{
    if (archive_remove_copied())
        return -1;
    call->descriptor = fcntl(machine.scratch, F_DUPFD_CLOEXEC, 0);
    return call->descriptor < 0 ? fail("hand over the changes") : 0;
}

/* No path in it, though a guest made them, leads out. */
static int hold(int scratch)
{
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) || unshare(CLONE_NEWNS) ||
        attach_mount(scratch, "scratch") || remount_read_only("scratch") || chdir("scratch") ||
        chroot(".") || (machine.scratch = open("/", O_PATH | O_CLOEXEC)) < 0)
        return fail("keep the changes");
    return 0;
}

static int answer(struct call *call)
{
    call->reply.status = WIRE_VERSION;
    if (call->request.op == WIRE_PACK)
        return archive_pack_layer(call);
    if (call->request.op == WIRE_MOUNT && (call->descriptor = clone_mount("/")) < 0)
        return fail("copy the layer's mount");
    return 0;
}

_Noreturn void layer_serve(int channel, int scratch)
{
    struct connection host = {.fd = channel};
    struct call call;
    int result = hold(scratch);
    while (!connection_receive(&host, &call) &&
           !connection_reply(&host, &call, result ? result : answer(&call)))
        continue;
    _exit(0);
}
