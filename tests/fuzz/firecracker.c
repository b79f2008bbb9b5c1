/* For libFuzzer: whatever Firecracker answers to three pipelined requests. */
#include <assert.h>

#include "common.h"
#include "host/firecracker.h"
#include "host/http.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct http_reply parsed;
    ssize_t length = http_parse((const char *)data, size, &parsed);
    assert(length <= 0 || parsed.body + parsed.body_length == (const char *)data + length);

    int ends[2];
    assert(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    assert(write(ends[1], data, size) == (ssize_t)size && !shutdown(ends[1], SHUT_WR));
    struct firecracker_request one = {"PUT", "/", "{}"}, requests[] = {one, one, one};
    struct firecracker_reply reply;
    if (!firecracker_call(ends[0], requests, COUNT(requests), &reply, 1000))
        assert(reply.request < COUNT(requests) && strlen(reply.body) < sizeof reply.body);
    close(ends[0]);
    close(ends[1]);
    return 0;
}
