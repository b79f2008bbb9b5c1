#pragma once

#include "base/system.h"

int files_main(char **words, bool as_envd);
