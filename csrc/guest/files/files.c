/* Moves files, and frames that have no shared framebuffer, a piece at a time. */
#include <sys/mman.h>

#include "base/folders.h"
#include "base/machine.h"
#include "files/files.h"

int file_write(struct call *call)
{
    char *path = call->payload;
    size_t skipped = MIN(strlen(path) + 1, call->request.length);
    off_t offset = (off_t)call->request.arg;
    if (!offset)
        make_parents(path);
    scoped_fd int fd =
        file_open_regular(path, O_WRONLY | O_CREAT | (offset ? 0 : O_TRUNC), NO_MAGIC_LINKS);
    if (fd < 0)
        return -1;
    if (lseek(fd, offset, SEEK_SET) < 0 ||
        write_all(fd, path + skipped, call->request.length - skipped))
        return fail("%s", path);
    return 0;
}

int file_read_chunk(int fd, const char *name, struct call *call)
{
    static char chunk[WIRE_CHUNK];
    size_t wanted = MIN(sizeof chunk, call->request.reply_limit);
    ssize_t got = pread(fd, chunk, wanted, (off_t)call->request.arg);
    if (got < 0)
        return fail("%s", name);
    call->output = chunk;
    call->reply.length = (uint32_t)got;
    call->reply.flags = (size_t)got == wanted ? WIRE_MORE : 0;
    return 0;
}

int file_read(struct call *call)
{
    uint64_t resolve = call->request.op == WIRE_READ ? NO_MAGIC_LINKS : NO_SYMLINKS;
    scoped_fd int fd = file_open_regular(call->payload, O_RDONLY, resolve);
    return fd < 0 ? -1 : file_read_chunk(fd, call->payload, call);
}

int frame_read(struct call *call)
{
    static void *pixels = MAP_FAILED;
    if (pixels == MAP_FAILED)
        pixels = mmap(NULL, machine.framebuffer_bytes, PROT_READ, MAP_SHARED, machine.framebuffer,
                      (off_t)machine.framebuffer_offset);
    if (pixels == MAP_FAILED)
        return fail("map the framebuffer");
    call->output = pixels;
    call->reply.length = (uint32_t)MIN(machine.framebuffer_bytes, call->request.reply_limit);
    return 0;
}
