#include "http.h"

#include <errno.h>
#include <string.h>

enum { MAX_DIGITS = 9 };

/* Returns -1 unless the text starts with a number of sane length. */
static long parse_number(const char *text, const char *end)
{
    long value = 0;
    int digits = 0;
    while (text < end && *text == ' ')
        text++;
    for (; text < end && *text >= '0' && *text <= '9' && digits <= MAX_DIGITS; text++, digits++)
        value = 10 * value + (*text - '0');
    return digits && digits <= MAX_DIGITS ? value : -1;
}

ssize_t http_parse(const char *bytes, size_t length, struct http_reply *reply)
{
    static const char version[] = "HTTP/1.x", field[] = "\r\nContent-Length:";
    const char *blank_line = memmem(bytes, length, "\r\n\r\n", 4);
    if (!blank_line)
        return 0;
    size_t head = (size_t)(blank_line - bytes);
    if (head < strlen(version) || memcmp(bytes, version, strlen(version) - 1))
        return -EPROTO;

    /* A 204 has no Content-Length, and no reply has a reason phrase. */
    const char *declared = memmem(bytes, head, field, strlen(field));
    long status = parse_number(bytes + strlen(version), blank_line);
    long body_length = declared ? parse_number(declared + strlen(field), blank_line) : 0;
    if (status < 100 || status > 599 || body_length < 0)
        return -EPROTO;

    size_t total = head + 4 + (size_t)body_length;
    *reply = (struct http_reply){(int)status, blank_line + 4, (size_t)body_length};
    return total <= length ? (ssize_t)total : 0;
}
