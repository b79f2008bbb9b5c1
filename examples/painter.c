/* Draws frames in the framebuffer. For each line on stdin it copies a frame of BYTES bytes there, with
 * that line's number in its first and last byte, and then answers with an empty line.
 *
 *   painter BYTES */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

int main(int argc, char **argv)
{
    const char *fd = getenv("AGENTENV_WINDOW_FD"), *offset = getenv("AGENTENV_WINDOW_OFFSET");
    if (argc != 2 || !fd || !offset) {
        fputs("usage: painter BYTES, as a trusted command in a sandbox with a framebuffer\n", stderr);
        return 2;
    }
    size_t size = strtoul(argv[1], NULL, 10);
    char *framebuffer = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, atoi(fd), atoll(offset));
    char *frame = malloc(size), line[32];
    if (framebuffer == MAP_FAILED || !frame) {
        perror("painter");
        return 1;
    }
    for (size_t i = 0; i < size; i++)
        frame[i] = (char)(i % 251);

    while (fgets(line, sizeof line, stdin)) {
        frame[0] = frame[size - 1] = (char)atoi(line);
        memcpy(framebuffer, frame, size);
        puts("");
        fflush(stdout);
    }
    return 0;
}
