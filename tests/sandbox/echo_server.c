/* echo-server ADDRESS PORT: sends back what each client sends, and "bye" once that has ended.
 * It resets a client that sends only "!". */
#include <netdb.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

static int echo(int client)
{
    static char bytes[65536];
    for (ssize_t got; (got = read(client, bytes, sizeof bytes)) > 0;)
        if (got == 1 && *bytes == '!')
            return setsockopt(client, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0},
                              sizeof(struct linger));
        else if (write(client, bytes, (size_t)got) != got)
            return 1;
    return write(client, "bye", 3) != 3;
}

int main(int argc, char **argv)
{
    struct addrinfo *found, hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICHOST};
    if (argc != 3 || getaddrinfo(argv[1], argv[2], &hints, &found))
        return 2;
    int listener = socket(found->ai_family, SOCK_STREAM, 0);
    if (bind(listener, found->ai_addr, found->ai_addrlen) || listen(listener, 1024))
        return 1;
    signal(SIGCHLD, SIG_IGN);
    dprintf(STDOUT_FILENO, "listening\n");
    for (int client; (client = accept(listener, NULL, NULL)) >= 0; close(client))
        if (fork() == 0)
            return echo(client);
    return 1;
}
