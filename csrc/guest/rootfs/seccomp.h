#pragma once

int seccomp_install(void);
