#pragma once

#include "verifier/pristine_rules.h"

int loader_cache_merge(struct merge *merge, int live_etc, int pristine_etc);
