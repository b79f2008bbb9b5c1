/* Failure messages, and helpers for files and descriptors. */
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>

#include "base/system.h"

static char message[512];
static int cause;

/* Records the message, with errno's text unless errno is 0. */
int fail(const char *format, ...)
{
    cause = errno;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message - 64, format, arguments);
    va_end(arguments);
    if (cause)
        snprintf(message + strlen(message), 64, ": %s", strerror(cause));
    errno = cause;
    return -1;
}

const char *failure(void)
{
    return message;
}

int failure_errno(void)
{
    return cause;
}

int write_all(int fd, const void *data, size_t length)
{
    for (size_t done = 0; done < length;) {
        ssize_t written = write(fd, (const char *)data + done, length - done);
        if (written < 0)
            return fail("write");
        done += (size_t)written;
    }
    return 0;
}

int write_file(const char *path, const char *text)
{
    scoped_fd int fd = open(path, O_WRONLY | O_CLOEXEC);
    if (fd < 0 || write_all(fd, text, strlen(text)))
        return fail("write %s", path);
    return 0;
}

char *read_text(const char *path, char *text, size_t size)
{
    scoped_fd int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t got = read(fd, text, size - 1);
    text[MAX(got, 0)] = '\0';
    return text;
}

/* The policy chooses where symlinks lead. It must not lead us into our own /proc entries, or to a
 * pipe or device that never ends. Only a process with no more than its powers may follow
 * ANY_LINKS, and may then open the files of /proc too. */
int file_open_regular(const char *path, int flags, uint64_t resolve)
{
    scoped_fd int fd = open_resolving(AT_FDCWD, path, flags | O_NONBLOCK | O_NOCTTY | O_CLOEXEC,
                                      flags & O_CREAT ? 0644 : 0, resolve);
    struct stat status, proc;
    if (fd < 0 || fstat(fd, &status) || stat("/proc", &proc))
        return fail("%s", path);
    if (!S_ISREG(status.st_mode) || (resolve != ANY_LINKS && status.st_dev == proc.st_dev))
        return fail_with(S_ISDIR(status.st_mode) ? EISDIR : EINVAL, "%s is not a regular file",
                         path);
    return steal_fd(&fd);
}

/* A driver that could shrink it could make our next read fail. */
int open_memory(const char *name, size_t size)
{
    scoped_fd int fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    return ftruncate(fd, (off_t)size) || fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK) ? -1 : steal_fd(&fd);
}

int open_namespace(const char *kind)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/self/ns/%s", kind);
    return open(path, O_RDONLY | O_CLOEXEC);
}

int copy_file(int from, int to)
{
    ssize_t sent;
    while ((sent = sendfile(to, from, NULL, WIRE_CHUNK)) > 0)
        continue;
    return sent ? fail("copy") : 0;
}

size_t copy_stream(int from, int to, size_t limit)
{
    static char bytes[65536];
    size_t total = 0;
    for (ssize_t got;
         total < limit && (got = read(from, bytes, MIN(sizeof bytes, limit - total))) > 0;) {
        total += (size_t)got;
        if (write_all(to, bytes, (size_t)got))
            break;
    }
    return total;
}

/* Moves a descriptor, which may be a failed call's -1, to a fixed number. */
int place_fd(int fd, int number)
{
    scoped_fd int original = fd;
    if (original < 0 || dup3(original, number, O_CLOEXEC) < 0)
        return fail("open descriptor %d", number);
    return 0;
}

/* Many that stay open would otherwise reach the fixed numbers. */
int move_to_spare_fd(int fd)
{
    scoped_fd int original = fd;
    return original < 0 ? -1 : fcntl(original, F_DUPFD_CLOEXEC, FIRST_SPARE_FD);
}

int send_descriptors(int socket, const void *data, size_t size, const int *fds, size_t count)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(WIRE_MAX_PASSED * sizeof(int))];
    struct msghdr message = {.msg_iov = &(struct iovec){(void *)data, size}, .msg_iovlen = 1};
    if (count)
        attach_descriptors(&message, control, fds, count);
    return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 ? fail("send") : 0;
}

int receive_descriptor(int socket, void *data, size_t size, ssize_t *got)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct msghdr message = {.msg_iov = &(struct iovec){data, size},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = CMSG_LEN(sizeof(int))};
    int fd = -1;
    if ((*got = recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC)) > 0)
        take_descriptors(&message, &fd);
    return fd;
}

void close_all_but(const int *kept, size_t count)
{
    for (int first = STDERR_FILENO + 1, next; first < INT_MAX; first = next + (next < INT_MAX)) {
        next = INT_MAX;
        for (size_t i = 0; i < count; i++)
            if (kept[i] >= first)
                next = MIN(next, kept[i]);
        if (next > first)
            syscall(NR_CLOSE_RANGE, first, next - 1, 0);
    }
}
