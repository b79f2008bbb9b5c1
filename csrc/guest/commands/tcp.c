/* The command `tcp PORT [MAX_BYTES]`: sends its input to a port of loopback, and prints the answer.
 * With no input it only connects. So any image can be asked over HTTP, with no client of its own.
 */
#include <arpa/inet.h>
#include <signal.h>

#include "base/system.h"
#include "commands/tcp.h"

static int connect_to(uint16_t port)
{
    struct sockaddr_in address = {
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    scoped_fd int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (fd < 0 || connect(fd, (struct sockaddr *)&address, sizeof address))
        return fail("connect to port %u", port);
    return steal_fd(&fd);
}

static size_t copy(int from, int to, size_t limit)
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

int tcp_main(char **words)
{
    errno = 0;
    if (!words[0] || atoi(words[0]) < 1 || atoi(words[0]) > UINT16_MAX)
        return fail("usage: tcp PORT [MAX_BYTES]");
    scoped_fd int server = connect_to((uint16_t)atoi(words[0]));
    if (server < 0)
        return -1;
    signal(SIGPIPE, SIG_IGN); /* A server may answer before it has read everything. */
    /* Our side stays open, since some servers take its end for the client's going away. */
    if (copy(STDIN_FILENO, server, SIZE_MAX))
        copy(server, STDOUT_FILENO, words[1] ? strtoull(words[1], NULL, 10) : SIZE_MAX);
    return 0;
}
