/* Closes the parts of the kernel that namespaces do not divide, or that no task needs. */
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>

#include "base/machine.h"
#include "rootfs/seccomp.h"

#if defined(__x86_64__)
#define NATIVE_ARCH AUDIT_ARCH_X86_64
#elif defined(__aarch64__)
#define NATIVE_ARCH AUDIT_ARCH_AARCH64
#else
#error "agentenv runs on x86-64 and arm64"
#endif

enum { X32_CALLS = 0x40000000 };

/* io_uring is here because it can open sockets without the socket call. */
static const unsigned absent_calls[] = {
    SYS_acct,          SYS_add_key,         SYS_bpf,           SYS_delete_module,
    SYS_finit_module,  SYS_init_module,     NR_IO_URING_ENTER, NR_IO_URING_REGISTER,
    NR_IO_URING_SETUP, SYS_kexec_load,      SYS_keyctl,        SYS_open_by_handle_at,
    SYS_quotactl,      SYS_perf_event_open, SYS_request_key,   SYS_swapon,
    SYS_syslog,        SYS_userfaultfd,
};

/* With one mapped id these could only fail, and take tar and dpkg with them. */
static const unsigned id_calls[] = {
#ifdef SYS_chown
    SYS_chown,    SYS_lchown,
#endif
    SYS_fchown,   SYS_fchownat,  SYS_setuid,    SYS_setgid,    SYS_setreuid,
    SYS_setregid, SYS_setresuid, SYS_setresgid, SYS_setgroups,
};

/* Notably not vsock, which leads out of any network namespace. */
static const unsigned socket_families[] = {AF_UNIX, AF_INET, AF_INET6, AF_NETLINK};

static struct sock_filter program[128];
static unsigned short length;

static void load(unsigned offset)
{
    program[length++] = (struct sock_filter)BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offset);
}

static void give(unsigned verdict)
{
    program[length++] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, verdict);
}

static void give_if(unsigned short test, unsigned value, bool outcome, unsigned verdict)
{
    program[length++] =
        (struct sock_filter)BPF_JUMP(BPF_JMP | test | BPF_K, value, !outcome, outcome);
    give(verdict);
}

int seccomp_install(void)
{
    load(offsetof(struct seccomp_data, arch));
    give_if(BPF_JEQ, NATIVE_ARCH, false, SECCOMP_RET_ERRNO | ENOSYS);
    load(offsetof(struct seccomp_data, nr));
    give_if(BPF_JGE, X32_CALLS, true, SECCOMP_RET_ERRNO | ENOSYS);
    for (size_t i = 0; i < COUNT(absent_calls); i++)
        give_if(BPF_JEQ, absent_calls[i], true, SECCOMP_RET_ERRNO | ENOSYS);
    for (size_t i = 0; machine.single_id && i < COUNT(id_calls); i++)
        give_if(BPF_JEQ, id_calls[i], true, SECCOMP_RET_ERRNO | 0);

    give_if(BPF_JEQ, SYS_socket, false, SECCOMP_RET_ALLOW);
    load(offsetof(struct seccomp_data, args[0]));
    for (size_t i = 0; i < COUNT(socket_families); i++)
        give_if(BPF_JEQ, socket_families[i], true, SECCOMP_RET_ALLOW);
    give(SECCOMP_RET_ERRNO | EAFNOSUPPORT);

    /* The flag is what Linux does by default from 5.16 on. */
    struct sock_fprog filter = {length, program};
    if (syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_SPEC_ALLOW, &filter))
        return fail("install the seccomp filter");
    return 0;
}
