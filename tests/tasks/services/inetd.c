/* inetd PORT SCRIPT: runs the script for each client, with the connection as its input and output.
 * The default image has no server. */
#include <arpa/inet.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    if (argc != 3)
        return 2;
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons((uint16_t)atoi(argv[1]))};
    int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 64))
        return 1;
    signal(SIGCHLD, SIG_IGN);
    for (int client; (client = accept(listener, NULL, NULL)) >= 0; close(client))
        if (fork() == 0 && dup2(client, 0) == 0 && dup2(client, 1) == 1 && dup2(client, 2) == 2)
            return signal(SIGCHLD, SIG_DFL), execl("/bin/bash", "bash", "-c", argv[2], NULL);
    return 1;
}
