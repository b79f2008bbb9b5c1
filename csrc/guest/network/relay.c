/* Passes connections to the host's proxy, and gives the proxy a way back to the guest's own ports.
 *
 * A namespace machine hands sockets themselves to the host. In a VM, a relay takes them in the same
 * way, and carries each connection over vsock. */
#include <arpa/inet.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/wait.h>

#include "base/events.h"
#include "base/vsock.h"
#include "network/relay.h"

enum { MAX_CONNECTIONS = 64 }; /* in each direction */

static int passing = -1;
static char line[320]; /* of the connection that is being passed */

int relay_pass(int connection, char origin, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    line[0] = origin;
    vsnprintf(line + 1, sizeof line - 1, format, arguments);
    va_end(arguments);
    return send_descriptors(passing, line, strlen(line), &connection, 1);
}

/* A socket counts as writable until a quarter of its buffer is in use. */
bool relay_is_busy(void)
{
    return passing >= 0 && !poll(&(struct pollfd){.fd = passing, .events = POLLOUT}, 1, 0);
}

/* Returns the other end. */
static int open_pair(int *ours)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends))
        return fail("connect to the proxy");
    close_and_clear(ours);
    *ours = ends[0];
    return ends[1];
}

int relay_hand_over(struct call *call)
{
    return (call->descriptor = open_pair(&passing)) < 0 ? -1 : 0;
}

static void on_socket_request(struct watch *requests)
{
    unsigned char family;
    if (recv(requests->fd, &family, 1, 0) <= 0) {
        events_remove(requests);
        return;
    }
    scoped_fd int fd = socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    send_descriptors(requests->fd, &family, 1, &fd, fd >= 0);
}

int relay_offer_sockets(struct call *call)
{
    static struct watch requests;
    int ours = -1;
    call->descriptor = open_pair(&ours);
    return events_add(&requests, ours, on_socket_request);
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
        .svm_family = AF_VSOCK, .svm_cid = VMADDR_CID_HOST, .svm_port = WIRE_EGRESS_PORT};
    int host = socket(AF_VSOCK, SOCK_STREAM, 0);
    if (!connect(host, (struct sockaddr *)&address, sizeof address) &&
        !write_all(host, line, strlen(line)))
        carry(client, host);
}

static void carry_to_server(int host)
{
    char target[64] = "", name[INET6_ADDRSTRLEN];
    unsigned short port;
    if (read(host, target, sizeof target - 1) <= 0 || sscanf(target, "%45s %hu", name, &port) != 2)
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

static int take_client(int socket)
{
    return receive_descriptor(socket, memset(line, 0, sizeof line), sizeof line - 1, &(ssize_t){0});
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
    if (start_direction(open_pair(&passing), take_client, carry_to_proxy))
        return -1;
    return start_direction(vsock_listen(WIRE_DIAL_PORT), vsock_accept_host, carry_to_server);
}
