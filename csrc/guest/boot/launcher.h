#pragma once

int launcher_main(char **argv);
int unpack_main(void);
