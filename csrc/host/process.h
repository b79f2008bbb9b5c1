/* Starts Firecracker and the namespace backend's helpers. */
#pragma once

/* Runs argv[0] in its own session; it is killed when this process ends, however that happens.
 * `log` becomes its stdout and stderr, and `control`, unless it is -1, its descriptor 3.
 * `as_init` gives it a PID namespace, so that whatever it starts ends with it.
 * `no_huge_pages` denies it transparent huge pages. Returns a pidfd. */
int process_start(char *const *argv, const char *directory, int log, int control,
                  unsigned max_descriptors, int as_init, int no_huge_pages, int *pid);
