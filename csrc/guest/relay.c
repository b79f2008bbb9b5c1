/* The way to the host's proxy: a port on loopback.
 *
 * A namespace machine hands the listening socket itself to the host. In a VM, a relay carries each
 * connection over vsock. */
#include <arpa/inet.h>
#include <signal.h>
#include <sys/wait.h>

#include "agent.h"
#include "vsock.h"

enum { MAX_CONNECTIONS = 64 };

static int listen_on_loopback(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET,
                                  .sin_port = htons(WIRE_PROXY_PORT),
                                  .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    scoped_fd int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof address) || listen(fd, 128))
        return fail("open the proxy's port");
    return steal_fd(&fd);
}

int relay_hand_over(struct call *call)
{
    call->descriptor = listen_on_loopback();
    return call->descriptor < 0 ? -1 : 0;
}

static void copy_stream(int from, int to)
{
    static char bytes[65536];
    for (ssize_t got; (got = read(from, bytes, sizeof bytes)) > 0;)
        if (write_all(to, bytes, (size_t)got))
            break;
}

/* A process for each direction, so that a full one cannot hold up the other. */
static _Noreturn void carry(int client)
{
    struct sockaddr_vm address = {
        .svm_family = AF_VSOCK, .svm_cid = VMADDR_CID_HOST, .svm_port = WIRE_PROXY_PORT};
    int host = socket(AF_VSOCK, SOCK_STREAM, 0);
    if (host < 0 || connect(host, (struct sockaddr *)&address, sizeof address))
        _exit(1);
    pid_t upward = fork();
    if (upward == 0) {
        copy_stream(client, host);
        shutdown(host, SHUT_RDWR);
    } else if (upward > 0) {
        copy_stream(host, client);
        kill(upward, SIGKILL);
    }
    _exit(0);
}

/* Call this before the seccomp filter forbids vsock. */
int relay_start(void)
{
    scoped_fd int listener = listen_on_loopback();
    if (listener < 0)
        return -1;
    pid_t pid = fork();
    if (pid)
        return pid < 0 ? fail("start the relay") : 0;

    for (int live = 0;;) {
        scoped_fd int client = accept(listener, NULL, NULL);
        while (waitpid(-1, NULL, live < MAX_CONNECTIONS ? WNOHANG : 0) > 0)
            live--;
        if (client >= 0 && (pid = fork()) == 0)
            carry(client);
        live += client >= 0 && pid > 0;
    }
}
