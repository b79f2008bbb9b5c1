#pragma once

#include "verifier/pristine_rules.h"

int python_hooks_merge(struct merge *merge);
