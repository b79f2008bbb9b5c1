/* The way to the host's proxy, which is a port on loopback, and the proxy's way back to the guest's
 * own ports.
 *
 * A namespace machine hands sockets themselves to the host. In a VM, a relay carries each
 * connection over vsock. */
#include <arpa/inet.h>
#include <poll.h>
#include <stdio.h>
#include <sys/wait.h>

#include "base/events.h"
#include "base/vsock.h"
#include "streams/relay.h"

enum { MAX_CONNECTIONS = 64 }; /* in each direction */

static int socket_requests = -1;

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

int relay_offer_sockets(struct call *call)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends))
        return fail("connect to the proxy");
    events_forget(&socket_requests);
    socket_requests = ends[0];
    call->descriptor = ends[1];
    return events_watch(socket_requests, EVENT_SOCKET_REQUEST);
}

static void on_socket_request(void)
{
    unsigned char family;
    if (recv(socket_requests, &family, 1, 0) <= 0) {
        events_forget(&socket_requests);
        return;
    }
    scoped_fd int fd = socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    send_descriptors(socket_requests, &family, 1, &fd, fd >= 0);
}

void relay_open(void)
{
    events_subscribe(EVENT_SOCKET_REQUEST, on_socket_request);
}

/* A process for each direction, so that a full one cannot hold up the other. */
static void carry(int guest, int host)
{
    pid_t upward = fork();
    if (upward == 0) {
        copy_stream(guest, host, SIZE_MAX);
        shutdown(host, SHUT_RDWR);
    } else if (upward > 0) {
        copy_stream(host, guest, SIZE_MAX);
        kill(upward, SIGKILL);
    }
}

static void carry_to_proxy(int client)
{
    struct sockaddr_vm address = {
        .svm_family = AF_VSOCK, .svm_cid = VMADDR_CID_HOST, .svm_port = WIRE_PROXY_PORT};
    int host = socket(AF_VSOCK, SOCK_STREAM, 0);
    if (!connect(host, (struct sockaddr *)&address, sizeof address))
        carry(client, host);
}

static void carry_to_server(int host)
{
    char line[64] = "", name[INET6_ADDRSTRLEN];
    unsigned short port;
    if (read(host, line, sizeof line - 1) <= 0 || sscanf(line, "%45s %hu", name, &port) != 2)
        return;
    struct sockaddr_in four = {.sin_family = AF_INET, .sin_port = htons(port)};
    struct sockaddr_in6 six = {.sin6_family = AF_INET6, .sin6_port = htons(port)};
    bool is_six = inet_pton(AF_INET6, name, &six.sin6_addr);
    inet_pton(AF_INET, name, &four.sin_addr);
    int server = socket(is_six ? AF_INET6 : AF_INET, SOCK_STREAM, 0);
    int refused = is_six ? connect(server, (struct sockaddr *)&six, sizeof six)
                         : connect(server, (struct sockaddr *)&four, sizeof four);
    if (!refused && !write_all(host, "\n", 1))
        carry(server, host);
}

static int accept_client(int listener)
{
    return accept(listener, NULL, NULL);
}

/* Takes a listener, which may be a failed call's -1, to a process of its own. */
static int start_direction(int socket, int (*accept_peer)(int), void (*carry_on)(int))
{
    scoped_fd int listener = socket;
    if (listener < 0)
        return -1;
    pid_t pid = fork();
    if (pid)
        return pid < 0 ? fail("start the relay") : 0;

    for (int live = 0;;) {
        poll(&(struct pollfd){.fd = listener, .events = POLLIN}, 1, -1);
        scoped_fd int peer = accept_peer(listener);
        while (waitpid(-1, NULL, live < MAX_CONNECTIONS ? WNOHANG : 0) > 0)
            live--;
        if (peer >= 0 && (pid = fork()) == 0) {
            carry_on(peer);
            _exit(0);
        }
        live += peer >= 0 && pid > 0;
    }
}

/* Call this before the seccomp filter forbids vsock. */
int relay_start(void)
{
    if (start_direction(listen_on_loopback(), accept_client, carry_to_proxy))
        return -1;
    return start_direction(vsock_listen(WIRE_DIAL_PORT), vsock_accept_host, carry_to_server);
}
