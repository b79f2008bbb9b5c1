/* For libFuzzer: whatever a guest sends, in whatever pieces, the link writes only within its limit.
 */
#include <assert.h>

#include "common.h"
#include "host/link.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size < 3)
        return 0;
    size_t limit = data[0], piece = 1 + data[1] % 64;
    int ends[2];
    assert(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    scoped_memory char *output = malloc(limit);
    struct link link = {.fd = ends[0], .request.reply_limit = limit};
    link_begin(&link, "", output);
    link.request.id = data[2];

    int result = link_advance(&link);
    for (size_t at = 3; at < size && result == -EAGAIN; at += piece) {
        assert(write(ends[1], data + at, MIN(piece, size - at)) > 0);
        result = link_advance(&link);
    }
    if (!result) {
        assert(link.reply.id == link.request.id && link.reply.length <= limit);
        const uint8_t *header = data + 3;
        while (memcmp(header, &link.reply, sizeof link.reply)) /* past postponements */
            header += sizeof link.reply;
        assert(!memcmp(output, header + sizeof link.reply, link.reply.length));
    }
    close(ends[0]);
    close(ends[1]);
    return 0;
}
