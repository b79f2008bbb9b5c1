/* Keeps the head and the tail of a stream of any length in fixed memory. */
#include <inttypes.h>
#include <stdio.h>

#include "base/capture.h"

enum { PIPE_CAPACITY = 65536, NOTICE_ROOM = 48 };

/* Output gathered under another limit carries over. */
int capture_resize(struct capture *capture, uint64_t limit)
{
    size_t half = MIN(MAX(limit, WIRE_MIN_OUTPUT), WIRE_MAX_OUTPUT) / 2;
    if (half == capture->half)
        return 0;
    /* A first action would wait for new memory, but a much larger block is given back. */
    if (!capture->total && half <= capture->largest_half && 2 * half > capture->largest_half) {
        capture->half = half;
        return 0;
    }
    struct capture resized = {malloc(4 * half + WIRE_MAX_REWARD), half, half, 0};
    if (!resized.bytes)
        return fail("allocate room for %zu bytes of output", 2 * half);
    if (capture->total) {
        struct wire_reply gathered;
        const char *text = capture_take(capture, &gathered);
        capture_add(&resized, text, gathered.length);
    }
    free(capture->bytes);
    *capture = resized;
    return 0;
}

void capture_add(struct capture *capture, const char *bytes, size_t length)
{
    size_t half = capture->half;
    while (length) {
        size_t at = capture->total < half ? capture->total : half + capture->total % half;
        size_t piece = MIN(length, 2 * half - at);
        memcpy(capture->bytes + at, bytes, piece);
        capture->total += piece;
        bytes += piece;
        length -= piece;
    }
}

/* Reads once, so that an endless writer cannot hold the agent. A NULL capture discards. */
void capture_drain(struct capture *capture, int pipe)
{
    static char chunk[PIPE_CAPACITY];
    ssize_t got = read(pipe, chunk, sizeof chunk);
    if (got > 0 && capture)
        capture_add(capture, chunk, (size_t)got);
}

static bool continues_character(char byte)
{
    return (byte & 0xC0) == 0x80;
}

/* Joins head and tail around a notice, cutting between characters. */
static char *render_cut(const struct capture *capture, struct wire_reply *reply)
{
    size_t half = capture->half, head = half - NOTICE_ROOM, tail = half;
    const char *ring = capture->bytes + half;
    for (int i = 0; i < 3 && continues_character(capture->bytes[head]); i++)
        head--;
    for (int i = 0; i < 3 && continues_character(ring[(capture->total - tail) % half]); i++)
        tail--;
    reply->arg = capture->total - head - tail;

    char *text = capture->bytes + 2 * half;
    char *end = mempcpy(text, capture->bytes, head);
    end += sprintf(end, "\n[... %" PRIu64 " bytes cut ...]\n", reply->arg);
    size_t start = (capture->total - tail) % half, before_wrap = MIN(tail, half - start);
    end = mempcpy(end, ring + start, before_wrap);
    end = mempcpy(end, ring, tail - before_wrap);
    reply->length = (uint32_t)(end - text);
    return text;
}

/* Empties the capture. The text is valid until the next addition, with WIRE_MAX_REWARD bytes of
 * room behind it. */
char *capture_take(struct capture *capture, struct wire_reply *reply)
{
    char *text = capture->bytes;
    if (capture->total > 2 * capture->half)
        text = render_cut(capture, reply);
    else
        reply->length = (uint32_t)capture->total;
    capture->total = 0;
    return text;
}
