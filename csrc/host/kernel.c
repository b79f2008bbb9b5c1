#include "kernel.h"

#include <sys/mman.h>
#include <sys/wait.h>

#include "../common.h"
#include "../syscalls.h"

enum { WAIT_FOR_PIDFD = 3 };

const char *kernel_missing_call(void)
{
    if (close_from(INT_MAX))
        return "close_range";
    return open_pidfd(0) < 0 && errno == EINVAL ? NULL : "pidfd_open";
}

int memfd_open(const char *name)
{
    int fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    return fd < 0 ? -errno : fd;
}

int memfd_seal(int fd, size_t size)
{
    int seals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;
    return ftruncate(fd, (off_t)size) || fcntl(fd, F_ADD_SEALS, seals) ? -errno : 0;
}

void pidfd_kill(int pidfd)
{
    syscall(NR_PIDFD_SEND_SIGNAL, pidfd, SIGKILL, NULL, 0);
}

void pidfd_reap(int pidfd)
{
    siginfo_t unused;
    waitid((idtype_t)WAIT_FOR_PIDFD, (id_t)pidfd, &unused, WEXITED | WNOHANG);
}
