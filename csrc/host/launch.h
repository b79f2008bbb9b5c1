/* Starts the processes behind machines. Each function returns a pidfd. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Runs argv[0] in its own session; it is killed when this process ends, however that happens.
 * `log` becomes its stdout and stderr, and `control`, unless it is -1, its descriptor 3.
 * `as_init` gives it a PID namespace, so that whatever it starts ends with it. */
int launch_process(char *const *argv, const char *directory, int log, int control,
                   unsigned max_descriptors, int as_init, int *pid);

/* Asks a namespace launcher for a machine. `contents` is a wire_launch mask that describes the
 * descriptors. One caller at a time may use a launcher. */
int launch_namespace(int launcher, uint64_t contents, const int *descriptors, size_t count,
                     int *channel, int *pid, char *error_text, size_t error_text_size);
