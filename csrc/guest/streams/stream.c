/* One direction of a handle: bytes between the host and a pipe, a terminal or a socket.
 *
 * Both ends count the bytes, so a request can be repeated after its connection was cut. Nothing is
 * read or written until the host asks, so a stream that it leaves alone only blocks its writer. */
#include <poll.h>
#include <sys/ioctl.h>
#include <termios.h>

#include "base/discard.h"
#include "streams/stream.h"
#include "streams/stream_server.h"

/* A larger pipe spares round trips. Only a few get one, since it is the kernel's memory. */
enum { PIPE_CAPACITY = 65536, MAX_ENLARGED = 4 };

static size_t enlarged_count;

static void forget(int *fd)
{
    streams_ignore(*fd);
    close_and_clear(fd);
}

static bool has_hung_up(int fd)
{
    return poll(&(struct pollfd){.fd = fd}, 1, 0) > 0;
}

/* Writes what it can of the bytes, which belong at `offset`. The host skips those that it gave up.
 */
void input_write(struct input *input, uint64_t offset, const char *bytes, size_t length)
{
    input->offset = MAX(input->offset, offset);
    while (input->fd >= 0 && input->offset - offset < length) {
        size_t done = input->offset - offset;
        ssize_t written = write(input->fd, bytes + done, length - done);
        /* A terminal that no one reads any more is only ever full. */
        if (written < 0 && errno == EAGAIN && !has_hung_up(input->fd))
            return;
        if (written <= 0)
            forget(&input->fd);
        else
            input->offset += (uint64_t)written;
    }
}

void input_close(struct input *input)
{
    if (input->fd < 0)
        return;
    /* A terminal or a socket stays open for its output. */
    struct termios terminal;
    if (!tcgetattr(input->fd, &terminal))
        write_all(input->fd, &terminal.c_cc[VEOF], 1);
    shutdown(input->fd, SHUT_WR);
    forget(&input->fd);
}

void output_open(struct output *output, int fd)
{
    *output = (struct output){.fd = fd, .end = fd < 0 ? 0 : UINT64_MAX};
}

static void read_chunk(struct output *output)
{
    static char bytes[PIPE_CAPACITY];
    size_t room = output->is_enlarged ? WIRE_STREAM_CHUNK : PIPE_CAPACITY;
    room = MIN(room, output->end - output->offset);
    /* A busy stream keeps its memory. Any other has only what its chunk takes. */
    ssize_t got = read(output->fd, output->is_enlarged ? output->chunk : bytes, room);
    if (got < 0 && errno == EAGAIN)
        return;
    output->was_reset = got < 0 && errno == ECONNRESET;
    if (got > 0 && !output->is_enlarged) {
        bool enlarges = got == PIPE_CAPACITY && enlarged_count < MAX_ENLARGED;
        if ((output->chunk = malloc(enlarges ? WIRE_STREAM_CHUNK : (size_t)got)))
            memcpy(output->chunk, bytes, (size_t)got);
        if (enlarges)
            fcntl(output->fd, F_SETPIPE_SZ, WIRE_STREAM_CHUNK);
        enlarged_count += output->is_enlarged = enlarges;
    }
    if (got > 0 && output->chunk)
        output->length = (size_t)got;
    else /* A terminal's end is an error. */
        output->end = output->offset;
}

/* The host has all before `offset`. Afterwards the chunk starts there, with whatever is new. */
void output_advance(struct output *output, uint64_t offset)
{
    size_t taken = offset > output->offset ? MIN(offset - output->offset, output->length) : 0;
    output->offset += taken;
    output->length -= taken;
    if (output->length) {
        memmove(output->chunk, output->chunk + taken, output->length);
        return;
    }
    if (!output->is_enlarged) {
        free(output->chunk);
        output->chunk = NULL;
    }
    if (output->offset < output->end)
        read_chunk(output);
}

/* With what a pipe holds now. */
void output_end_here(struct output *output)
{
    int unread;
    if (output->end == UINT64_MAX && !ioctl(output->fd, FIONREAD, &unread))
        output->end = output->offset + output->length + (uint64_t)unread;
}

bool output_has_writer(const struct output *output)
{
    return output->offset + output->length < output->end && !has_hung_up(output->fd);
}

void output_close(struct output *output, bool discards_rest)
{
    streams_ignore(output->fd);
    if (discards_rest && output->fd >= 0)
        discard_output(output->fd);
    else
        close_and_clear(&output->fd);
    enlarged_count -= output->is_enlarged;
    free(output->chunk);
    output_open(output, -1);
}
