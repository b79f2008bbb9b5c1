/* One static binary with several roles, chosen by its name or its first argument. */
#include <stdio.h>
#include <termios.h>

#include "base/account.h"
#include "base/machine.h"
#include "boot/boot_vm.h"
#include "boot/launcher.h"
#include "commands/file_calls.h"
#include "commands/init.h"
#include "commands/tcp.h"
#include "commands/untrusted.h"
#include "rootfs/paths.h"
#include "shell/submission.h"

static int run_role(int argc, char **argv)
{
    const char *name = basename(argv[0]);
    if (!strcmp(name, "submit"))
        return submit_main(argv + 1);
    if (!strcmp(name, "untrusted"))
        return untrusted_main(argv + 1);
    if (!strcmp(name, "tcp"))
        return tcp_main(argv + 1);
    if (!strcmp(argv[0], INIT_PATH))
        return init_main(argv + 1);
    if (!strcmp(name, "as-user"))
        return as_user_main(argv + 1);
    if (!strcmp(name, "files") || !strcmp(name, "envd"))
        return files_main(argv + 1, !strcmp(name, "envd"));

    if (argc >= 2 && machine_read_settings(argv + 2)) {
        if (!strcmp(argv[1], "vm") && getpid() == 1)
            return vm_main();
        if (!strcmp(argv[1], "launcher"))
            return launcher_main(argv);
        if (!strcmp(argv[1], "unpack"))
            return unpack_main();
    }
    return fail_with(0, "this program is started by agentenv, not by hand");
}

int main(int argc, char **argv)
{
    int status = run_role(argc, argv);
    if (status >= 0)
        return status;
    fprintf(stderr, "%s: %s\n", basename(argv[0]), failure());
    if (machine.owns_kernel) /* Init's end is a panic, which drops what the console has queued. */
        tcdrain(STDERR_FILENO);
    return 1;
}
