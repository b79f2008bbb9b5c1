#pragma once

void discard_open(void);
void discard_output(int fd); /* It reads it for as long as anything writes, and then closes it. */
