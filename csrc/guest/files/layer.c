/* A layer is a finished episode's scratch space, which later ones mount below their own.
 *
 * The kernel copies only a mount that is in the caller's own mount namespace. So each layer has a
 * small process that holds it there, and hands out read-only copies. */
#include <sched.h>
#include <stdio.h>
#include <sys/prctl.h>

#include "base/connection.h"
#include "base/folders.h"
#include "base/machine.h"
#include "files/layer.h"
#include "files/pack.h"
#include "rootfs/mounts.h"
#include "rootfs/paths.h"

static int remove_sidecars(uint64_t kept)
{
    char folder[32];
    int result = fchdir(machine.scratch);
    for (unsigned number = 1; machine.has_sidecars && number <= WIRE_MAX_SIDECARS; number++) {
        sprintf(folder, SIDECARS_FOLDER "/%u/upper", number);
        result = result || (!(kept >> number & 1) && remove_tree(folder));
    }
    return result ? fail("remove a sidecar's changes") : 0;
}

int layer_seal(struct call *call)
{
    if (remove_sidecars(call->request.arg) || archive_remove_copied())
        return -1;
    call->descriptor = fcntl(machine.scratch, F_DUPFD_CLOEXEC, 0);
    return call->descriptor < 0 ? fail("hand over the changes") : 0;
}

/* No path in it, though a guest made them, leads out. */
static int hold(int scratch)
{
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) || unshare(CLONE_NEWNS) ||
        attach_mount(scratch, "scratch") || remount_read_only("scratch") || chdir("scratch") ||
        chroot("."))
        return fail("keep the changes");
    return 0;
}

static int pack(struct call *call)
{
    char folder[32];
    snprintf(folder, sizeof folder, *call->payload ? SIDECARS_FOLDER "/%.2s" : "/", call->payload);
    scoped_fd int scratch = machine.scratch = open(folder, O_PATH | O_CLOEXEC);
    if (faccessat(scratch, "upper", F_OK, 0))
        return errno == ENOENT ? 0 : fail("open the changes");
    return archive_pack_layer(call);
}

static int answer(struct call *call)
{
    call->reply.status = WIRE_VERSION;
    if (call->request.op == WIRE_PACK)
        return pack(call);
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
