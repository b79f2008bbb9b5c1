#include "firecracker.h"

#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>

#include "http.h"
#include "link.h"
#include "wait.h"

enum {
    API_BUFFER = 32768,
    FIRST_PAUSE_US = 100,
    LONGEST_PAUSE_US = 20000,
    FIRST_TIMEOUT_MS = 2000,
};

static int connect_once(const char *path)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (strlen(path) >= sizeof address.sun_path)
        return -ENAMETOOLONG;
    strcpy(address.sun_path, path);
    scoped_fd int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0 || connect(fd, (struct sockaddr *)&address, sizeof address))
        return -errno;
    return steal_fd(&fd);
}

static bool may_pass(int result)
{
    return result == -ENOENT || result == -ECONNREFUSED || result == -EAGAIN ||
           result == -ECONNRESET || result == -EPIPE || result == -ETIMEDOUT;
}

/* Sleeps a little longer each time. */
static int pause_before_retry(int pidfd, long *pause_us, int64_t deadline)
{
    if (now_ms() >= deadline)
        return -ETIMEDOUT;
    struct timespec pause = {0, *pause_us * 1000};
    *pause_us = MIN(*pause_us * 5 / 4, LONGEST_PAUSE_US);
    int exited = ppoll(&(struct pollfd){.fd = pidfd, .events = POLLIN}, 1, &pause, NULL);
    return exited > 0 ? -ESRCH : 0;
}

int firecracker_connect(const char *path, int pidfd, int timeout_ms)
{
    int64_t deadline = now_ms() + timeout_ms;
    long pause_us = FIRST_PAUSE_US;
    for (;;) {
        int result = connect_once(path);
        if (!may_pass(result) || (result = pause_before_retry(pidfd, &pause_us, deadline)))
            return result;
    }
}

static int send_requests(int fd, const struct firecracker_request *requests, size_t count,
                         int64_t deadline)
{
    char text[API_BUFFER];
    size_t length = 0;
    for (const struct firecracker_request *request = requests; request < requests + count;
         request++) {
        length += (size_t)snprintf(
            text + length, sizeof text - length, "%s %s HTTP/1.1\r\nContent-Length: %zu\r\n\r\n%s",
            request->method, request->path, strlen(request->body), request->body);
        if (length >= sizeof text)
            return -EMSGSIZE;
    }
    return send_all(fd, text, length, deadline);
}

int firecracker_call(int fd, const struct firecracker_request *requests, size_t count,
                     struct firecracker_reply *reply, int timeout_ms)
{
    int64_t deadline = now_ms() + timeout_ms;
    int result = send_requests(fd, requests, count, deadline);
    if (result)
        return result;

    char bytes[API_BUFFER];
    size_t length = 0;
    bool failed = false;
    for (size_t answered = 0; answered < count;) {
        struct http_reply parsed;
        ssize_t size = length ? http_parse(bytes, length, &parsed) : 0;
        if (size < 0 || (!size && length == sizeof bytes))
            return -EPROTO;
        if (!size) {
            ssize_t got = receive_any(fd, bytes + length, sizeof bytes - length, deadline);
            if (got < 0) /* Some failures end the process, once it has said why. */
                return failed ? 0 : (int)got;
            length += (size_t)got;
            continue;
        }
        if (!failed) {
            reply->request = answered;
            reply->status = parsed.status;
            snprintf(reply->body, sizeof reply->body, "%.*s", (int)parsed.body_length, parsed.body);
            failed = parsed.status >= 300;
        }
        answered++;
        length -= (size_t)size;
        memmove(bytes, bytes + size, length);
    }
    return 0;
}

/* The guest never speaks first, so nothing can follow the "OK <port>" line. */
static int open_vsock(const char *path, int64_t deadline)
{
    scoped_fd int fd = connect_once(path);
    if (fd < 0)
        return fd;
    char line[32];
    int result =
        send_all(fd, line, (size_t)sprintf(line, "CONNECT %d\n", WIRE_VSOCK_PORT), deadline);
    if (result)
        return result;
    size_t length = 0;
    do {
        ssize_t got = receive_any(fd, line + length, sizeof line - length, deadline);
        if (got < 0)
            return (int)got;
        length += (size_t)got;
    } while (line[length - 1] != '\n' && length < sizeof line);
    return length > 3 && !memcmp(line, "OK ", 3) ? steal_fd(&fd) : -EPROTO;
}

/* Before 1.16, Firecracker says OK to the first connection after a restore and then drops it.
 * So only an answered handshake counts. */
int firecracker_connect_guest(const char *path, const char *jail, int pidfd, int renew,
                              int timeout_ms, char *message, size_t message_size)
{
    if (*jail && (chown(jail, 0, 0) || chmod(jail, 0711)))
        return -errno;
    int64_t deadline = now_ms() + timeout_ms;
    long pause_us = FIRST_PAUSE_US;
    for (int attempt_ms = FIRST_TIMEOUT_MS;;) {
        scoped_fd int fd = open_vsock(path, now_ms() + attempt_ms);
        int result = fd < 0 ? fd : link_handshake(fd, renew, attempt_ms, message, message_size);
        if (!result)
            return steal_fd(&fd);
        if (result == -ETIMEDOUT)
            attempt_ms = MIN(2 * attempt_ms, ms_until(deadline) + 1);
        if (!may_pass(result) || (result = pause_before_retry(pidfd, &pause_us, deadline)))
            return result;
    }
}
