/* The command `tcp PORT [MAX_BYTES]`: sends its input to a port of loopback, and prints the answer.
 * With no input it only connects. So any image can be asked over HTTP, with no client of its own.
 */
#include <arpa/inet.h>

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

int tcp_main(char **words)
{
    if (!words[0] || atoi(words[0]) < 1 || atoi(words[0]) > UINT16_MAX)
        return fail_with(0, "usage: tcp PORT [MAX_BYTES]");
    scoped_fd int server = connect_to((uint16_t)atoi(words[0]));
    if (server < 0)
        return -1;
    signal(SIGPIPE, SIG_IGN); /* A server may answer before it has read everything. */
    /* Our side stays open, since some servers take its end for the client's going away. */
    if (copy_stream(STDIN_FILENO, server, SIZE_MAX))
        copy_stream(server, STDOUT_FILENO, words[1] ? strtoull(words[1], NULL, 10) : SIZE_MAX);
    return 0;
}
